"""Whether a plug-in may attach to an engine, and the report of what it then took."""

import os
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import wraps
from importlib.metadata import version
from logging import Logger
from pkgutil import resolve_name
from typing import Any

from torch import Tensor

import normfuse


def knows_version(log: Logger, engine: str, known: str) -> bool:
    """A plug-in relies on the source of its engine's models, which any release may change."""
    found = version(engine)
    if found.partition("+")[0] == known:
        return True
    log.warning(
        "normfuse leaves %s as it is: its version is %s, and the plug-in knows %s",
        engine, found, known,
    )  # fmt: skip
    return False


def finds_all(log: Logger, engine: str, targets: Iterable[str]) -> bool:
    """Asked before any hook is set, so that an engine never has just some."""
    for target in targets:
        try:
            resolve_name(target)
        except (ImportError, AttributeError) as error:
            log.warning("normfuse leaves %s as it is: %s is not found (%s)", engine, target, error)
            return False
    return True


def around(owner: Any, name: str, hook: Callable[..., Any]) -> None:
    """Calls of the owner's function go to `hook`, with that function as the first argument."""
    original = getattr(owner, name)

    @wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    setattr(owner, name, hooked)


def kernel_obstacle(weight: Tensor) -> str | None:
    """The other backends are no faster than an engine, and so serve only if they are forced."""
    answer = normfuse.supports(len(weight) or 1, weight.dtype, weight.device)
    if answer and answer.backend in ("aot", os.environ.get("NORMFUSE_BACKEND")):
        return None
    return f"no precompiled kernel serves it: {answer.reason}"


@dataclass
class Report:
    taken: Counter[str] = field(default_factory=Counter)
    left: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [f"took {count}: {form}" for form, count in self.taken.items()]
        lines += [f"left {count}: {reason}" for reason, count in self.left.items()]
        body = "".join(f"\n  {line}" for line in [*lines, *self.notes])
        return f"normfuse {normfuse.__version__}:{body or ' found no norms'}"
