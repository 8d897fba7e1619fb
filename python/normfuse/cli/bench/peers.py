"""The peers' local norms behind common signatures: installed, or from tools/peers/build.

A peer that offers several kernels is listed once for each, and keeps its best time.
"""

from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

EPS = 1e-6
PEERS = FLASHINFER, SGLANG, QUACK, LIGER = "FlashInfer", "SGLang", "Quack", "Liger"
Contenders = Iterator[tuple[str, Callable[..., Any]]]

# The grid that Quack's backward pass picks on an H100, for each width.
QUACK_BACKWARD_BLOCKS = {2048: 528, 4096: 264, 7168: 132}


@cache
def _lazy(path: str) -> Callable[..., Any]:
    """Imports at the first call, so that a broken install counts as that peer's failure."""
    module, _, name = path.rpartition(".")
    return lambda *arguments, **options: getattr(import_module(module), name)(*arguments, **options)


class Peers:
    def __init__(self, path: Path | None, device: torch.device) -> None:
        import tvm_ffi  # only now: it starts CUDA, which `normfuse check` must configure first

        if path is not None and not path.is_file():
            raise ValueError(f"--peers names {path}, which is not a file")
        on_gpu = device.type == "cuda"
        self._object = tvm_ffi.load_module(str(path.resolve())) if path and on_gpu else None
        self._archive = path.with_suffix(".zip") if path and on_gpu else None
        self._has = {
            name for name in ("flashinfer", "quack", "liger_kernel") if on_gpu and find_spec(name)
        }

    def exported(self, *names: str) -> list[Any]:
        """Those of the functions that the object has."""
        module = self._object
        return [module[name] for name in names if module and module.implements_function(name)]

    def in_triton(self, module: str, name: str) -> list[Callable[..., Any]]:
        """That function of SGLang's, from the zip beside the object, or nothing with no object.

        It loads at the first call, so that a missing zip counts as SGLang's failure.
        """
        archive = self._archive
        if archive is None:
            return []

        @cache
        def function() -> Any:
            from normfuse.cli.bench import triton_peers  # needs Triton

            return getattr(triton_peers.load(archive, module), name)

        return [lambda *arguments, **options: function()(*arguments, **options)]

    def add(self, width: int) -> Contenders:
        """(x, residual, weight), in place where the peer can."""
        for f in self.exported(f"flashinfer_add_{width}", f"flashinfer_add_pdl_{width}"):
            yield FLASHINFER, lambda x, r, w, f=f: f(x, r, w, len(x), EPS)
        for f in self.exported(f"sglang_add_{width}"):
            yield SGLANG, lambda x, r, w, f=f: f(x, w, None, r, None, EPS)
        for f in self.exported(f"quack_add_{width}"):
            yield QUACK, lambda x, r, w, f=f: f(x, w, None, r, x, r, None, None, EPS)
        if "flashinfer" in self._has:
            yield (
                FLASHINFER,
                lambda x, r, w: _lazy("flashinfer.norm.fused_add_rmsnorm")(x, r, w, EPS, True),
            )
        if "quack" in self._has:
            yield (
                QUACK,
                lambda x, r, w: _lazy("quack.rmsnorm.rmsnorm_fwd")(x, w, residual=r, eps=EPS),
            )
        if "liger_kernel" in self._has:
            forward = _lazy("liger_kernel.ops.fused_add_rms_norm.fused_add_rms_norm_forward")
            yield LIGER, lambda x, r, w: forward(x, r, w, EPS, 0.0, "gemma")

    def norm(self, width: int) -> Contenders:
        """(x, weight, out)"""
        for f in self.exported(f"flashinfer_norm_{width}", f"flashinfer_norm_pdl_{width}"):
            yield FLASHINFER, lambda x, w, y, f=f: f(x, w, y, len(x), EPS)
        for f in self.exported(f"flashinfer_serve_{width}", f"flashinfer_serve_pdl_{width}"):
            yield FLASHINFER, lambda x, w, y, f=f: f(x, w, y, EPS)
        for f in self.exported(f"sglang_norm_{width}"):
            yield SGLANG, lambda x, w, y, f=f: f(x, w, y, None, None, EPS)
        for f in self.exported(f"quack_norm_{width}"):
            yield QUACK, lambda x, w, y, f=f: f(x, w, None, None, y, None, None, None, EPS)
        if "flashinfer" in self._has:
            yield FLASHINFER, lambda x, w, y: _lazy("flashinfer.norm.rmsnorm")(x, w, EPS, y, True)
        if "quack" in self._has:
            yield QUACK, lambda x, w, y: _lazy("quack.rmsnorm.rmsnorm_fwd")(x, w, eps=EPS)
        if "liger_kernel" in self._has:
            forward = _lazy("liger_kernel.ops.rms_norm.rms_norm_forward")
            yield LIGER, lambda x, w, y: forward(x, w, EPS, 0.0, "gemma", None)

    def qk(self, width: int) -> Contenders:
        """(q, k, q_weight, k_weight), in place."""
        for f in self.exported(f"sglang_qk_norm_{width}"):
            yield SGLANG, lambda *tensors, f=f: f(*tensors, EPS)

    def sandwich(self) -> Contenders:
        """(x, residual, post_weight, weight), in place where the peer can."""
        for f in self.in_triton("layernorm.beam_fused", "_fused_sandwich_residual_rmsnorm"):
            for pdl in (False, True):
                yield SGLANG, lambda x, r, *w, f=f, pdl=pdl: f(x, r, *w, EPS, 1.0, 1.0, x, r, pdl)
        for f in self.in_triton("layernorm.fused_rmsnorm", "fused_dual_residual_rmsnorm"):
            yield SGLANG, lambda *tensors, f=f: f(*tensors, EPS)

    def gate(self, activation: str, heads: int, width: int) -> Contenders:
        """(x, gate, weight, out), of [tokens, heads, width]. One works in place, and returns x."""
        options = {"activation": activation, "is_rms_norm": True}

        def rows(tensor: Tensor) -> Tensor:
            return tensor.view(-1, width)

        def into_out(f: Any, x: Tensor, z: Tensor, w: Tensor, y: Tensor) -> None:
            f(rows(x), w, None, EPS, rows(z), rows(y), **options)

        def in_place(f: Any, x: Tensor, z: Tensor, w: Tensor, y: Tensor) -> Any:
            return f(rows(x), rows(z), w, None, eps=EPS, **options)[0].view_as(x)

        def native(f: Any, x: Tensor, z: Tensor, w: Tensor, y: Tensor) -> None:
            f(rows(x), z.view(len(z), 1, -1), w, rows(y), EPS)

        for f in self.exported(f"sglang_{activation}_gate_{width}x{heads}"):
            yield SGLANG, partial(native, f)
        for f in self.in_triton("attention.fla.layernorm_gated", "_layer_norm_fwd"):
            yield SGLANG, partial(into_out, f)
        for f in self.in_triton("attention.fla.fused_norm_gate", "layer_norm_gated_fwd"):
            yield SGLANG, partial(in_place, f)

    def gate_first(self, group: int) -> Contenders:
        """(x, gate, weight, out)"""
        options = {"group_size": group, "norm_before_gate": False, "is_rms_norm": True}
        for f in self.in_triton("attention.fla.layernorm_gated", "_layer_norm_fwd"):
            yield SGLANG, lambda x, z, w, y, f=f: f(x, w, None, EPS, z, y, **options)[0]

    def rope(self, width: int) -> Contenders:
        """(q, k, q_weight, k_weight, cos_sin, positions, spare), in place. A peer that cannot
        write q so puts it in `spare`, and returns that."""

        def beside(f: Any, q: Tensor, k: Tensor, *tensors: Tensor) -> Tensor:
            f(q, k, tensors[-1], *tensors[:-1], EPS)
            return tensors[-1]

        for f in self.exported(f"sglang_qk_rope_neox_{width}_{width}"):
            yield SGLANG, lambda *tensors, f=f: f(*tensors[:-1], EPS)
        for f in self.exported(f"sglang_qk_rope_{width}"):
            yield SGLANG, partial(beside, f)

    def add_fp8(self) -> Contenders:
        """(values, scales, y, x, residual, weight)"""
        functions = self.exported("flashinfer_add_fp8")
        if "flashinfer" in self._has:
            functions.append(_lazy("flashinfer.norm.fused_add_rmsnorm_fp8_block_quant"))
        for f in functions:
            for pdl in (False, True):
                yield FLASHINFER, lambda *tensors, f=f, pdl=pdl: f(*tensors, EPS, pdl)

    def mxfp8(self) -> Contenders:
        """(x, weight), to (y, values, swizzled scales)"""
        for f in self.in_triton("layernorm.rmsnorm_mxfp8", "rmsnorm_mxfp8"):
            yield SGLANG, lambda x, w, f=f: f(x, w, EPS)

    def backward(self, width: int) -> Contenders:
        """(d_out, d_residual_out, saved, weight, rstd, d_x), the weight's gradient included."""
        blocks = QUACK_BACKWARD_BLOCKS.get(width)
        for f in self.exported(f"quack_add_bwd_{width}") if blocks else []:
            shares = torch.empty(blocks or 0, width, device="cuda")

            def quack(*tensors: Tensor, f: Any = f, shares: Tensor = shares) -> Tensor:
                dy, dr, u, w, rstd, dx = tensors
                f(u, w, dy, dr, rstd, None, dx, shares, None, None, blocks)
                return shares.sum(0)

            yield QUACK, quack
        if "quack" in self._has:
            yield (
                QUACK,
                lambda dy, dr, u, w, rstd, dx: _lazy("quack.rmsnorm.rmsnorm_bwd")(
                    u, w, dy, rstd, dr
                ),
            )
        if "liger_kernel" in self._has:
            backward = _lazy("liger_kernel.ops.fused_add_rms_norm.fused_add_rms_norm_backward")
            forward = _lazy("liger_kernel.ops.fused_add_rms_norm.fused_add_rms_norm_forward")

            @cache
            def settings() -> tuple[Any, ...]:
                row = torch.ones(1, width, dtype=torch.bfloat16, device="cuda")
                *tiling, casting = forward(row, row, row[0], EPS, 0.0, "gemma")[3:]
                return casting, *tiling

            yield (
                LIGER,
                lambda dy, dr, u, w, rstd, dx: backward(
                    dy, dr, u, w, rstd, 0.0, *settings(), False
                ),
            )
