"""All that differs between targets: dependent launch, FP8 casts, wave size and the interpreter."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
WHERE_KEEPS_ALIGNMENT = tl.constexpr(triton.__version__.startswith("3.6"))

if INTERPRETED:
    from triton.runtime.interpreter import interpreter_builder

    # It spends a third of its time on overflow checks whose results only debug mode reads.
    object.__setattr__(interpreter_builder.options, "sanitize_overflow", False)


class Target(NamedTuple):
    wave: int
    ptx: bool
    """Inline PTX can be used."""
    pdl: bool
    """A kernel can start while the one before it still runs (programmatic dependent launch)."""
    fp8: torch.dtype | None
    """The FP8 type that the hardware rounds to from float32 in one step."""
    shared_bytes: int = 2**16
    processors: int = 132


@cache
def target(device: torch.device) -> Target:
    if INTERPRETED:
        return Target(32, ptx=False, pdl=False, fp8=None)
    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        gpu = triton.runtime.driver.active.get_current_target()
    size = {}
    if device.type == "cuda":  # else the kernel is only being compiled
        size["processors"] = torch.cuda.get_device_properties(device).multi_processor_count
    if gpu.backend == "cuda":
        # sm_89 has the cast too, but truncates to fp16 on the way.
        hopper = gpu.arch >= 90
        fp8 = torch.float8_e4m3fn if hopper else None
        shared = 1024 * {80: 163, 90: 227, 100: 227}.get(gpu.arch, 99)
        return Target(32, ptx=True, pdl=hopper, fp8=fp8, shared_bytes=shared, **size)
    fp8 = {"gfx942": torch.float8_e4m3fnuz, "gfx950": torch.float8_e4m3fn}.get(gpu.arch)
    return Target(gpu.warp_size, ptx=False, pdl=False, fp8=fp8, **size)


def block(function: Callable[..., Any]) -> Any:
    """`triton.jit` for a function that only kernels call.

    The interpreter spends a millisecond on each call of a jitted function; this spares it that.
    """
    jitted = triton.jit(function)
    return jitted.rewrite() if INTERPRETED else jitted


@block
def prefetch_now(
    pointer: tl.tensor, COUNT: tl.constexpr, wanted: tl.tensor, P: tl.constexpr
) -> None:
    """Start bringing COUNT elements into L2, from one pointer or from each in a column.

    An SM issues one lane's request a cycle, so no two lanes may ask for the same line.
    """
    BYTES: tl.constexpr = (COUNT * pointer.dtype.element_ty.primitive_bitwidth + 7) // 8
    LANES: tl.constexpr = max(P.warps * 32 // pointer.numel, 1)
    for first in tl.static_range(0, BYTES, LANES * 128):
        offset = first + tl.arange(0, LANES) * 128
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; }",
            "=r,l,r",
            [pointer.to(tl.int64) + offset, (wanted & (offset < BYTES)).to(tl.int32)],
            tl.int32,
            is_pure=False,
            pack=1,
        )


@block
def prefetch(pointer: tl.tensor, COUNT: tl.constexpr, wanted: tl.tensor, P: tl.constexpr) -> None:
    """Use the time before `wait`. Unlike a load this is safe: a later write to L2 still wins."""
    if P.early and P.prefetch:
        prefetch_now(pointer, COUNT, wanted, P)


@block
def peek(pointers: tl.tensor) -> tl.tensor:
    """The low word of an index that may still be being written. It may only steer a prefetch.

    The read bypasses L1, so it leaves no stale line for the real load after `wait` to hit.
    """
    return tl.inline_asm_elementwise(
        "ld.volatile.global.b32 $0, [$1];", "=r,l", [pointers], tl.int32, is_pure=False, pack=1
    )


@block
def release(P: tl.constexpr) -> None:
    """Let the next kernel start. It still has to wait for this one before it touches memory."""
    if P.release is not None:
        tl.extra.cuda.gdc_launch_dependents()


@block
def claim_registers(P: tl.constexpr) -> None:
    """ptxas gives a kernel all of its `maxnreg` if it holds this instruction, which never runs."""
    COUNT: tl.constexpr = P.registers
    tl.inline_asm_elementwise(
        "{ .reg .pred p; mov.u32 $0, %nctaid.z; setp.eq.u32 p, $0, 0;"
        f"@p setmaxnreg.inc.sync.aligned.u32 {COUNT}; }}",
        "=r",
        [],
        tl.int32,
        is_pure=False,
        pack=1,
    )


@block
def wait(P: tl.constexpr) -> None:
    """Wait until the previous kernel's writes are visible. No load or store may come before."""
    if P.registers is not None:
        claim_registers(P)
    if P.release == "at once":
        release(P)
    if P.early:
        tl.extra.cuda.gdc_wait()
    if P.release == "after the wait":
        release(P)


