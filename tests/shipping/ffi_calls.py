"""Random valid calls of each FFI function, as {argument: value} in the documented order."""

from math import prod

from normfuse.spec import constants, flags
from shipping.probe import Device, Dtype, Tensor

GPU = Device(2, 0)
BF16, FP16, FP32, E4M3, BYTE = Dtype(4, 16), Dtype(2, 16), Dtype(2, 32), Dtype(10, 8), Dtype(1, 8)
RANKS, MAX_TOKENS, HIDDEN = 2, 16, 1024


class Calls:
    """`wild` calls may be invalid: their shapes agree, but lie at the edges of what can be."""

    def __init__(self, probe, random, wild=False):
        self.probe, self.random, self.wild = probe, random, wild
        self.dtype = random.choice([BF16, FP16, FP32])
        self._tensors = 0

    def tensor(self, shape, dtype=None, dense=False):
        """Each has its own stretch of addresses, which nothing maps."""
        self._tensors += 1
        strides, step = [], 1 if dense else self.random.choice([1, 1, 1, 2])
        for size in reversed(shape):
            strides.insert(0, min(step, 2**62))
            step = step * size + (0 if dense else self.random.choice([0, 0, 8, 3]))
        if self.wild:
            # No element is found by these strides, so any value is legal.
            extreme = self.random.choice([2**63 - 1, -(2**63), 2**62, 0, -1])
            idle = [size == 1 or 0 in shape for size in shape]
            strides = [extreme if unused else s for s, unused in zip(strides, idle, strict=True)]
        given = None if self.random.random() < 0.2 else tuple(strides)
        return Tensor(self._tensors << 52, GPU, len(shape), dtype or self.dtype, shape, given)

    def _maybe(self, value):
        return self.random.choice([value, None])

    def _width(self):
        return self.random.choice([0, 1, 128, 2**20] if self.wild else [2, 40, 128, 256])

    def _shape(self):
        sizes = [0, 1, 1, 1, 2, 3, 2**23 + 1] if self.wild else [2, 3]
        leading = self.random.choices(sizes, k=self.random.randrange(4))
        return (*(leading if prod(leading) < 2**30 else leading[:1]), self._width())

    def _request(self, shape, suffix="", residual=None, local=True):
        """`residual` is its shape, if there is to be one."""
        wide = self.random.choice([self.dtype, FP32])
        rows, blocks = prod(shape[:-1]), shape[-1] // constants.SCALE_BLOCK
        kinds = [(0, None), (0, (1,)), (flags.SCALE_PER_ROW, (rows, 1))]
        if shape[-1] % constants.SCALE_BLOCK == 0:
            kinds.append((flags.SCALE_PER_BLOCK, (rows, blocks)))
        values = self._maybe(self.tensor(shape, E4M3))
        format, scales = self.random.choice(kinds) if values else (0, None)
        request = {
            "residual": residual and self.tensor(residual, wide),
            "weight": self.tensor(shape[-1:], self.random.choice([self.dtype, FP32])),
            "out": self.tensor(shape),
            "residual_out": residual and self.tensor(residual, wide),
            "rstd": self._maybe(self.tensor(shape[:-1], FP32)) if local else None,
            "values": values,
            "scales": scales and self.tensor(scales, FP32),
            "eps": 1e-6,
            "multiplier": 0.5,
            "weight_offset": 1.0,
            "scale": 2.0,
            "flags": format | self.random.randrange(8),
        }
        return {name + suffix: value for name, value in request.items()}

    def _limits(self):
        return {"ranks": RANKS, "max_tokens": MAX_TOKENS, "hidden": HIDDEN, "dtype": self.dtype}

    def abi_version(self):
        return {}

    version = source_digest = abi_version

    def has_kernels(self):
        return {"device": GPU}

    driver_problem = has_kernels

    def named_arguments(self):
        return {"function": "norm"}

    def norm(self):
        shape = self._shape()
        return {"x": self.tensor(shape), **self._request(shape, residual=self._maybe(shape))}

    def dual_norm(self):
        call = {}
        for suffix in "12":
            shape = self._shape()
            call |= {f"x{suffix}": self.tensor(shape), **self._request(shape, suffix)}
        return call

    def rmsnorm_fused_parallel(self):
        call = {}
        for i in "12":
            shape = self._shape()
            shapes = {f"input{i}": shape, f"weight{i}": shape[-1:], f"output{i}": shape}
            call |= {name: self.tensor(shape) for name, shape in shapes.items()}
        return call | {"eps": 1e-6, "enable_pdl": 1}

    def norm_backward(self):
        shape, wide = self._shape(), self.random.choice([self.dtype, FP32])
        return {
            "d_out": self.tensor(shape),
            "d_residual_out": self._maybe(self.tensor(shape, wide)),
            "saved": self.tensor(shape, wide),
            "weight": self.tensor(shape[-1:]),
            "rstd": self._maybe(self.tensor(shape[:-1], FP32)),
            "d_x": self.tensor(shape),
            "d_residual": self._maybe(self.tensor(shape, wide)),
            "d_weight": self.tensor(shape[-1:]),
            "partials": self.tensor((8, shape[-1]), FP32, dense=True),
            "eps": 1e-6,
            "multiplier": 0.5,
            "weight_offset": 1.0,
            "saved_scale": 1.0,
            "pdl": 1,
        }

    def workspace_bytes(self):
        return self._limits()

    def init_workspace(self):
        workspace = Tensor(self.probe.memory + 128, GPU, 1, BYTE, (4 << 20,), (1,))
        return {"workspace": workspace, **self._limits()}

    def make_communicator(self):
        options = {
            "rank": 0,
            "timeout": 1.0,
            "max_sms": 0,
            "push_limit": self.random.choice([-1, 0]),
        }
        workspaces = {f"workspace{rank}": (rank + 1) << 40 for rank in range(RANKS)}
        return {
            "device": GPU,
            **self._limits(),
            **options,
            "status": self.probe.memory,
            **workspaces,
        }

    def collective(self):
        """For rank 0 of a communicator that this makes."""
        assert not self.probe.call("make_communicator", self.make_communicator().values()).error
        op, width = self.random.randrange(4), min(self._width(), HIDDEN // 4)
        counts = self.random.choices([0, 1, 2] if self.wild else [2, 3], k=RANKS)
        if op == constants.ALL_TO_ALL:
            counts = counts[:1] * RANKS
        dual = op == constants.ALL_GATHER and self.random.random() < 0.7
        columns = 3 * width if dual else width
        own, whole = (counts[0], columns), (sum(counts), columns)
        result = own if op == constants.REDUCE_SCATTER else whole
        if dual:
            first, second = (self._request((whole[0], width), i, local=False) for i in "12")
        else:
            sharded = op == constants.ALL_REDUCE and self.random.random() < 0.5
            first = self._request(result, "1", own if sharded else result, local=False)
            first["flags1"] |= flags.SHARDED_RESIDUAL if sharded else 0
            unused = self._request(result, "2").items()
            second = {name: None if isinstance(v, Tensor) else v for name, v in unused}
        return {
            "op": op,
            "x": self.tensor(own if op == constants.ALL_GATHER else whole),
            "add_in": self._maybe(self.tensor(own)) if op == constants.REDUCE_SCATTER else None,
            "gathered": self.tensor(whole) if dual else None,
            "max_sms": self.random.randrange(3),
            **first,
            **second,
            **(
                {} if op == constants.ALL_TO_ALL else {f"count{i}": n for i, n in enumerate(counts)}
            ),
        }


FUNCTIONS = [name for name in vars(Calls) if name[0] != "_" and name != "tensor"]
