"""Time every legal choice of kernel on this GPU, and write the rules that take the best.

The installed object must be built from this tree, since its own choice is the one to beat. Build
again afterwards. Every kernel gives the same bits, so tuning changes no result.
"""

import argparse
import sys
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from functools import partial
from itertools import pairwise, product
from pathlib import Path
from typing import Any, NamedTuple

import torch

from normfuse.cli.bench.peers import Peers
from normfuse.cli.bench.timing import FEW_ROWS, Context, Step, time_steps
from normfuse.cli.check.exact import INTEGERS
from normfuse.ops.outputs import with_out
from normfuse.ops.quant import Fp8, Mx, Nvfp4, Quant
from normfuse.runtime import devices, objects
from normfuse.runtime.formats import scale_columns
from normfuse.runtime.request import Norm, Request, outputs_of, to_ffi
from normfuse.spec import flags, rules
from normfuse.spec.constants import MAX_CLUSTER, VECTOR
from normfuse.spec.natives import NATIVE_KERNELS
from normfuse.spec.targets import TARGETS

WIDTHS = 128, 256, 512, 1024, 2048, 2560, 3072, 4096, 5120, 6144, 7168, 8192, 16384
ROWS_PER_SM = "1/64", "1/16", "1/8", "1/4", "1/2", "1", "2", "4", "16"
MARGIN = 1.03  # below this, a win may be noise
QUANT: dict[str, Quant] = {
    "add_fp8": Fp8(),
    "norm_fp8": Fp8(),
    "row_fp8": Fp8("row"),
    "static_fp8": Fp8(0.02),
    "norm_mxfp8": Mx("fp8"),
    "microscaled": Nvfp4(300.0),
    "quantized": Fp8(packed=True),
}

Random = Callable[..., torch.Tensor]
Timer = Callable[[Sequence[Step], bool], float]


class Choice(NamedTuple):
    kernel: str
    cluster: int = 1
    release: str = "sum"

    def tail(self) -> list[Any]:
        native = ["cluster", self.cluster, "release", self.release]
        return ["kernel", self.kernel, *([] if self.kernel == rules.TRITON else native)]


def choices(recipe: str) -> Iterator[Choice]:
    """All that the table has. The object refuses those that cannot serve a shape."""
    yield Choice(rules.TRITON)
    for kernel in NATIVE_KERNELS:
        if kernel.module == "few_rows" and (
            kernel.recipe.name == recipe or (kernel.persistent and recipe in QUANT)
        ):
            clusters = [1] if kernel.ctas == "one" else range(1, MAX_CLUSTER + 1)
            yield from (Choice(kernel.name, *pair) for pair in product(clusters, kernel.releases))


