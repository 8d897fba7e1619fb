"""A digest of the Python sources that a compiled object embodies."""

import hashlib
from pathlib import Path


def digest() -> str:
    package = Path(__file__).parent
    files = [package / "abi.py", package / "catalog.py", *sorted(package.glob("kernels/*.py"))]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]
