"""Results as a table and as a plot."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean, geometric_mean

from normfuse.cli.bench.peers import PEERS
from normfuse.cli.bench.timing import COPY, GEMMS, HINTED, OURS, PLAIN, Result


def _contenders(results: Sequence[Result]) -> list[str]:
    return list(dict.fromkeys(name for result in results for name in result.times))


def _pairs(
    results: Sequence[Result], rivals: Sequence[str], ours: str = OURS
) -> list[tuple[float, float]]:
    """(ours, the fastest rival's), in each case that any of them ran."""
    return [
        (result.times[ours], min(theirs))
        for result in results
        if ours in result.times
        and (theirs := [result.times[name] for name in rivals if name in result.times])
    ]


def _mean_of_ratios(pairs: Sequence[tuple[float, float]], rivals: str) -> str:
    speedups = [theirs / ours for ours, theirs in pairs]
    return (
        f"{geometric_mean(speedups):.3f}x {rivals} "
        f"(geometric mean of {len(speedups)}; least {min(speedups):.3f}x)"
    )


def _ratio_of_means(pairs: Sequence[tuple[float, float]], rivals: str) -> str:
    ours, theirs = map(fmean, zip(*pairs, strict=True))
    ratio = f"{theirs / ours:.3f}x" if min(ours, theirs) > 0 else "no ratio to"
    return f"{ratio} {rivals} (mean of {len(pairs)}: {ours:.2f} against {theirs:.2f})"


def _excess(pairs: Sequence[tuple[float, float]], rivals: str) -> str:
    more = [ours - theirs for ours, theirs in pairs]
    return f"{fmean(more):+.2f} over {rivals} (mean of {len(more)}; most {max(more):+.2f})"


def _summary(results: Sequence[Result]) -> list[str]:
    """For each group, a line for the best of all the peers, and one for each contender."""
    lines = []
    for group in dict.fromkeys(result.group for result in results):
        cases = [result for result in results if result.group == group]
        names = [name for name in _contenders(cases) if name not in (OURS, HINTED)]
        peers = [name for name in PEERS if name in names]
        compare = _ratio_of_means if cases[0].suite.endswith(GEMMS) else _mean_of_ratios
        for rivals in ([peers] if len(peers) > 1 else []) + [[name] for name in names]:
            if pairs := _pairs(cases, rivals):
                describe = _excess if rivals == [PLAIN] else compare
                lines.append(f"{group}: {describe(pairs, ' or '.join(rivals))}")
        for rivals, describe in (peers, compare), ([OURS], _excess):
            if pairs := _pairs(cases, rivals, HINTED):
                lines.append(f"{group}, with {HINTED}: {describe(pairs, ' or '.join(rivals))}")
    return lines


def table(results: Sequence[Result]) -> str:
    names = _contenders(results)
    rows = [["", *names]]
    for result in results:
        cells = [f"{result.times[name]:.2f}" if name in result.times else "-" for name in names]
        rows.append([result.label, *cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.rjust, row, widths)) for row in rows]
    return "\n".join(lines + _summary(results))


def check_plot(path: Path) -> None:
    if find_spec("matplotlib") is None:
        raise RuntimeError("--plot needs matplotlib: pip install matplotlib")
    from matplotlib.backend_bases import FigureCanvasBase

    formats = FigureCanvasBase.get_supported_filetypes()
    if path.suffix[1:].lower() not in formats:
        raise ValueError(f"cannot draw {path}: its name must end in one of {', '.join(formats)}")


def plot(results: Sequence[Result], device: str, path: Path) -> None:
    """The first group of cases, with one marker for each contender."""
    from matplotlib.figure import Figure

    if not results:
        raise ValueError("there are no results to plot")
    cases = [result for result in results if result.group == results[0].group]
    shapes = [case.label for case in cases]
    figure = Figure(figsize=(9, 3.8), dpi=110, layout="constrained")
    axes = figure.subplots()
    styles = {
        OURS: {"color": "crimson", "linewidth": 2.5},
        HINTED: {"color": "darkred", "linewidth": 2.5},
        COPY: {"color": "gray", "linestyle": ":"},
    }
    for name, marker in zip(_contenders(cases), "os^vDP.X*", strict=False):
        times = [case.times.get(name, float("nan")) for case in cases]
        label = f"{OURS} with {HINTED}" if name == HINTED else name
        axes.plot(shapes, times, marker=marker, label=label, **styles.get(name, {}))  # type: ignore[arg-type]
    axes.set(
        title=f"{cases[0].suite}, {cases[0].group}: {device}",
        ylabel="microseconds (lower is better)",
    )
    axes.set_ylim(bottom=min(0, *(time for case in cases for time in case.times.values())))
    axes.tick_params(axis="x", labelrotation=60)
    axes.grid(axis="y", alpha=0.3)
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    figure.savefig(path)
