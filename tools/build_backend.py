"""scikit-build-core's backend, asking for Triton and nvcc only when the build will use them."""

import os

import toolchains
from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403

Settings = dict[str, str | list[str]] | None

# Pinned here alone: later Tritons emit images that need a later driver, and objects built against
# later tvm-ffi headers may not load with the 0.1.11 that serving runtimes pin.
FOR_OBJECTS = ["triton==3.6.0", "apache-tvm-ffi==0.1.11"]
NVCC = "cuda-toolkit[nvcc,cccl,crt,nvvm,cudart]==13.0.2"


def _option(name: str, settings: Settings) -> str:
    return str((settings or {}).get(f"cmake.define.{name}", os.environ.get(name, "")))


def _is_off(name: str, settings: Settings) -> bool:
    return _option(name, settings).upper() in ("OFF", "0", "NO", "N", "FALSE")


def missing_nvcc(archs: list[str]) -> list[str]:
    for arch in filter(toolchains.chosen_compiler, archs):
        toolchains.require_compiler(arch)  # the build would not use another, so fetch none
    lacks = any(arch.startswith("sm_") and not toolchains.find_compiler(arch) for arch in archs)
    return [NVCC] if lacks else []


def compilers_to_install(settings: Settings) -> list[str]:
    if _is_off("NORMFUSE_OBJECTS", settings):
        return []
    archs = toolchains.architectures(_option("NORMFUSE_ARCHS", settings))
    return FOR_OBJECTS + ([] if _is_off("NORMFUSE_NATIVE", settings) else missing_nvcc(archs))


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:  # type: ignore[no-redef]
    return build.get_requires_for_build_wheel(config_settings) + compilers_to_install(
        config_settings
    )


def get_requires_for_build_editable(config_settings: Settings = None) -> list[str]:  # type: ignore[no-redef]
    return build.get_requires_for_build_editable(config_settings) + compilers_to_install(
        config_settings
    )
