"""Read AMD kernels back out of their images, with LLVM's tools."""

import re
import struct
import subprocess
from typing import NamedTuple

MACHINES = {"gfx942": 0x4C, "gfx950": 0x4F}
HSA_ELF = b"\x7fELF\x02\x01\x01\x40"


class Kernel(NamedTuple):
    facts: dict  # the numbers in its metadata
    parameter_bytes: int  # without those that the runtime adds
    code: str

    def count(self, pattern):
        """How many instructions start with the pattern."""
        return len(re.findall(f"^\t{pattern}", self.code, re.M))


def embedded_images(library, arch):
    content = library.read_bytes()
    for start in (found.start() for found in re.finditer(HSA_ELF, content)):
        table, flags, entry_bytes, entries = struct.unpack_from("<QI6xHH", content, start + 40)
        if flags & 0xFF == MACHINES[arch]:
            yield content[start : start + table + entry_bytes * entries]


def read_kernels(images, folder):
    """Every kernel in the images, by name."""
    files = []
    for index, image in enumerate(images):
        files.append(folder / f"{index}.hsaco")
        files[-1].write_bytes(image)
    notes = subprocess.check_output(["llvm-readelf", "--notes", *files], text=True)
    listing = subprocess.check_output(["llvm-objdump", "-d", *files], text=True)
    _, *pieces = re.split(r"^[0-9a-f]+ <(normfuse_\w+)>:$", listing, flags=re.M)
    code = dict(zip(pieces[::2], pieces[1::2], strict=True))

    kernels = {}
    for entry in notes.split("  - .agpr_count:")[1:]:
        name = re.search(r"^    \.name: +(\w+)", entry, re.M)[1]
        facts = {key: int(n) for key, n in re.findall(r"^    \.(\w+): +(\d+)$", entry, re.M)}
        given = re.findall(r"\.offset: +(\d+)\s+\.size: +(\d+)\s+\.value_kind: +(?:by|gl)", entry)
        kernels[name] = Kernel(facts, max(int(at) + int(size) for at, size in given), code[name])
    return kernels
