"""The entry points that vLLM and SGLang call in every process.

They are outside the package, since importing that imports torch and registers operators.
"""

import os


def _is_on() -> bool:
    value = os.environ.get("NORMFUSE_PLUGIN", "")
    if value not in ("", "0", "1"):
        raise ValueError(f"NORMFUSE_PLUGIN is {value!r}, but must be 1, 0 or empty")
    return value == "1"


def vllm() -> None:
    if _is_on():
        from normfuse.engines.vllm import plugin

        plugin.install()


def sglang() -> None:
    if _is_on():
        from normfuse.engines.sglang import plugin

        plugin.install()
