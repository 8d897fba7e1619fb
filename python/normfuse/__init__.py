"""Precompiled GPU kernels for residual add + RMSNorm, fused with collectives and quantisation."""

import sys

from normfuse import nn, testing
from normfuse._version import __version__
from normfuse.comm.communicator import Communicator
from normfuse.comm.errors import CollectiveError
from normfuse.ops import fp8, norm, outputs, support
from normfuse.ops.backward import rms_norm_backward
from normfuse.ops.experts import Experts
from normfuse.ops.fp8 import add_rms_norm_fp8, dual_rms_norm_fp8, rms_norm_fp8
from normfuse.ops.gated import gated_rms_norm
from normfuse.ops.norm import add_rms_norm, dual_rms_norm, rms_norm
from normfuse.ops.quant import Fp8, Int8, Mx, Nvfp4, Quantized
from normfuse.ops.rope import qk_rms_norm_rope
from normfuse.ops.sandwich import sandwich_rms_norm
from normfuse.ops.support import Support, supports

# Imports and pickles from release 0.1 name these modules, and torch.load's list of safe classes
# goes by that name too.
Fp8.__module__ = Quantized.__module__ = "normfuse.outputs"
Int8.__module__ = Mx.__module__ = Nvfp4.__module__ = "normfuse"
Support.__module__ = "normfuse.support"
sys.modules.update({m.__name__.replace(".ops.", "."): m for m in (fp8, norm, outputs, support)})

__all__ = [
    "CollectiveError",
    "Communicator",
    "Experts",
    "Fp8",
    "Int8",
    "Mx",
    "Nvfp4",
    "Quantized",
    "Support",
    "__version__",
    "add_rms_norm",
    "add_rms_norm_fp8",
    "dual_rms_norm",
    "dual_rms_norm_fp8",
    "gated_rms_norm",
    "nn",
    "qk_rms_norm_rope",
    "rms_norm",
    "rms_norm_backward",
    "rms_norm_fp8",
    "sandwich_rms_norm",
    "supports",
    "testing",
]
