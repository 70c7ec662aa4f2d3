"""Arithmetic around the matrix unit, written for GPUs and for the interpreter."""

import triton.language as tl

from fusedlib.kernels.target import INTERPRETED, block, fast_exp, fast_inverse, narrow
from fusedlib.reference.activation import OAI_ALPHA

_OAI_ALPHA = tl.constexpr(OAI_ALPHA)


@block
def multiply(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """a * b, rounded to their type. The interpreter cannot multiply bfloat16."""
    if INTERPRETED:  # noqa: SIM108
        result = narrow(a.to(tl.float32) * b.to(tl.float32), a.dtype)
    else:
        result = a * b
    return result


@block
def dot(a: tl.tensor, b: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """sums + a @ b, with float32 kept whole."""
    if INTERPRETED:
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, sums, input_precision="ieee")


@block
def _add_both(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tuple:
    return a + c, b + d


@block
def add_pairs(a: tl.tensor, b: tl.tensor, axis: tl.constexpr) -> tl.tuple:
    """Two sums behind one set of barriers."""
    if INTERPRETED:
        a, b = tl.sum(a, axis), tl.sum(b, axis)
    else:
        a, b = tl.reduce((a, b), axis, _add_both)
    return a, b


@block
def widen_fp8(codes: tl.tensor, dtype: tl.constexpr, P: tl.constexpr) -> tl.tensor:
    """Finite FP8 values, given as bytes, exactly as `dtype`.

    The sign and the seven other bits move to a wider float's places, and a product with a power of
    two mends the exponent's bias. NVIDIA's own cast to bfloat16 cannot keep up with memory.
    """
    if P.ptx and dtype == tl.bfloat16 and not P.fnuz:
        wide = tl.inline_asm_elementwise(
            """{ .reg .b32 a, b, bias, zero;
            mov.b32 bias, 0x7B807B80; mov.b32 zero, 0x80008000;
            prmt.b32 a, $2, 0, 0x9180; prmt.b32 b, $2, 0, 0xB3A2;
            mul.lo.u32 a, a, 16; mul.lo.u32 b, b, 16;
            and.b32 a, a, 0x87F087F0; and.b32 b, b, 0x87F087F0;
            fma.rn.bf16x2 $0, a, bias, zero; fma.rn.bf16x2 $1, b, bias, zero; }""",
            "=r,=r,r",
            [codes],
            tl.bfloat16,
            is_pure=True,
            pack=4,
        )
    else:
        bits = codes.to(tl.int16)
        moved = (((bits & 0x80) << 8) | ((bits & 0x7F) << 7)).to(tl.float16, bitcast=True)
        wide = narrow(moved.to(tl.float32) * (128.0 if P.fnuz else 256.0), dtype)
    return wide


@block
def sigmoid(x: tl.tensor, P: tl.constexpr) -> tl.tensor:
    return fast_inverse(1.0 + fast_exp(-x, P), P)


@block
def silu_mul(gate: tl.tensor, up: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """silu(gate) * up, with the activation rounded to gate's type, and the product not yet."""
    wide = gate.to(tl.float32)
    activation = narrow(wide * sigmoid(wide, P), gate.dtype)
    return activation.to(tl.float32) * up.to(tl.float32)


@block
def glu(gate: tl.tensor, up: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """The gated linear unit that P.activation names, in float32."""
    if P.activation == "silu":
        y = silu_mul(gate, up, P)
    elif P.activation == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2 u)
        g = gate.to(tl.float32)
        y = g * sigmoid(1.5957691216057308 * g * (1.0 + 0.044715 * g * g), P) * up.to(tl.float32)
    else:
        g = tl.minimum(gate.to(tl.float32), P.limit, propagate_nan=tl.PropagateNan.ALL)
        u = tl.clamp(up.to(tl.float32), -P.limit, P.limit, propagate_nan=tl.PropagateNan.ALL)
        y = g * sigmoid(g * _OAI_ALPHA, P) * (u + 1.0)
    return y


@block
def keep_order(P: tl.constexpr) -> None:
    """Issue every load so far before going on.

    To save registers, ptxas puts loads off until their use, and each then costs a trip to memory.
    It moves nothing across a profiler's event, which has no other effect.
    """
    if P.ptx:
        tl.inline_asm_elementwise("pmevent 0; // $0", "=r", [], tl.int32, False, 1)


@block
def together(a: tl.tensor, b: tl.tensor, P: tl.constexpr) -> tl.tuple:
    """Two loaded tiles, neither of which is used before this point.

    Triton would move the first to shared memory at once, and so wait for it before the next load.
    """
    BITS: tl.constexpr = a.dtype.primitive_bitwidth
    if P.ptx and BITS < 32:
        a, b = tl.inline_asm_elementwise(
            "mov.b32 $0, $2; mov.b32 $1, $3;",
            "=&r,=&r,r,r",
            [a, b],
            (a.dtype, b.dtype),
            is_pure=False,
            pack=32 // BITS,
        )
    return a, b
