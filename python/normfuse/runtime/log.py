"""What normfuse tells its user: warnings, and with NORMFUSE_LOG=choices a line for each launch."""

import os
import sys
import warnings

WARNED: set[str] = set()


def warn_once(message: str) -> None:
    """Python's own memory of warnings is wiped whenever anyone changes a filter."""
    if message not in WARNED:
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        WARNED.add(message)


def logs_choices() -> bool:
    log = os.environ.get("NORMFUSE_LOG", "")
    if log not in ("", "choices"):
        raise ValueError(f"NORMFUSE_LOG is {log!r}, but must be choices or empty")
    return bool(log)


def log_choice(rows: int, width: int, kernel: str, launch: str = "") -> None:
    """csrc/launch/gpu.cc writes the same line."""
    print(f"normfuse: rows={rows} width={width} kernel={kernel} {launch}".strip(), file=sys.stderr)
