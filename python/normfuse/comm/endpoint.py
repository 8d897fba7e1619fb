"""A rank's end of a connection: it orders calls, shows them to tracers, and reports failures."""

from itertools import count
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from normfuse._torch import (
    current_raw_stream,
    forget_writes,
    is_compiling,
    mark_written,
    needs_operator,
)
from normfuse.comm.call import Call, Settings
from normfuse.comm.checks import read_tag
from normfuse.comm.connection import Connection, leaving
from normfuse.comm.errors import CollectiveError
from normfuse.comm.native import NativeTransport
from normfuse.runtime.expect import expect_device, expect_tensor
from normfuse.runtime.hints import crosses, expect_hint, for_operator, hint_tail
from normfuse.runtime.log import warn_once
from normfuse.runtime.operands import read_operands
from normfuse.runtime.request import tensors_of
from normfuse.spec.constants import ALL_TO_ALL
from normfuse.spec.operands import FORWARD
from normfuse.torch_ops import library, registry, schemas

# An operator's arguments can name an endpoint only by number.
_ENDPOINTS: WeakValueDictionary[int, "Endpoint"] = WeakValueDictionary()
_numbers = count()
_BACKWARD_ORDERS = WeakTensorKeyDictionary()


class Endpoint:
    def __init__(self, connection: Connection) -> None:
        self.settings = connection.settings
        self._connection: Connection | None = connection
        self._stream: torch.cuda.Stream | None = None
        self.number = next(_numbers)
        _ENDPOINTS[self.number] = self
        self.order, self._is_closed = connection.order, False
        self._is_native = isinstance(connection.transport, NativeTransport)
        device = self.settings.device
        self._on_gpu, self._gpu, self._raw_stream = device.type == "cuda", device.index, -1

    def _open(self) -> Connection:
        if self._connection is None or self._is_closed:
            raise RuntimeError("the communicator is closed")
        return self._connection

    def check(self, wait: bool = True) -> None:
        connection = self._open()
        if wait:
            connection.wait()
        if failures := connection.failures():
            raise CollectiveError(failures)

    def abort(self) -> None:
        if connection := self._connection:
            connection.abort()

    def close(self) -> None:
        connection, was_closed, self._is_closed = self._connection, self._is_closed, True
        if connection is not None and not was_closed:
            try:
                connection.close()
            finally:  # only now, since another thread may have to abort the wait
                self._connection = None

    def leave(self) -> None:
        """Close after an exception. Calls that can still finish do, as peers may need them."""
        if connection := self._connection:
            with leaving():
                self.close()
            connection.abort()  # another thread may be waiting on the host

    def __del__(self) -> None:
        if self._connection is not None:
            self._connection.drop()

    def _follow_last_call(self) -> None:
        """Calls run in the order that they are made, even on different streams."""
        if current_raw_stream(self._gpu) == self._raw_stream:
            return
        last, stream = self._stream, torch.cuda.current_stream(self.settings.device)
        self._stream, self._raw_stream = stream, stream.cuda_stream
        if last is not None and _is_capturing(last) == _is_capturing(stream):
            stream.wait_stream(last)

    def serves(self, x: Any, counts: Any, tag: int) -> bool:
        """Might `launch` take this call? The FFI would read other counts as none, or as a tail."""
        return (
            not is_compiling()
            and self._is_native
            and type(x) is Tensor
            and x.is_cuda is self._on_gpu
            and type(tag) is int
            and (counts is None or (type(counts) in (list, tuple)
                                    and len(counts) == self.settings.ranks
                                    and type(counts[0]) is int))
        )  # fmt: skip

    def launch(
        self, arguments: tuple[Any, ...], written: list[Tensor], counts: Any,
        tail: tuple[Any, ...], tag: int, prefetch: Tensor | None,
    ) -> bool:  # fmt: skip
        """Hand the object its arguments, unchecked. False means that it did nothing with them."""
        connection: Any = self._connection
        if self._is_closed or (connection.for_cpu is not None and connection.for_cpu.failures()):
            return False
        if counts is not None:
            arguments += tuple(counts)
        if tag:
            tail += "tag", tag
        if prefetch is not None:
            tail += hint_tail(prefetch, arguments[1])
        if self._on_gpu:
            self._follow_last_call()
        try:
            connection.transport.launch(*(arguments + tail))
        except RuntimeError:
            tensors = [each for each in arguments + tail if isinstance(each, Tensor)]
            if connection.failures() or not all(map(crosses, tensors)):
                return False
            raise  # it is the driver's, and a part of the call may have been launched
        except Exception:
            return False
        mark_written(written)
        return True

    def run(self, call: Call) -> None:
        connection = self._open()
        if connection.failures():
            self.check()  # waits, so that the report is whole
        transport = connection.transport
        if connection.slab is not None:
            if call.x.device == self.settings.device:
                if call.x.is_cuda:
                    self._follow_last_call()
            elif call.x.is_cpu and connection.for_cpu is not None:
                transport = connection.for_cpu
            else:
                expect_device("x", call.x, self.settings.device)
        elif call.x.is_cuda and self.settings.device.type == "cpu" and connection.is_fallback:
            warn_once(
                "GPU tensors take the torch transport, which is many times slower, since their "
                "communicator was made for the CPU. Give it their device="
            )
        try:
            transport.run(call)
        except RuntimeError:
            if (
                transport is connection.transport
                and connection.slab is not None
                and connection.failures()
            ):
                self.check()  # the failure came to light between our look and the object's
            raise
        mark_written(call.outputs())

    def submit(self, call: Call, order: Tensor | None = None) -> None:
        if type(call.tag) is not int or call.tag:
            call = call._replace(tag=read_tag(call.tag))
        if call.prefetch is not None:
            expect_hint(call.prefetch)
        tensors = *call[1:4], *tensors_of(call.first)
        if call.gathered is not None:
            tensors += tensors_of(call.second)
        if not needs_operator(*tensors):
            self.run(call)
            return
        for name in ("add_in", "gathered"):
            if getattr(call, name) is not None:
                expect_tensor(name, getattr(call, name))
        first = read_operands(FORWARD, call.first, "" if call.gathered is None else "1")
        second = read_operands(FORWARD, call.second, "2")
        library.refuse_gradients("collectives with out=..., quant=... or Experts", *tensors)
        library.refuse_transforms("collectives")
        requests = *schemas.arguments(first), *schemas.arguments(second)
        tail = schemas.tail_arguments(schemas.COLLECTIVE, first, second)
        _collective(
            self.order if order is None else order, self.number, *call[:5], call.counts,
            *requests, call.tag, *tail, prefetch=for_operator(call.prefetch, call.x),
        )  # fmt: skip


