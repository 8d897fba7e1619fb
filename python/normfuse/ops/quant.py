"""What `quant=` takes: one class for each family of formats, and the result that they all give."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, NamedTuple

from torch import Tensor

from normfuse.runtime.expect import expect_number
from normfuse.spec.flags import POWER_OF_TWO
from normfuse.spec.formats import FORMAT, Format

# The fields of a request that choose a format's options, by name.
Fields = dict[str, Any]


class Quantized(NamedTuple):
    """A quantised result. `scales` are the computed ones, or a static scale's own tensor (None if
    it was a number). `unquantized` is y, if that was asked for."""

    values: Tensor
    scales: Tensor | None = None
    unquantized: Tensor | None = None


def _static(scale: object) -> Fields:
    return {"scales" if isinstance(scale, Tensor) else "static_scale": scale}


@dataclass(frozen=True)
class Fp8:
    """Quantise the rounded result y as `values = fp8(clamp(y / scale))`.

    scale: "block" for one scale per `group_size` columns, or "row" for one per row, each
        `max(amax, 1e-10) / largest FP8 value`; or a static scale, as a number or a one-element
        fp32 tensor.
    power_of_two: round each computed scale up to a power of two before quantising.
    row_major: lay block scales out row by row. By default their strides are
        `(1, rows rounded up to 4)`, as GEMMs take them, and the padding is zeros.
    e5m2: give e5m2 in place of e4m3, with a static scale.
    keep_unquantized: write y as well.
    least_scale: raise any smaller computed scale to this, before `power_of_two`.
    group_size: 32, 64 or 128.
    packed: give `power_of_two` block scales as exponent bytes, four to an int32, as DeepGEMM takes.
    amax_limit: cap each amax at this.
    pad_rows: make the values 2-D, and round their rows and the scales' up to 4, with zeros.
    """

    scale: Literal["block", "row"] | float | Tensor = "block"
    power_of_two: bool = False
    row_major: bool = False
    e5m2: bool = False
    keep_unquantized: bool = False
    least_scale: float = field(default=0.0, kw_only=True)
    group_size: int = field(default=128, kw_only=True)
    packed: bool = field(default=False, kw_only=True)
    amax_limit: float | None = field(default=None, kw_only=True)
    pad_rows: bool = field(default=False, kw_only=True)

    def _asks(self) -> tuple[Format, Fields]:
        scale = self.scale
        kind: str = scale if isinstance(scale, str) else "static"
        if isinstance(scale, str) and scale not in ("block", "row"):
            raise ValueError(
                f'scale is "{scale}", but must be "block", "row", a number or a tensor'
            )
        if self.e5m2 and kind != "static":
            raise ValueError(f'e5m2 needs a static scale, but scale is "{scale}"')
        fields = _static(scale) if kind == "static" else {}
        if self.group_size != 128 or self.packed:
            if kind != "block":
                raise ValueError('group_size and packed need scale="block"')
            if type(self.group_size) is not int or self.group_size not in FORMAT[kind].groups:
                raise ValueError(f"group_size is {self.group_size!r}, but must be 32, 64 or 128")
            kind = "packed" if self.packed else kind
            fields |= {} if self.group_size == 128 else {"scale_group": self.group_size}
        if self.power_of_two:
            fields["flags"] = POWER_OF_TWO
        if self.least_scale != 0:
            fields["least_scale"] = self.least_scale
        if self.amax_limit is not None:
            if self.amax_limit == 0:  # which a request reads as no limit
                raise ValueError("amax_limit is 0, but must be positive")
            fields["amax_limit"] = self.amax_limit
        if self.pad_rows:
            fields["pad_values"] = True
        return FORMAT[kind], fields


@dataclass(frozen=True)
class Mx:
    """OCP's microscaled formats: e4m3 or e2m1 values, and a power of two for each 32 columns.

    swizzled: give flat scales in tiles of 128 x 4, as Blackwell's GEMMs take them, and not
        `[rows, width / 32]`.
    """

    element: Literal["fp8", "fp4"]
    _: KW_ONLY
    swizzled: bool = True
    keep_unquantized: bool = False

    def _asks(self) -> tuple[Format, Fields]:
        if self.element not in ("fp8", "fp4"):
            raise ValueError(f'element is {self.element!r}, but must be "fp8" or "fp4"')
        format = FORMAT["MXFP8" if self.element == "fp8" else "MXFP4"]
        return format, {"swizzled": True} if self.swizzled else {}


@dataclass(frozen=True)
class Nvfp4:
    """e2m1 values, and an e4m3 scale s for each 16 columns: y is `values * s / global_scale`.

    global_scale: a number or a one-element fp32 tensor, usually 448 * 6 / the largest |y|.
    swizzled: as in `Mx`.
    """

    global_scale: float | Tensor
    _: KW_ONLY
    swizzled: bool = True
    keep_unquantized: bool = False

    def _asks(self) -> tuple[Format, Fields]:
        scale = self.global_scale
        fields: Fields = {"global_scale": scale}
        if not isinstance(scale, Tensor):
            fields = {"static_scale": expect_number("global_scale", scale)}
        return FORMAT["NVFP4"], fields | {"swizzled": True} if self.swizzled else fields


@dataclass(frozen=True)
class Int8:
    """`values = clamp(round(y / scale), -128, 127)`.

    scale: "row" for `max(amax / 127, 2^-23)` in each row; or a static scale, as a number or a
        one-element fp32 tensor.
    """

    scale: Literal["row"] | float | Tensor = "row"
    _: KW_ONLY
    keep_unquantized: bool = False

    def _asks(self) -> tuple[Format, Fields]:
        if not isinstance(self.scale, str):
            return FORMAT["static INT8"], _static(self.scale)
        if self.scale != "row":
            raise ValueError(f'scale is "{self.scale}", but must be "row", a number or a tensor')
        return FORMAT["INT8 row"], {}


Quant = Fp8 | Mx | Nvfp4 | Int8
BLOCK_SCALES = Fp8()


def expect_quant(quant: object) -> Quant:
    if not isinstance(quant, (Fp8, Mx, Nvfp4, Int8)):
        raise TypeError(
            f"quant must be a normfuse.Fp8, Mx, Nvfp4 or Int8, not {type(quant).__name__}"
        )
    return quant
