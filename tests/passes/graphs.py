"""Models' ways of writing a norm, and a quick way to put one through the pass."""

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.decomposition import select_decomp_table
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from normfuse.passes import FuseNorms
from oracle import randn

WIDTH, HEAD, TOKENS = 256, 64, 6


class Tensors:
    def __init__(self, device, dtype=torch.bfloat16):
        self.x, self.r, self.z = (randn(TOKENS, WIDTH, dtype=dtype, device=device) for _ in "xrz")
        self.w, self.w2 = (randn(WIDTH, dtype=dtype, device=device) for _ in "12")
        self.wq, self.wk = (randn(HEAD, dtype=dtype, device=device) for _ in "qk")
        self.up = randn(8, WIDTH, dtype=dtype, device=device)
        self.table, self.narrow = (randn(9, n, dtype=dtype, device=device) for n in (HEAD, 32))
        self.positions = torch.tensor([4, 0, 8, 1, 1, 7], device=device)
        self.scale = torch.tensor([0.02], device=device)
        self.r32, self.w32 = self.r.float() * 1.001, self.w.float() * 1.001


def unit(x, eps=1e-6):
    x = x.float()
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


def llama(x, w):
    return w * unit(x).to(x.dtype)


def gemma(x, w, eps=1e-6):
    return (unit(x, eps) * (1.0 + w.float())).to(w.dtype)


def plain(x, w):
    return (unit(x) * w.float()).to(w.dtype)


def silu(z):
    return functional.silu(z.float())


def to_fp8(y, scale, largest=448.0):
    return (y.float() / scale).clamp(-largest, largest).to(torch.float8_e4m3fn)


def rotate(x, rows, interleaved=False, sign=1):
    """In fp32, as Inductor would."""
    cos, sin = rows.float().unsqueeze(-2).chunk(2, -1)
    part, rest = x.float().split([rows.shape[-1], x.shape[-1] - rows.shape[-1]], -1)
    a, b = (part[..., ::2], part[..., 1::2]) if interleaved else part.chunk(2, -1)
    halves = (
        (a * cos - b * sin, b * cos + a * sin)
        if sign > 0
        else (a * cos + b * sin, b * cos - a * sin)
    )
    turned = torch.stack(halves, -1).flatten(-2) if interleaved else torch.cat(halves, -1)
    return torch.cat([turned, rest], -1).to(x.dtype)


def heads(t):
    """Normalised q and k, from slices of one projection."""
    q, k, _ = t.x.view(-1, 4, HEAD).split([2, 1, 1], 1)
    return llama(q, t.wq), llama(k, t.wk)


def through_pass(function, *arguments, dynamic=False, **options):
    """(the pass, the results), from the graph that Inductor would get, run eagerly."""
    fuse = FuseNorms(**options)

    def compiler(module, _):
        fuse(module.graph)
        module.recompile()
        return module

    torch.compiler.reset()
    backend = aot_autograd(fw_compiler=compiler, decompositions=select_decomp_table())
    return fuse, torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic)(
        *arguments
    )


def assert_same_rounding(found, wanted):
    """Only the order of a sum may differ. Rounding in another place changes a fifth of the bits."""
    for a, b in zip(tree_leaves(found), tree_leaves(wanted), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        if a.dtype == torch.float32:
            torch.testing.assert_close(a, b, rtol=1e-5, atol=1e-5)
        else:
            assert (a.float() == b.float()).float().mean() > 0.99
            torch.testing.assert_close(a.float(), b.float(), rtol=0.13, atol=0.02)