def endpoint_numbered(number: int) -> Endpoint:
    if (end := _ENDPOINTS.get(number)) is None:
        raise RuntimeError("the communicator that this graph was traced with no longer exists")
    return end


class Traced(NamedTuple):
    """An endpoint inside an operator, where `order` is the graph's stand-in for its own."""

    end: Endpoint
    order: Tensor

    @property
    def settings(self) -> Settings:
        return self.end.settings

    def for_backward(self, gradient: Tensor) -> "Traced":
        """A graph's backward pass orders its calls by a tensor of its own. Autograd would save
        `order`, and then refuse it once another backward pass had written it."""
        if self.order not in _BACKWARD_ORDERS:
            _BACKWARD_ORDERS[self.order] = gradient.new_zeros(1)
        return Traced(self.end, _BACKWARD_ORDERS[self.order])

    def serves(self, *call: object) -> bool:
        return False

    def submit(self, call: Call) -> None:
        self.end.submit(call, self.order)


def _is_capturing(stream: torch.cuda.Stream) -> bool:
    with torch.cuda.stream(stream):
        return torch.cuda.is_current_stream_capturing()


_spell_tail = schemas.tail_speller(schemas.COLLECTIVE, "1", "2")


def _run_traced(order: Tensor, number: int, *flat: Any, prefetch: Tensor | None = None) -> None:
    end = endpoint_numbered(number)
    forget_writes(end.order)  # a graph that recomputes a collective has saved it
    op, x, _, gathered, _, counts = flat[:6]
    middle, last = 6 + schemas.REQUEST_ARGUMENTS, 6 + 2 * schemas.REQUEST_ARGUMENTS
    requests, tail = (flat[6:middle], flat[middle:last]), flat[last + 1 :]
    tag = flat[last] if len(flat) > last else 0  # the dispatcher leaves off defaults
    if end.serves(x, counts, tag):
        one, written = schemas.spell(x, requests[0])
        two, more = schemas.spell(x, requests[1])
        written += more if gathered is None else [gathered, *more]
        given = None if op == ALL_TO_ALL else counts
        if end.launch(flat[:5] + one + two, written, given, _spell_tail(tail), tag, prefetch):
            return
    first, second = schemas.requests_from(requests, schemas.COLLECTIVE, tail)
    end.run(Call._make((*flat[:5], first, second, counts, tag, prefetch)))


_collective = registry.define(
    "collective(Tensor(o!) order, int channel, int op, Tensor x, Tensor? add_in, "
    "Tensor(g!)? gathered, int max_sms, SymInt[] counts, "
    f"{schemas.request('1')}, {schemas.request('2')}, SymInt tag=0"
    f"{schemas.declared(schemas.COLLECTIVE, '1', '2')}{schemas.HINT_AFTER_TAIL}) -> ()",
    _run_traced,
    lambda *arguments, prefetch=None: None,
)