def _rope(rows: int, width: int, random: Random, **options: Any) -> list[Norm]:
    """Four heads of q to one of k, as views of one projection."""
    heads = 8 if rows >= 40 else 2
    tokens = -(-rows // (5 * heads))
    q, k, _ = random(tokens, 6 * heads, width).split([4 * heads, heads, heads], 1)
    angles = random(tokens, width // 2).float()
    shared = Request(
        flags=flags.PDL, cos_sin=torch.cat([angles.cos(), angles.sin()], 1),
        positions=torch.arange(tokens, device=q.device), **options,
    )  # fmt: skip
    return [(x, shared._replace(weight=random(width), out=x)) for x in (q, k)]


def _experts(rows: int, width: int, random: Random) -> tuple[torch.Tensor, dict[str, Any]]:
    x, shared = random(8 * rows, width), random(rows, width)
    index = random(8 * rows).argsort().int().view(rows, 8)
    gates = random(rows, 8).float()
    return x, {"expert_index": index, "expert_gates": gates, "expert_shared": shared, "out": shared}


def example(recipe: str, rows: int, width: int, random: Random) -> list[Norm]:
    """A call in place that takes this recipe's rules."""
    if recipe in ("rope", "rope_options"):
        return _rope(rows, width, random, interleaved=recipe != "rope")
    if recipe == "rotate_back":
        norms = _rope(rows, width, random, rotate_back=True)
        return [(x, r._replace(weight=None, flags=r.flags | flags.PASS_THROUGH)) for x, r in norms]
    if recipe == "dual":
        return example("norm", rows, width, random) + example("norm", rows, width, random)
    x, operands = (
        _experts(rows, width, random) if recipe == "experts" else (random(rows, width), {})
    )
    residual = None if recipe.startswith(("norm", "gate", "quantized")) else random(rows, width)
    if recipe == "add_fp32":
        residual = random(rows, width).float()
    options = flags.PDL | (flags.ROUND_SUM if recipe == "options" else 0)
    if recipe in ("gate", "gate_options"):
        operands = {"gate": random(rows, width), "gate_first": recipe != "gate"}
    if recipe in ("sandwich", "sandwich_options", "post_norm"):
        scale = 0.75 if recipe == "sandwich_options" else 1.0
        operands = {"post_weight": random(width), "residual_multiplier": scale}
    if recipe == "post_norm":
        operands |= {"weight": None, "out": None}
    request = Request(residual, random(width), x, residual, flags=options)._replace(**operands)
    if recipe in QUANT:
        request, _ = with_out(request, x, x.shape, QUANT[recipe], None, residual)
    return [(x, request)]


def _width_step(recipe: str) -> int:
    """The columns that share a scale in the recipe's example."""
    if recipe not in QUANT:
        return 1
    format, fields = QUANT[recipe]._asks()
    return scale_columns(Request(flags=format.flag, scale_group=fields.get("scale_group", 0))) or 1


def run(norms: list[Norm], choice: Choice | None) -> None:
    module = objects.require()
    function = module.norm if len(norms) == 1 else module.dual_norm
    function(*to_ffi(*norms), *(choice.tail() if choice else []))


def _results(make: Callable[[], list[Norm]], choice: Choice | None) -> list[torch.Tensor]:
    torch.manual_seed(0)
    norms = make()
    run(norms, choice)
    return [out.view(INTEGERS[out.itemsize]) for _, r in norms for out in outputs_of(r)]


def better_choice(
    recipe: str, rows: int, width: int, context: Context, timer: Timer
) -> Choice | None:
    """The choice that beats the object's own by the margin, if one does."""
    make = partial(example, recipe, rows, width, context.random)
    is_few = rows <= FEW_ROWS or rows * width < 1 << 17
    sets = [make() for _ in range(context.buffer_sets(is_few, 8 * rows * width))]

    def time(choice: Choice | None) -> float:
        return timer([partial(run, norms, choice) for norms in sets], is_few)

    times = {}
    for choice in choices(recipe):
        try:
            run(sets[0], choice)
        except ValueError as error:
            if "cannot serve this call" not in str(error):
                raise
        else:
            times[choice] = time(choice)
    best = min(times, key=times.__getitem__)
    # The least of many timings flatters the winner, so it is timed again, in turn with the other.
    turns = [(time(None), time(best)) for _ in range(3)]
    own, rival = (min(column) for column in zip(*turns, strict=True))
    print(
        f"{recipe}, {rows} x {width}: {own:.2f} us; {rival:.2f} us with {tuple(best)}", flush=True
    )
    if own <= MARGIN * rival:
        return None
    if not all(map(torch.equal, _results(make, None), _results(make, best))):
        raise RuntimeError(f"{best} gives other bits than the object's own choice")
    return best


def tuned(
    incumbent: rules.Rules,
    recipes: Sequence[str],
    widths: Sequence[int],
    bands: Sequence[str],
    context: Context,
    timer: Timer,
) -> rules.Rules:
    """The incumbent's rules, after one for each width and band of rows where it lost."""
    result, sms = dict(incumbent), devices.sm_count(context.device)
    edges = sorted({Fraction(0), *map(Fraction, bands)})
    for recipe, width, (low, high) in product(recipes, widths, pairwise(edges)):
        rows = int(high * sms)
        if rows <= low * sms or width % _width_step(recipe):
            continue
        if choice := better_choice(recipe, rows, width, context, timer):
            cell = (width, width), str(high), str(low), None
            rule = rules.Rule(choice.kernel, *cell, choice.cluster, choice.release)
            result[recipe] = [rule, *(old for old in result[recipe] if old[1:5] != cell)]
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipes", nargs="+", choices=rules.RECIPES, default=rules.RECIPES)
    parser.add_argument("--widths", nargs="+", type=int, default=WIDTHS)
    parser.add_argument(
        "--rows-per-sm", nargs="+", type=Fraction, default=ROWS_PER_SM, help="each band's top"
    )
    parser.add_argument("--output", type=Path, help="default: this GPU's file in spec/rules")
    arguments = parser.parse_args()
    device = devices.resolve(None)
    target = devices.target_of(device)
    if target is None or target.amd:
        sys.exit("tuning needs an NVIDIA GPU, as the native local kernels are built for no other")
    if target not in TARGETS:
        sys.exit(f"{target.name} needs a row in spec/targets.py before it can have its own rules")
    if any(width < VECTOR or width % VECTOR for width in arguments.widths):
        sys.exit(f"the native kernels take widths that are multiples of {VECTOR}")
    output = arguments.output or rules.FOLDER / f"{target.name}.json"
    if not output.parent.is_dir():
        sys.exit(f"cannot write {output}: there is no folder {output.parent}")

    context = Context(device, Peers(None, device), None, None, [], set())
    shapes = arguments.recipes, arguments.widths, arguments.rows_per_sm
    incumbent = rules.read(rules.path_for(target.name))
    rules.write(output, tuned(incumbent, *shapes, context, partial(time_steps, context)))
    print(f"Wrote {output}")


if __name__ == "__main__":
    main()
