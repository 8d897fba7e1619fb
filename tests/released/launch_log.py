"""Compare what an object launches with the record in launches/, or record it again.

    python tests/released/launch_log.py [LIBRARY]            # say which shapes have changed
    python tests/released/launch_log.py [LIBRARY] --record   # after a change made on purpose
    python tests/released/launch_log.py [LIBRARY] --calls    # every call in full, for a diff

LIBRARY is a libnormfuse.so, by default the installed one. A record has a heading for each kind of
call, and under it a line for each set of widths that get the same choices:

    widths | rows:kernel(grid,threads,cluster,marks) rows:... | digest

Each entry is the last call of a run of row counts that get one choice. `v1` and `v2` are the fewest
threads that hold the width at one or two vectors each. The marks are P for PDL; f for prefetch; and
when dependents are released: s at the start, l once loaded, h once shuffled, n once numbered. The
digest covers the full name, grid and parameter bytes of every call.
"""

import argparse
import hashlib
import re
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

HERE = Path(__file__).parent
if __name__ == "__main__":
    sys.path[0] = str(HERE.parent)

from released.launch_cases import GPUS, cases  # noqa: E402
from released.mock_ffi import MockGpu, Unavailable  # noqa: E402

UNAVAILABLE = 77  # the exit status, as automake has it


def choice(launches):
    return [launch[:5] for launch in launches]


def sweep(call, most_rows):
    """{rows: launches}, for the powers of two and for both sides of every change between them.

    Bisection finds each threshold exactly, wherever tuning has put it.
    """
    found = {1 << power: call(1 << power) for power in range(most_rows.bit_length())}
    gaps = list(pairwise(found))
    while gaps:
        low, high = gaps.pop()
        if high - low > 1 and choice(found[low]) != choice(found[high]):
            middle = (low + high) // 2
            found[middle] = call(middle)
            gaps += [(low, middle), (middle, high)]
    return dict(sorted(found.items()))


def measure(gpu, case, width):
    try:
        return sweep(gpu.prepare(*case.call(gpu, width)), case.most_rows)
    except RuntimeError as error:
        raise SystemExit(f"{case.name}, width {width}: {error}") from error


def spell(launch, width):
    kernel = re.sub(r"^normfuse_|_(bf16|none)(?=_)|_Bf16$", "", launch.kernel)
    grid = re.sub(r"(x1)+$", "", "x".join(map(str, launch.grid)))
    threads = launch.threads
    if not re.search(r"\dx\d", kernel):  # Triton's tiles have a fixed size
        fewest = {-(-width // (256 * n * launch.cluster)) * 32: f"v{n}" for n in (2, 1)}
        threads = fewest.get(threads, threads)
    marks = "".join(mark for bit, mark in enumerate("slhnf") if (launch.timing or 0) >> bit & 1)
    return f"{kernel}({grid},{threads},{launch.cluster},{'P' * launch.pdl}{marks})"


def runs(found, width):
    ends = [a for a, b in pairwise(found) if choice(found[a]) != choice(found[b])] + [max(found)]
    return " ".join(f"{n}:{'+'.join(spell(each, width) for each in found[n])}" for n in ends)


def in_full(found):
    for rows, launches in found.items():
        for *shape, parameters in launches:
            yield f"{rows} rows: {shape} {parameters.hex(' ', -8)}"


def log(gpu, name):
    for case in cases(name):
        groups = {}
        for width in sorted(case.widths):
            found = measure(gpu, case, width)
            widths, digest = groups.setdefault(runs(found, width), ([], hashlib.sha256()))
            widths.append(width)
            for rows, launches in found.items():
                for launch in launches:
                    digest.update(f"{rows} {launch[:6]}".encode() + launch.parameters)
        yield f"[{case.name}]"
        for choices, (widths, digest) in groups.items():
            yield f"{spans(widths, case.widths)} | {choices} | {digest.hexdigest()[:6]}"


def spans(widths, every):
    """`8-64` stands for all of a case's widths from 8 to 64."""
    marked = " ".join(str(width) if width in widths else "/" for width in sorted(every))
    parts = [part.split() for part in marked.split("/") if part.strip()]
    return ",".join(part[0] if len(part) == 1 else f"{part[0]}-{part[-1]}" for part in parts)


def by_shape(lines, name):
    """{(case, width): (runs, digest)}"""
    every, table, case = {case.name: case.widths for case in cases(name)}, {}, None
    for line in lines:
        if line.startswith("["):
            case = line[1:-1]
            continue
        widths, choices, digest = line.split(" | ")
        for span in widths.split(","):
            ends = [int(end) for end in span.split("-")]
            inside = [width for width in every.get(case, ()) if ends[0] <= width <= ends[-1]]
            table |= {(case, width): (choices.split(), digest) for width in ends + inside}
    return table


def differences(recorded, now, name):
    """The changed choices, which shift the digests around them too; or else the digests."""
    before, after = by_shape(recorded, name), by_shape(now, name)
    choices, digests = [], []
    for shape in sorted(before | after):
        (old, old_digest), (new, new_digest) = (t.get(shape, ([], "")) for t in (before, after))
        where = f"{name}, {shape[0]}, width {shape[1]}:"
        if old != new:
            was, is_now = ([run for run in a if run not in b] for a, b in [(old, new), (new, old)])
            was, is_now = " ".join(was or old), " ".join(is_now or new)
            choices.append(f"{where}\n  was {was}\n  now {is_now}")
        elif old_digest != new_digest:
            digests.append(f"{where} other parameters or grids; diff the output of --calls")
    return choices or digests


def run(library, name, action):
    arch, sms = name.split("-")
    try:
        gpu = MockGpu(library, arch, sms)
    except Unavailable as error:
        print(error)
        return UNAVAILABLE
    path = HERE / "launches" / f"{name}.txt"
    if action == "--record":
        path.write_text("".join(f"{line}\n" for line in log(gpu, name)))
    elif action == "--calls":
        for case in cases(name):
            for width in case.widths:
                for line in in_full(measure(gpu, case, width)):
                    print(f"{name}, {case.name}, width {width}, {line}")
    elif changed := differences(path.read_text().splitlines(), log(gpu, name), name):
        print(*changed[:40], f"{len(changed)} shapes have changed on {name}", sep="\n")
        return 1
    return 0


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("library", nargs="?", type=Path)
    parser.add_argument("--gpu", choices=GPUS, help="only this architecture and count of SMs")
    for flag in "--record", "--calls":
        parser.add_argument(flag, action="store_const", const=flag, dest="action")
    arguments = parser.parse_args()
    library = arguments.library
    if library and arguments.gpu:
        return run(library.resolve(), arguments.gpu, arguments.action)
    if library is None:
        from normfuse.runtime.objects import find  # only here, as it may load a real driver

        library = find() or parser.error("this install has no compiled object")

    failed = False
    for gpu in [arguments.gpu] if arguments.gpu else GPUS:
        command = [sys.executable, __file__, library, "--gpu", gpu, arguments.action]
        status = subprocess.run([word for word in command if word]).returncode
        print(gpu, {0: "ok", UNAVAILABLE: "skipped"}.get(status, "FAILED"), file=sys.stderr)
        failed |= status not in (0, UNAVAILABLE)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
