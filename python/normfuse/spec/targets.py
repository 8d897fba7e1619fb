"""What each GPU architecture can do, and what to compile it as."""

from typing import NamedTuple


class Target(NamedTuple):
    name: str
    lanes: int = 32
    shared_kib: int = 99  # the most that one CTA may have
    fp8: bool = False  # it has an instruction that converts to this; other GPUs use arithmetic
    fp4: bool = False
    fnuz: bool = False  # its FP8 dtypes are AMD's older ones
    clusters: bool = False
    pdl: bool = False
    prefetches: bool = False  # its L2 and its memory are at least an H100's, which set the amounts
    is_prebuilt: bool = True  # can the build make images for it?
    is_released: bool = True  # does the release wheel have them?
    runs_images_of: str | None = None  # a GPU runs the cubins of an earlier one of its family

    @property
    def amd(self) -> bool:
        return self.name.startswith("gfx")

    @property
    def capability(self) -> int:
        return 0 if self.amd else int(self.name.removeprefix("sm_"))

    @property
    def native_arch(self) -> str:
        """For its compiler. "f" allows FP4's conversion, and the later GPUs of its family."""
        return self.name + ("f" if self.fp4 and not self.amd else "")


# All that can be built: the Triton that the build pins compiles for no other NVIDIA GPU from sm_80
# on. NVIDIA's rows go in order of their numbers.
_BLACKWELL = Target("", fp8=True, fp4=True, clusters=True, pdl=True)
_B200 = _BLACKWELL._replace(shared_kib=227, prefetches=True)
TARGETS = (
    Target("sm_80", shared_kib=163),
    Target("sm_86", runs_images_of="sm_80"),
    Target("sm_87", shared_kib=163, is_released=False),
    Target("sm_89", fp8=True),
    Target("sm_90", shared_kib=227, fp8=True, clusters=True, pdl=True, prefetches=True),
    _B200._replace(name="sm_100"),
    _BLACKWELL._replace(name="sm_101", shared_kib=227, is_released=False),
    _B200._replace(name="sm_103", runs_images_of="sm_100"),
    _BLACKWELL._replace(name="sm_120"),
    _BLACKWELL._replace(name="sm_121", runs_images_of="sm_120"),
    Target("gfx942", lanes=64, shared_kib=64, fp8=True, fnuz=True),
    Target("gfx950", lanes=64, shared_kib=160, fp8=True, fp4=True),
)
BUILDABLE = tuple(row.name for row in TARGETS)
RELEASED = tuple(row.name for row in TARGETS if row.is_released)


def target(name: str) -> Target:
    """An NVIDIA GPU with no row can do what the last one before it can, in 99 KiB, by JIT."""
    unknown = Target(name, lanes=64 if name.startswith("gfx9") else 32)
    older = [row for row in TARGETS if 0 < row.capability < unknown.capability]
    heir = older[-1]._replace(name=name, shared_kib=99, runs_images_of=None) if older else unknown
    heir = heir._replace(is_prebuilt=False, is_released=False)
    return next((row for row in TARGETS if row.name == name), heir)
