"""What each GPU architecture can do, and what to compile it as."""

from typing import NamedTuple


class Target(NamedTuple):
    name: str
    lanes: int = 32
    shared_kib: int = 99  # the most that one CTA may have
    fp8: bool = False
    fnuz: bool = False  # its FP8 dtypes are AMD's older ones
    clusters: bool = False
    pdl: bool = False
    prefetches: bool = False  # its L2 and its memory are at least an H100's, which set the amounts
    is_prebuilt: bool = True  # can the build make images for it?
    is_released: bool = True  # does the release wheel have them?
    arch_suffix: str = ""  # for nvcc; "a" would allow instructions that no later GPU has
    runs_natives_of: str | None = (
        None  # a GPU runs the cubins of an earlier one of its major version
    )

    @property
    def amd(self) -> bool:
        return self.name.startswith("gfx")

    @property
    def capability(self) -> int:
        return 0 if self.amd else int(self.name.removeprefix("sm_"))


# All that can be built: the Triton that the build pins compiles for no other NVIDIA GPU from sm_80
# on. NVIDIA's rows go in order of their numbers.
TARGETS = (
    Target("sm_80", shared_kib=163),
    Target("sm_86", runs_natives_of="sm_80"),
    Target("sm_87", shared_kib=163, is_released=False),
    Target("sm_89", fp8=True),
    Target("sm_90", shared_kib=227, fp8=True, clusters=True, pdl=True, prefetches=True),
    Target("sm_100", shared_kib=227, fp8=True, clusters=True, pdl=True, prefetches=True),
    Target("sm_101", shared_kib=227, fp8=True, clusters=True, pdl=True, is_released=False),
    Target(
        "sm_103",
        shared_kib=227,
        fp8=True,
        clusters=True,
        pdl=True,
        prefetches=True,
        runs_natives_of="sm_100",
    ),
    Target("sm_120", fp8=True, clusters=True, pdl=True),
    Target("sm_121", fp8=True, clusters=True, pdl=True, runs_natives_of="sm_120"),
    Target("gfx942", lanes=64, shared_kib=64, fp8=True, fnuz=True),
    Target("gfx950", lanes=64, shared_kib=160, fp8=True),
)
BUILDABLE = tuple(row.name for row in TARGETS)
RELEASED = tuple(row.name for row in TARGETS if row.is_released)


def target(name: str) -> Target:
    """An NVIDIA GPU with no row can do what the last one before it can, in 99 KiB, by JIT."""
    unknown = Target(name, lanes=64 if name.startswith("gfx9") else 32)
    older = [row for row in TARGETS if 0 < row.capability < unknown.capability]
    heir = (
        older[-1]._replace(name=name, shared_kib=99, arch_suffix="", runs_natives_of=None)
        if older
        else unknown
    )
    heir = heir._replace(is_prebuilt=False, is_released=False)
    return next((row for row in TARGETS if row.name == name), heir)
