"""Precompiled GPU kernels for residual add + RMSNorm, fused with collectives and FP8."""

from normfuse import nn, testing
from normfuse._version import __version__
from normfuse.comm.communicator import Communicator
from normfuse.comm.errors import CollectiveError
from normfuse.fp8 import add_rms_norm_fp8, dual_rms_norm_fp8, rms_norm_fp8
from normfuse.norm import add_rms_norm, dual_rms_norm, rms_norm
from normfuse.outputs import Fp8, Quantized
from normfuse.support import Support, supports

__all__ = [
    "CollectiveError",
    "Communicator",
    "Fp8",
    "Quantized",
    "Support",
    "__version__",
    "add_rms_norm",
    "add_rms_norm_fp8",
    "dual_rms_norm",
    "dual_rms_norm_fp8",
    "nn",
    "rms_norm",
    "rms_norm_fp8",
    "supports",
    "testing",
]