@block
def fast_inverse(x: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """1 / x within one ulp. NVIDIA needs one instruction if subnormals may count as zero."""
    if P.ptx:
        inverse = tl.inline_asm_elementwise(
            "rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1
        )
    else:
        inverse = 1.0 / x
    return inverse


@block
def fast_exp(x: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """exp(x), with a subnormal result flushed to zero."""
    if P.ptx:
        power = tl.inline_asm_elementwise(
            "ex2.approx.ftz.f32 $0, $1;",
            "=f,f",
            [x * 1.4426950408889634],
            tl.float32,
            is_pure=True,
            pack=1,
        )
    else:
        power = tl.exp(x)
    return power


@block
def at_least(x: tl.tensor, floor: tl.constexpr) -> tl.tensor:
    """max(x, floor), with NaN becoming the floor. Some interpreters' maximum keeps NaN."""
    return tl.where(x > floor, x, floor) if INTERPRETED else tl.maximum(x, floor)


@block
def scatter(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor, P: tl.constexpr) -> None:
    """Store a few values from whichever threads hold them.

    `tl.store` would first move them between warps, through shared memory and two barriers.
    """
    if P.ptx:
        BYTE: tl.constexpr = pointers.dtype.element_ty.primitive_bitwidth == 8
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ne.b32 p, $3, 0; @p st.global.b8 [$1], $2; }"
            if BYTE
            else "{ .reg .pred p; setp.ne.b32 p, $3, 0; @p st.global.b32 [$1], $2; }",
            "=r,l,r,r",
            [pointers, values.to(tl.int32, bitcast=True), mask.to(tl.int32)],
            tl.int32,
            is_pure=False,
            pack=1,
        )
    else:
        tl.store(pointers, values, mask)


@block
def choose(column: tl.tensor, a_ptr: tl.tensor, b_ptr: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """`tl.where` for two tensors' bases, which AMD's compiler selects only as numbers.

    That forgets their alignment, so the launcher must say whether both lie on 16 bytes.
    """
    chosen = tl.where(column, a_ptr.to(tl.int64), b_ptr.to(tl.int64)).to(a_ptr.dtype)
    if P.aligned:
        chosen = tl.multiple_of(chosen, (16, 16))
    return chosen


@block
def pick(condition: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """`tl.where` for offsets. Newer Tritons' own forgets their alignment, and loads narrowly."""
    if WHERE_KEEPS_ALIGNMENT:
        picked = tl.where(condition, a, b)
    else:
        picked = b + (a - b) * condition.to(tl.int32)
    return picked


@block
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round float32 to `dtype`, ties to even. The interpreter's own bf16 cast truncates."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        upper = (bits + ((bits >> 16) & 1) + 0x7FFF) >> 16
        narrowed = tl.where(x == x, upper, 0x7FC0).to(tl.uint16).to(dtype, bitcast=True)
    else:
        narrowed = x.to(dtype)
    return narrowed


@block
def loop_bound(x: tl.tensor) -> Any:
    """A scalar as `tl.range` takes it. With NumPy 2.4 the interpreter cannot convert one itself."""
    if INTERPRETED:
        return x.handle.data.item()
    else:  # noqa: RET505
        return x


@block
def add(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """a + b, rounded to their type. GPUs add 16-bit floats in pairs; the interpreter cannot."""
    if INTERPRETED:  # noqa: SIM108
        total = narrow(a.to(tl.float32) + b.to(tl.float32), a.dtype)
    else:
        total = a + b
    return total


@block
def divide(x: tl.tensor, divisor: tl.tensor, inverse: tl.tensor) -> tl.tensor:
    """x / divisor, correctly rounded, from one Newton step on the product with 1 / divisor."""
    if INTERPRETED:  # its fma rounds twice
        quotient = x / divisor
    else:
        guess = x * inverse
        quotient = tl.fma(-tl.fma(guess, divisor, -x), inverse, guess)  # keeps the sign of a zero
    return quotient


@block
def larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@block
def _add_and_larger(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tuple:
    return a + c, larger(b, d)


@block
def peak(sizes: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """The largest of non-negative floats, or NaN. The interpreter is slow at custom reductions."""
    if INTERPRETED:  # the bits order as integers, with NaN on top
        largest = tl.max(sizes.to(tl.int32, bitcast=True), axis).to(tl.float32, bitcast=True)
    else:
        largest = tl.reduce(sizes, axis, larger)
    return largest


@block
def sum_and_peak(terms: tl.tensor, sizes: tl.tensor) -> tl.tuple:
    """Two reductions behind one set of barriers."""
    if INTERPRETED:
        total, largest = tl.sum(terms, 0), peak(sizes, 0)
    else:
        total, largest = tl.reduce((terms, sizes), 0, _add_and_larger)
    return total, largest


@block
def e4m3_bits(x: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """Round float32 to an FP8 byte: ties to even, saturating at P.qmax, NaN kept."""
    if not (P.native_fp8 and P.ptx):  # NVIDIA's cast saturates by itself
        x = tl.clamp(x, -P.qmax, P.qmax, propagate_nan=tl.PropagateNan.ALL)
    if P.native_fp8:
        byte = x.to(tl.float8e4b8 if P.fnuz else tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        # An fnuz byte is the fn byte of twice the value. Adding 2**20 times the value's binade
        # makes the float adder round it to three fraction bits, subnormals included.
        size = tl.abs(x) * (2.0 if P.fnuz else 1.0)
        binade = tl.maximum(size.to(tl.int32, bitcast=True) >> 23, 121)
        magic = (binade + 20) << 23
        steps = (size + magic.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - magic
        code = ((binade - 121) << 3) + steps
        sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
        if P.fnuz:  # it has no minus zero: 0x80 is its NaN
            sign = tl.where(code == 0, 0, sign)
        byte = tl.where(x == x, code | sign, 0x80 if P.fnuz else 0x7F).to(tl.uint8)
    return byte
