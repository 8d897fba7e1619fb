"""A short exchange on a new workspace. Mapping can succeed where peers' writes do not arrive."""

import torch

from normfuse.comm import waiting
from normfuse.comm.call import Call, Settings, Transport, balanced_split
from normfuse.comm.errors import describe
from normfuse.runtime import devices
from normfuse.runtime.request import Request
from normfuse.spec import constants, flags

TIMEOUT = 5.0  # the ranks start it together, with their kernels loaded and their GPUs idle
PUSH_LIMITS = {"few rows": 1 << 40, "many rows": 0}  # what forces each channel


def run(transport: Transport, s: Settings, channel: str) -> None:
    """All-reduce small integers, whose sum is exact in every dtype. Raises if it is not right."""
    rows, width = min(s.max_tokens, constants.MAX_RANKS), min(s.hidden, 128)
    places = torch.arange(rows * width, device="cpu").view(rows, width)
    terms = [(1 + (places + 3 * rank) % 13).to(s.dtype) for rank in range(s.ranks)]
    x = terms[s.rank].to(s.device)
    out = torch.zeros_like(x)
    copy, counts = Request(out=out, flags=flags.PASS_THROUGH), balanced_split(rows, s.ranks)
    transport.run(Call(constants.ALL_REDUCE, x, None, None, 0, copy, Request(), counts))
    try:
        waiting.synchronize(s.device)
    except BaseException:  # the workspace is about to be freed
        transport.abort()
        devices.synchronize(s.device)
        raise
    if failures := transport.failures():
        raise RuntimeError(f"in a trial of {channel}, {describe(failures)}")
    if not torch.equal(out.cpu(), torch.stack(terms).sum(0)):
        raise RuntimeError(f"a trial of {channel} gave a wrong sum")
