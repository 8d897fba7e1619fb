"""FlashInfer's norms with FP4 results. They are imported from `compat.flashinfer`.

`global_scale` multiplies, as in FlashInfer's kernel, though its docstring says that it divides.
"""

from math import prod

import torch
from torch import Tensor

from normfuse import Mx, Nvfp4, Quantized, add_rms_norm, rms_norm
from normfuse.compat.gradients import detached
from normfuse.runtime.expect import expect_dtype, expect_rows, expect_shape, expect_tensor

FP4, E4M3, E8M0 = torch.float4_e2m1fn_x2, torch.float8_e4m3fn, torch.float8_e8m0fnu
_SCALE_FORMATS = {16: "e4m3", 32: "ue8m0"}


def _format(
    global_scale: Tensor | None, block_size: int, scale_format: str | None, swizzled: bool
) -> Mx | Nvfp4:
    if block_size not in _SCALE_FORMATS:
        raise ValueError(f"block_size is {block_size!r}, but must be 16 or 32")
    if scale_format not in (None, wanted := _SCALE_FORMATS[block_size]):
        raise ValueError(
            f"scale_format is {scale_format!r}, but block_size={block_size} needs {wanted!r}"
        )
    if block_size == 32:  # FlashInfer ignores the global scale here too
        return Mx("fp4", swizzled=swizzled)
    return Nvfp4(1.0 if global_scale is None else detached(global_scale), swizzled=swizzled)


def _as_dtype(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """FlashInfer also takes each of these as plain bytes."""
    expect_dtype(name, expect_tensor(name, tensor).dtype, [dtype, torch.uint8])
    return detached(tensor) if tensor.dtype == dtype else tensor.view(dtype)


def _tiles(input: Tensor, block: int) -> tuple[int, int]:
    """Of swizzled scales: down the rows, and along them."""
    return (prod(input.shape[:-1]) + 127) // 128, (input.shape[-1] // block + 3) // 4


def _scales_out(name: str, given: Tensor, input: Tensor, quant: Mx | Nvfp4) -> Tensor:
    dtype, block = (E8M0, 32) if isinstance(quant, Mx) else (E4M3, 16)
    is_bytes = expect_tensor(name, given).dtype == torch.uint8
    scales = given if is_bytes and dtype == E8M0 else _as_dtype(name, given, dtype)
    if not scales.is_contiguous():
        raise ValueError(f"{name} has strides {scales.stride()}, but must be contiguous")
    if quant.swizzled:
        count = 512 * prod(_tiles(input, block))
        expect_shape(name, scales := scales.view(-1), [count])
        return scales
    expect_shape(name, scales, (*input.shape[:-1], input.shape[-1] // block))
    return scales.view(prod(input.shape[:-1]), scales.shape[-1])


def _outputs(
    input: Tensor, quant: Mx | Nvfp4, y_fp4: Tensor | None, block_scale: Tensor | None,
    y_out: Tensor | None = None,
) -> Quantized:  # fmt: skip
    expect_rows("input", input)
    shape = *input.shape[:-1], input.shape[-1] // 2
    values = input.new_empty(shape, dtype=FP4) if y_fp4 is None else _as_dtype("y_fp4", y_fp4, FP4)
    expect_shape("y_fp4", values, shape)
    scales = None if block_scale is None else _scales_out("block_scale", block_scale, input, quant)
    return Quantized(values, scales, detached(y_out))


def _as_returned(scales: Tensor | None, input: Tensor) -> Tensor:
    assert scales is not None
    scales = scales.view(torch.uint8) if scales.dtype == E8M0 else scales
    return scales if scales.dim() == 1 else scales.view(*input.shape[:-1], scales.shape[-1])


def _results(
    made: Quantized, input: Tensor, y_fp4: Tensor | None, block_scale: Tensor | None
) -> tuple[Tensor, Tensor]:
    scales = _as_returned(made.scales, input) if block_scale is None else block_scale
    return made.values if y_fp4 is None else y_fp4, scales


def rmsnorm_fp4quant(
    input: Tensor,
    weight: Tensor,
    y_fp4: Tensor | None = None,
    block_scale: Tensor | None = None,
    global_scale: Tensor | None = None,
    eps: float = 1e-6,
    block_size: int = 16,
    scale_format: str | None = None,
    is_sf_swizzled_layout: bool = False,
    enable_pdl: bool | None = None,
) -> tuple[Tensor, Tensor]:
    """rmsnorm(input) as NVFP4, or with `block_size=32` as MXFP4: (y_fp4, block_scale)."""
    quant = _format(global_scale, block_size, scale_format, is_sf_swizzled_layout)
    made = rms_norm(
        detached(input), detached(weight), eps, quant=quant,
        out=_outputs(input, quant, y_fp4, block_scale), pdl=enable_pdl is None or enable_pdl,
    )  # fmt: skip
    return _results(made, input, y_fp4, block_scale)


def add_rmsnorm_fp4quant(
    input: Tensor,
    residual: Tensor,
    weight: Tensor,
    y_fp4: Tensor | None = None,
    block_scale: Tensor | None = None,
    global_scale: Tensor | None = None,
    eps: float = 1e-6,
    block_size: int = 16,
    scale_format: str | None = None,
    is_sf_swizzled_layout: bool = False,
    output_both_sf_layouts: bool = False,
    block_scale_unswizzled: Tensor | None = None,
    enable_pdl: bool | None = None,
    y_out: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Add `input` to `residual`, and give the norm of that sum as `rmsnorm_fp4quant` does.

    With `output_both_sf_layouts` the scales are swizzled, and a third result has them row by row,
    at the cost of a copy. `y_out` takes the norm in 16 bits.
    """
    swizzled = is_sf_swizzled_layout or output_both_sf_layouts
    quant = _format(global_scale, block_size, scale_format, swizzled)
    out, plain = _outputs(input, quant, y_fp4, block_scale, y_out), block_scale_unswizzled
    if output_both_sf_layouts and plain is not None:
        by_row = _format(None, block_size, None, False)
        _scales_out("block_scale_unswizzled", plain, input, by_row)
    residual = detached(residual)
    made, _ = add_rms_norm(
        detached(input), residual, detached(weight), eps, round_sum=True, quant=quant, out=out,
        residual_out=residual, pdl=enable_pdl is None or enable_pdl,
    )  # fmt: skip
    results = _results(made, input, y_fp4, block_scale)
    if not output_both_sf_layouts:
        return results

    assert made.scales is not None
    rows, count = prod(input.shape[:-1]), input.shape[-1] // block_size
    row_tiles, fours = _tiles(input, block_size)
    tiles = made.scales.view(torch.uint8).view(row_tiles, fours, 32, 4, 4).transpose(1, 3)
    scales = tiles.reshape(128 * row_tiles, 4 * fours)[:rows, :count]
    if plain is None:
        return *results, _as_returned(scales.contiguous().view(made.scales.dtype), input)
    plain.view(torch.uint8).view(rows, count).copy_(scales)
    return *results, plain
