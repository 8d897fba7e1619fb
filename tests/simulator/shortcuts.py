"""Spare Triton's interpreter the work that changes no result, which is most of its time."""

import dataclasses

import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter


def _remembered(function, key):
    """functools.cache would not do: Triton's types compare slowly, and some have no hash."""
    results = {}

    def call(*arguments):
        name = key(*arguments)
        if name not in results:
            results[name] = function(*arguments)
        return results[name]

    return call


def _attributes(cls):
    """A function from the arguments of cls to the attributes that an instance gets."""
    initialize = cls.__init__

    def attributes(*arguments):
        instance = object.__new__(cls)
        initialize(instance, *arguments)
        return vars(instance)

    return attributes


def _matched(match):
    """`match` gives two operands one type and shape. What it leaves alone once, it always will,
    and a number always becomes the same tensor."""
    known = {}

    def kind(operand):
        return operand.type.name if type(operand) is tl.tensor else repr(operand)

    def call(semantic, left, right, *options, **named):
        key = kind(left), kind(right), *options, *named.items()
        if constants := known.get(key):
            first, second = constants
            return left if first is None else first, right if second is None else second
        results = match(semantic, left, right, *options, **named)
        pairs = list(zip((left, right), results, strict=True))
        if all(old is new or isinstance(old, int | float) for old, new in pairs):
            known[key] = [None if old is new else new for old, new in pairs]
        return results

    return call


def install():
    # Triton would patch its language again at every call.
    interpreter.InterpretedFunction.__call__ = lambda self, *a, **k: self.rewrite()(*a, **k)

    # It tests each sum of integers for overflow, and drops the answer unless it is debugging.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # It works out the same few types and shapes for every operation.
    block = _remembered(_attributes(tl.block_type), lambda element, shape: (element.name, *shape))
    tensor = _remembered(_attributes(tl.tensor), lambda _, type: type.name)
    tl.block_type.__init__ = lambda self, element, shape: vars(self).update(block(element, shape))
    tl.tensor.__init__ = lambda self, handle, type: vars(self).update(
        tensor(None, type), handle=handle
    )
    TritonSemantic.binary_op_type_checking_impl = _matched(
        TritonSemantic.binary_op_type_checking_impl
    )
    interpreter._get_np_dtype = _remembered(interpreter._get_np_dtype, lambda dtype: dtype.name)
