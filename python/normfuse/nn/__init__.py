"""A norm module, and calls that put its kernels into a model's own norms and take them out."""

from normfuse.nn.module import RMSNorm
from normfuse.nn.swap import SwapReport, restore_norms, swap_norms

RMSNorm.__module__ = SwapReport.__module__ = __name__  # pickles name it

__all__ = ["RMSNorm", "SwapReport", "restore_norms", "swap_norms"]
