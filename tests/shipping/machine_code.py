"""Find the instructions, in SASS or in AMD's code, that round otherwise than the formulas do."""

import re
import subprocess
from typing import NamedTuple


class Instruction(NamedTuple):
    name: str
    written: list  # vector registers, by number
    sources: list  # for each, its first vector register, or None for a constant or a scalar one
    text: str


def sass_kernels(nvdisasm, image):
    """Each kernel's listing, by name. Division's slow path, which follows it, is left out."""
    listing = subprocess.check_output([nvdisasm, "--print-code", image], text=True)
    _, *pieces = re.split(r"^\.text\.(\w+):$", listing, flags=re.M)
    bodies = (re.split(r"^\$__internal", piece, flags=re.M)[0] for piece in pieces[1::2])
    return dict(zip(pieces[::2], map(_sass, bodies), strict=True))


def _sass(listing):
    code = []
    for text in re.findall(r"^ +/\*\w+\*/ +(?:@\S+ )?(.*?) *;", listing, re.M):
        name, *operands = re.split(r",? ", text)
        # A register in brackets is an address.
        found = [re.match(r"[-|~]*R(\d+)", operand) for operand in operands]
        first, *sources = [match and int(match[1]) for match in found] or [None]
        count = 4 if ".128" in name else 2 if re.search(r"\.64|WIDE|^F(FMA|MUL|ADD)2", name) else 1
        written = [] if first is None else range(first, first + count)
        code.append(Instruction(name, written, sources, text))
    return code


def amd(listing):
    code = []
    for text in re.findall(r"^\t(.*?) *//", listing, re.M):
        name, *operands = re.split(r",? ", text)
        found = [re.match(r"[-|]*v\[?(\d+)(?::(\d+))?", operand) for operand in operands]
        first, *sources = found or [None]
        has_result = first and not re.search("store|write", name)
        written = range(int(first[1]), int(first[2] or first[1]) + 1) if has_result else []
        code.append(Instruction(name, written, [s and int(s[1]) for s in sources], text))
    return code


FUSED = re.compile(r"FFMA|v_(pk_)?(fma|fmac|fmaak|mac|mad)_(f32|mix)|v_dot")
MULTIPLY = re.compile(r"FMUL|v_(pk_)?mul_f32")
RECIPROCAL = re.compile(r"MUFU\.RCP|v_rcp_")
E2M1_LINE = re.compile(r", 83886(08|12)$")  # its product, by 2 or 0.5, is exact
COPY = re.compile(r"LDC|MOV|IMAD\.(MOV|U32)|F?SEL|v_(pk_)?mov_|v_cndmask")


def fused_products(code):
    """The fused multiply-adds that the source does not ask for.

    It asks only for those by a parameter: the multiplier, and 1 / width. Division's own multiply by
    what came from a reciprocal. A square's two factors are often in different registers, so this
    follows where each register's value came from. INT8 corrects a quotient q by a pair of them,
    q + (y - q * scale) * inverse.
    """
    parameters, quotients, remainders, found = set(), set(), {}, {}
    for at, (name, written, sources, text) in enumerate(code):
        is_parameter = [source is None or source in parameters for source in sources]
        divides = bool(FUSED.match(name) or MULTIPLY.match(name)) and quotients & {*sources[:2]}
        is_asked_for = divides or any(is_parameter[:2]) or E2M1_LINE.search(text)
        if FUSED.match(name) and not is_asked_for:
            found[at] = text
        factors = [s for s in sources[:2] if s is not None] if FUSED.match(name) else []
        for factor in factors:
            first, its_factors = remainders.get(factor, (None, ()))
            if (written[0] if "fmac" in name else sources[2]) in its_factors:
                found.pop(first, None), found.pop(at, None)
        for half, register in enumerate(written):  # AMD's may work on pairs of registers
            remainders[register] = at, [factor + half for factor in factors]
        parameters.difference_update(written)
        quotients.difference_update(written)
        if COPY.match(name) and all(is_parameter):
            parameters.update(written)
        if RECIPROCAL.match(name) or divides:
            quotients.update(written)
    return list(found.values())


# FP8 from 16 bits; a float truncated; or a product rounded to 16 bits, and not to fp32 first.
MISROUNDING = re.compile(
    r"F2FP\S*\.E\dM\d\.B?F16|F2FP?\.\S*\.R[ZMP]"
    r"|v_cvt_\w*[bf][fp]8_b?f16|v_cvt_pkrtz|v_(fma|mad)_mix(lo|hi)"
)
CONVERSIONS = {
    "e4m3": re.compile(r"F2FP\.SATFINITE\.E4M3\.F32|v_cvt_pk_fp8_f32"),
    "e5m2": re.compile(r"F2FP\.SATFINITE\.E5M2\.F32|v_cvt_pk_bf8_f32"),
    "e2m1": re.compile(r"F2FP\.SATFINITE\.E2M1\.F32|v_cvt_scalef32_pk_fp4_f32"),
    "int8": re.compile(r"F2IP?\.S8|I2IP\.S8"),
}


def matching(code, pattern):
    return [instruction.text for instruction in code if pattern.match(instruction.name)]
