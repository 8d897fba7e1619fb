"""Find the cubins in a file, and read from their own headers which CUDA made them."""

import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

# A 64-bit ELF header of either of NVIDIA's ABIs, for the machine EM_CUDA.
HEADER = re.compile(rb"\x7fELF\x02\x01\x01(\x33\x07|\x41\x08)\0{7}\x02\0\xbe\0")


class Cubin(NamedTuple):
    arch: str
    cuda: tuple[int, int]  # a driver for any CUDA of the same major version, or later, loads it


def cubins_in(content: bytes) -> Iterator[Cubin]:
    for header in HEADER.finditer(content):
        start = header.start()
        version, section_table, flags = struct.unpack_from("<I16xQI", content, start + 20)
        if header[1] == b"\x33\x07":
            yield Cubin(f"sm_{flags & 0xFF}", divmod(version, 10))
            continue
        # The later ABI keeps the assembler's banner in a note.
        banner = re.search(rb"release (\d+)\.(\d+)", content[start : start + section_table])
        if banner is None:
            raise ValueError(f"the cubin at byte {start} does not say which CUDA made it")
        yield Cubin(f"sm_{flags >> 8 & 0xFF}", (int(banner[1]), int(banner[2])))


def driver_problems(content: bytes, counts: dict[str, int], cuda_major: int) -> Iterator[str]:
    """What a driver for that CUDA would not load. `counts` has each architecture's images."""
    cubins = list(cubins_in(content))
    for arch, count in counts.items():
        versions = [cubin.cuda for cubin in cubins if cubin.arch == arch]
        if len(versions) != count:
            yield f"it has {len(versions)} cubins for {arch}, but its manifest lists {count}"
        if late := [version for version in versions if version[0] > cuda_major]:
            yield (
                f"CUDA {max(late)[0]}.{max(late)[1]} made {len(late)} of its cubins for {arch}, "
                f"which a {cuda_major}.x driver cannot load"
            )
