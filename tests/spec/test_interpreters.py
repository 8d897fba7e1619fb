"""Python and C++ interpret one table: the same calls give the same errors and the same launches."""

from collections import Counter
from math import prod
from random import Random

import pytest
import torch

from normfuse.comm.call import Call
from normfuse.comm.checks import check_call
from normfuse.kernels.compiler import specialize
from normfuse.runtime import backends, jit, objects
from normfuse.runtime.devices import DTYPES
from normfuse.runtime.formats import values_shape
from normfuse.runtime.request import POSITIONAL, Backward, Request, backward_to_ffi, tail_of, to_ffi
from normfuse.spec import constants, flags, formats
from normfuse.spec.operands import BACKWARD, FORMAT_OPERANDS, FORWARD
from normfuse.spec.stages import FAMILIES
from normfuse.testing import local_ranks
from simulator import interpreter
from simulator.gpu import VARIANTS

pytestmark = pytest.mark.quick

CALLS = 2000
NEEDS = {row.name: row.needs for row in FORWARD.rows}
ODD_DTYPES = [*DTYPES.values(), torch.int16, torch.float64]
ODD_NUMBERS = [float("nan"), float("inf"), -1.5, 0.0, 1e39, 3, None, 1, 64, True]


class Draw:
    """Valid calls made from the tables' rows, and then up to two faults."""

    def __init__(self, seed):
        self.random = Random(seed)
        self.dtype = DTYPES[self.random.choice(formats.FLOATS)]
        self.has_tail = self.random.random() < 0.4
        self.is_dense = self.random.random() < 0.5

    def tensor(self, shape, dtype):
        pick = self.random.choice
        if self.is_dense:
            return torch.empty(shape, dtype=dtype)
        strides, step = [0] * len(shape), pick([1, 1, 1, 2])
        order = pick([reversed, reversed, lambda dims: self.random.sample(dims, len(dims))])
        for dim in order(range(len(shape))):
            strides[dim], step = step, step * max(shape[dim], 1) + pick([0, 0, 8, 3])
        start = pick([0, 0, 8, 1])
        return torch.empty(start + step, dtype=dtype).as_strided(shape, strides, start)

    def shape(self):
        leading = self.random.choices([1, 2, 3, 5, 2, 3, 5, 0], k=self.random.randrange(5))
        return (
            *leading,
            self.random.choice([0, 1, 8, 128, 136, 256, 769, 1024, 2048, 8192, 20480]),
        )

    def takes(self, row, given, family, function):
        """Most calls have no named operand, or they would all take the general kernels."""
        needed = [name for name in given if NEEDS.get(name) == row.name]
        if getattr(row, "required", False) or needed:
            return True
        # Two rows that need each other come as a pair.
        has_company = not row.needs or row.needs in given or NEEDS.get(row.needs) == row.name
        is_possible = function not in row.refused_by and family in row.families and has_company
        return is_possible and self.random.random() < (0.8 if row.positional else self.has_tail / 2)

    def operands(self, table, source, shapes, function):
        pick, width = self.random.choice, source.shape[-1]
        family = pick(list(FAMILIES)) if self.has_tail else "residual"
        given, tokens = {table.source: source}, source.shape[:-2]
        pairs, top_k = pick([width // 2, width // 16 * 8, width // 4]), pick([0, 1, 3, 8])
        group = pick([g for g in (1, 8, 128, 256, width) if g and width % g == 0])
        for row in sorted(table.rows, key=lambda row: not getattr(row, "required", False)):
            if row in FORMAT_OPERANDS or not self.takes(row, given, family, function):
                continue
            if row in table.scalars:
                given[row.name] = {"switch": 1, "count": group}.get(row.domain, pick([0.25, 2.0]))
                continue
            rows = shapes[row.by_owner]
            shape = {
                "rows": rows, "tokens": rows, "columns": rows[-1:], "per_row": rows[:-1],
                "one": pick([(), (1,), (1, 1)]), "choices": (*rows[:-1], top_k),
                "table": (pick([0, 1, 5]), 2 * pairs), "positions": tokens, "pairs": (pairs,),
            }.get(row.shape)  # fmt: skip
            if shape is not None:
                dtypes = [given.get(row.like, source).dtype] * 2 if row.like else []
                given[row.name] = self.tensor(shape, pick(dtypes + [DTYPES[d] for d in row.dtypes]))
                if row.replaces in given and self.random.random() < 0.3:
                    given[row.name] = given[row.replaces]
        if "axes" in given:
            given["positions"] = self.tensor((3, *tokens), given["positions"].dtype)
        if "group_size" in given:
            given["rstd"] = None
            for name in {"weight", "d_weight"} & set(given) if pick([0, 1]) else []:
                given[name] = given[name][:group]
        return {name: t for name, t in given.items() if name != table.source}

    def source(self, x, r):
        """x gave the shape of the rows. With experts, any number of rows stand behind them."""
        has_experts = isinstance(r.expert_index, torch.Tensor) and self.random.random() < 0.9
        return (
            self.tensor((self.random.choice([0, 1, 7]), x.shape[-1]), x.dtype) if has_experts else x
        )

    def request(self, x, function, owner_shape=None):
        r = Request(**self.operands(FORWARD, x, (x.shape, owner_shape or x.shape), function))
        r = r._replace(flags=self.random.randrange(8))
        if self.random.random() < (0.5 if r.cos_sin is None else 0.9):
            return r
        pick = self.random.choice
        width, may_misfit = x.shape[-1], self.random.random() < 0.2
        format = pick(
            [f for f in formats.FORMATS if may_misfit or not f.groups or width % 128 == 0]
        )
        options = {
            "least_scale": 0.25, "amax_limit": 2.0, "scale_group": pick([32, 64]), "swizzled": 1,
            "global_scale": self.tensor((1,), torch.float32), "pad_scales": 1, "pad_values": 1,
        }  # fmt: skip
        r = r._replace(**{name: options[name] for name in format.takes if pick([0, 0, 1])})
        group, rows = r.scale_group or (*format.groups, width or 1)[0], prod(x.shape[:-1])
        shape = formats.scales_shape(format, rows, width // group, r.swizzled, r.pad_scales)
        shape = shape if format.computes_scales else pick([(), (1,), None])
        rounds = "least_scale" in format.takes and pick([0, 1])
        values = values_shape(format, x.shape, r.pad_values), DTYPES[pick(format.elements)]
        return r._replace(
            values=self.tensor(*values),
            scales=None if shape is None else self.tensor(shape, DTYPES[format.scale]),
            flags=r.flags | format.flag | (flags.POWER_OF_TWO if rounds else 0),
        )

    def broken(self, table, r, source):
        """With faults, which may happen to leave it valid."""
        pick = self.random.choice
        for _ in range(pick([0, 0, 1, 1, 2])):
            row = pick([row for row in table.rows if row.name != "partials"])
            old = getattr(r, row.name)
            if table is FORWARD and self.random.random() < 0.2:
                r = r._replace(flags=r.flags ^ 1 << self.random.randrange(16))
            elif row in table.scalars:
                r = r._replace(**{row.name: pick(ODD_NUMBERS)})
            else:
                old = source if old is None else old
                others = [value for value in (source, *r) if isinstance(value, torch.Tensor)]
                new = (
                    None,
                    pick(others),
                    self.tensor(old.shape, pick(ODD_DTYPES)),
                    self.tensor(self.shape(), old.dtype),
                    old.new_empty(()).expand(old.shape),
                    old.new_empty([1] * 65),
                )
                r = r._replace(**{row.name: pick(new)})
        return r

    def norms(self, count):
        sources = [self.tensor(self.shape(), self.dtype) for _ in range(count)]
        function = "norm" if count == 1 else "dual"
        norms = [(x, self.broken(FORWARD, self.request(x, function), x)) for x in sources]
        return to_ffi(*((self.source(x, r), r) for x, r in norms))

    def backward(self):
        d_out = self.tensor(self.shape(), self.dtype)
        operands = self.operands(BACKWARD, d_out, [d_out.shape] * 2, "norm")
        b = self.broken(BACKWARD, Backward(d_out, **operands, pdl=self.random.randrange(2)), d_out)
        partials = None if b.d_weight is None else torch.empty(40, d_out.shape[-1])
        return backward_to_ffi(b._replace(partials=partials))


def outcome(simulator, function, *arguments):
    """The error, or else each launch with its parameters as the driver would get them."""
    simulator.executes, simulator.launches = False, []
    try:
        function(*arguments)
    except (TypeError, ValueError) as error:
        assert simulator.launches == []
        return f"{type(error).__name__}: {error}"
    return [
        (
            *launch[:5],
            interpreter.pack(specialize(VARIANTS[launch.name]).parameters, launch.arguments),
        )
        for launch in simulator.launches
        if launch.name in VARIANTS
    ]


def assert_varied(outcomes, least_errors):
    kinds = Counter("".join(filter(str.isalpha, o))[:40] for o in outcomes if isinstance(o, str))
    assert len(kinds) >= least_errors
    assert sum(not isinstance(o, str) for o in outcomes) > len(outcomes) / 6


@pytest.mark.parametrize("function", backends.Backend._fields)
def test_a_local_call_has_one_outcome(simulator, function):
    module = objects.require()
    in_cpp = getattr(module, "norm_backward" if function == "backward" else function)
    in_python = getattr(backends.checked_backend(jit.norms, jit.backward), function)
    # The JIT has no native kernels.
    tail = [] if function == "backward" else ["kernel", "triton"]
    outcomes = []
    for seed in range(CALLS):
        draw = Draw(seed)
        arguments = (
            draw.backward() if function == "backward" else draw.norms(1 + ("dual" in function))
        )
        outcomes.append(outcome(simulator, in_python, *arguments))
        assert outcome(simulator, in_cpp, *arguments, *tail) == outcomes[-1], seed
    assert_varied(outcomes, 40)
    assert len({launch[0] for o in outcomes if isinstance(o, list) for launch in o}) >= 20


def test_a_collective_gets_one_error(simulator):
    """Its launches differ by design: the object has its own kernels."""
    ranks = {
        dtype: local_ranks(2, max_tokens=8, hidden=256, dtype=dtype, device="cpu")[0]
        for dtype in map(DTYPES.get, formats.FLOATS)
    }
    outcomes = []
    for seed in range(CALLS):
        draw = Draw(seed)
        connection = ranks[draw.dtype]._endpoint._connection
        x, is_sharded = draw.tensor((5, draw.random.choice([8, 256])), draw.dtype), seed % 2
        r = draw.request(x, "collective", (3, x.shape[1]) if is_sharded else None)
        r = draw.broken(FORWARD, r, x)
        is_sharded = is_sharded and r.residual is not None
        r = r._replace(
            flags=r.flags & ~flags.SHARDED_RESIDUAL | is_sharded * flags.SHARDED_RESIDUAL
        )
        if r.expert_index is not None and r.expert_index.shape[:-1] != (5,):
            continue  # split_rows refuses it, and comm/test_bad_input.py compares that
        call = Call(constants.ALL_REDUCE, draw.source(x, r), None, None, 0, r, Request(), [3, 2])
        flat = *call[:5], *r[:POSITIONAL], *call.second[:POSITIONAL], *tail_of(r, "1")
        outcomes.append(outcome(simulator, check_call, call, connection.settings))
        assert outcome(simulator, connection.transport.launch, *flat) == outcomes[-1], seed
    assert_varied(outcomes, 40)
