"""The torch.library operators, and what autograd, vmap, DTensor and Inductor know of them."""

from normfuse.torch_ops import batching, folding, lowering, sharding

__all__ = ["batching", "folding", "lowering", "sharding"]
