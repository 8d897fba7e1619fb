"""`normfuse check` fails on a fusion that ignores an operand, or is one bit out in a collective."""

from functools import partial

import pytest

from normfuse import Communicator, Experts
from normfuse.runtime.backends import BACKENDS
from test_check import assert_fails, flip, lines_of, run

__all__ = ["run"]
pytestmark = pytest.mark.alone


@pytest.mark.parametrize(
    ("name", "operand"),
    [
        ("sandwich", "post_eps"),
        ("sandwich", "residual_scale"),
        ("gate", "sigmoid"),
        ("gate", "gate_first"),
        ("rope", "interleaved2"),
        ("experts", "expert_factor"),
        ("experts", "expert_shared"),
        ("fusion-gradients", "rotate_back1"),
    ],
)
def test_a_kernel_that_ignores_an_operand_fails(run, monkeypatch, name, operand):
    def ignoring(function, *arguments):
        at = [i for i, value in enumerate(arguments) if isinstance(value, str) and value == operand]
        function(*(arguments[: at[0]] + arguments[at[0] + 2 :] if at else arguments))

    backend = BACKENDS[run.device]
    broken = {f: partial(ignoring, getattr(backend, f)) for f in ("norm", "dual_norm")}
    monkeypatch.setitem(BACKENDS, run.device, backend._replace(**broken))
    assert_fails(name, *run(name), r"are wrong\)")


@pytest.mark.parametrize(
    ("kind", "is_broken"),
    [
        ("sandwich", lambda x, residual, options: "post_weight" in options),
        ("experts' norm", lambda x, residual, options: isinstance(x, Experts)),
        ("first norm", lambda x, residual, options: residual is None),
    ],
)
def test_one_wrong_bit_of_any_fused_all_reduce_fails(run, monkeypatch, kind, is_broken):
    def broken(comm, x, residual, right=Communicator.all_reduce_rms_norm, **options):
        right(comm, x, residual, **options)
        if is_broken(x, residual, options):
            flip(options["out"], 0)

    monkeypatch.setattr(Communicator, "all_reduce_rms_norm", broken)
    status, report = run("fused-collectives", "soak")
    found = [(state, text.partition(" of ")[0]) for _, state, text in lines_of(report)]
    assert (status, found) == (1, [("FAILED", kind)] * 2), report
