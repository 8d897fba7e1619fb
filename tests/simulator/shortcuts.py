"""Spare Triton's interpreter the work that changes no result, which is most of its time."""

import dataclasses

import triton.language as tl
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
    interpreter._get_np_dtype = _remembered(interpreter._get_np_dtype, lambda dtype: dtype.name)
