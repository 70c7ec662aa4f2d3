"""Plain and verify steps of Gated DeltaNet, over caches laid out as servers keep them."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusedlib.fusions import judges
from fusedlib.fusions.fusion import Awkward, Case, Fusion, Inputs, nbytes
from fusedlib.models import Model
from fusedlib.ops.gated_delta import gated_delta, reference
from fusedlib.ops.gated_delta.peers import ADAPTERS
from fusedlib.ops.linear.cases import judge_sums, random_norm

_CACHES = ("conv_cache", "state_cache")
_NUDGED = ("qkvz", "x", "conv_cache")
_TRIALS, _SPREAD = 8, 3


def make_inputs(
    tokens: int,
    dtype: torch.dtype,
    device: torch.device,
    *,
    hidden: int,
    key_heads: int,
    value_heads: int,
    key_dim: int = 128,
    value_dim: int = 128,
    conv_width: int = 4,
    each: int = 1,
    drafts: int = 0,
    state_dtype: torch.dtype = torch.float32,
    conv_dtype: torch.dtype | None = None,
    channels_first: bool = False,
    norm: bool = True,
    padding: bool = False,
    constant: bool = True,
) -> Inputs:
    """`tokens` requests of `each` tokens. Whatever the step has no reason to read is NaN.

    drafts: the caches have room for so many, and the last step accepted a random number.
    padding: every third request has slot 0, and a count out of range.
    """
    random = partial(torch.randn, dtype=dtype, device=device)
    values, columns = value_heads * value_dim, 1 + drafts
    channels, count = 2 * key_heads * key_dim + values, 1 + tokens * columns
    slots = 1 + torch.randperm(count - 1, device=device).view(tokens, columns)
    last = torch.randint(columns, (tokens, 1), device=device)
    position = torch.arange(conv_width - 1 + drafts, device=device)

    conv = random(count, len(position), channels).to(conv_dtype or dtype)
    unread = torch.ones(conv.shape[:2], dtype=torch.bool, device=device)
    unread[slots[:, 0]] = (position < last) | (position >= last + conv_width - 1)
    conv.masked_fill_(unread[..., None], torch.nan)
    shape = (value_heads, value_dim, key_dim)
    state = torch.full((count, *shape), torch.nan, dtype=state_dtype, device=device)
    state[slots.gather(1, last)[:, 0]] = random(tokens, *shape, dtype=state_dtype) * 0.1
    if padding:
        slots[1::3, 0], last[1::3] = 0, 2**20

    inputs: Inputs = {
        "qkvz": random(tokens * each, channels + values),
        "x": random(tokens * each, hidden),
        "conv_cache": conv.mT.contiguous().mT if channels_first else conv,
        "state_cache": state,
        "slots": slots.int(),
        "conv_weight": random(channels, conv_width) * conv_width**-0.5,
        "ba_weight": random(2 * value_heads, hidden) * hidden**-0.5,
        "a_log": (torch.arange(value_heads, device=device) * 2.6 + 3) % 6.5 - 4,  # fast and slow
        "dt_bias": random(value_heads),
        "head_norm": random_norm(value_dim, False, dtype, device),
        "constant": constant,
    }
    if norm:
        inputs["norm"] = random_norm(hidden, True, dtype, device)
    return inputs | ({"accepted": last[:, 0].int() + 1} if drafts else {})


def step(*, backend: str = "auto", **inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The op, with the two caches beside its output, so that they are judged too."""
    return gated_delta(**inputs, backend=backend), inputs["conv_cache"], inputs["state_cache"]


def step_in_pytorch(**inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
    return reference.gated_delta(**inputs), inputs["conv_cache"], inputs["state_cache"]


def least_bytes(qkvz: Tensor, x: Tensor, slots: Tensor, state_cache: Tensor, **inputs: Any) -> int:
    """A request reads one state and one window, and writes a state and an input for each token."""
    requests, tokens, (channels, width) = len(slots), len(x), inputs["conv_weight"].shape
    states = (requests + tokens) * nbytes(state_cache[0])
    windows = (requests * (2 * width - 3) + tokens) * channels * inputs["conv_cache"].itemsize
    norms = (inputs[name].weight for name in ("norm", "head_norm") if name in inputs)
    small = map(inputs.get, ("conv_weight", "ba_weight", "a_log", "dt_bias", "accepted"))
    return states + windows + nbytes(qkvz, qkvz[:, channels:], x, slots, *norms, *small)


def judge(result: Any, **inputs: Any) -> Iterator[judges.Finding]:
    """The convolution's cache and the unused states are exact. The rest may feel rounded inputs."""
    if not isinstance(result, tuple) or len(result) != 3:
        yield judges.Finding(torch.inf, "the result should be (output, conv_cache, state_cache)")
        return
    caches = dict(zip(_CACHES, result[1:], strict=True))
    if wrong := [f for n in _CACHES if (f := judges.misshapen(n, caches[n], inputs[n]))]:
        yield from wrong
        return
    out, conv, state = _oracle(inputs)
    yield judges.within("conv_cache", caches["conv_cache"], conv, 0)
    in_out, in_state = _sensitivity(inputs, out, state)
    rounded = 2 * judges.roundoff(state.dtype) * state.abs()
    words = "within 2 roundings, and the spread of rounded inputs"
    allowed = in_state + rounded * (in_state > 0)
    yield judges.within("state_cache", caches["state_cache"], state, allowed, words)
    yield from judge_sums(result[0], out, in_out, "rounded inputs")


def _oracle(inputs: Inputs) -> tuple[Tensor, Tensor, Tensor]:
    copies = {name: inputs[name].clone() for name in _CACHES}
    return step_in_pytorch(**inputs | copies, precision=torch.float64)


def _sensitivity(inputs: Inputs, out: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """A multiple of the most that a head moves when each input is off by about one rounding.

    No fixed bound would do: a head's result is normalised, and can be a near-cancellation.
    """
    generator = torch.Generator(out.device).manual_seed(0)
    wide = {name: inputs[name].double() for name in (*_NUDGED, "state_cache")}
    exact_out, _, exact_state = _oracle(inputs | wide)
    in_out, in_state = torch.zeros_like(exact_out), torch.zeros_like(exact_state[..., :1, :1])
    for _ in range(_TRIALS):
        nudged = {
            name: x + x * torch.empty_like(x).normal_(0, roundoff, generator=generator)
            for name, x in wide.items()
            for roundoff in [judges.roundoff(inputs["x" if name in _NUDGED else name].dtype)]
        }
        moved_out, _, moved_state = _oracle(inputs | nudged)
        written = exact_state != wide["state_cache"]
        moved_state = ((moved_state - exact_state) * written).abs().nan_to_num(0)
        in_state = in_state.maximum(moved_state.amax((2, 3), keepdim=True))
        in_out = in_out.maximum((moved_out - exact_out).abs().nan_to_num(0))
    heads = in_out.unflatten(1, state.shape[1:3])
    return _SPREAD * heads.amax(2, keepdim=True).expand_as(heads).flatten(1), _SPREAD * in_state


def _case(model: str, sizes: tuple[int, int, int], label: str = "", **params: Any) -> Case:
    named = dict(zip(("hidden", "key_heads", "value_heads"), sizes, strict=True))
    return Case(model, named | {"constant": True} | params, label)


def _small(label: str, sizes: tuple[int, int, int], dims: tuple[int, int], **params: Any) -> Case:
    return _case("Small", sizes, label, key_dim=dims[0], value_dim=dims[1], **params)


def cases_for(model: Model) -> dict[str, dict[str, Any]]:
    if model.delta is None:
        raise model.lacks("Gated DeltaNet layers", "none of its layers has linear attention")
    params = model.delta._asdict() | {"hidden": model.hidden, "constant": True}
    return {"": params, _VERIFY: params | _FOUR}


def _far_slots(inputs: Inputs) -> Inputs:
    """The last slot starts 2**31 elements in. On the CPU, only written pages take memory."""

    def spread(cache: Tensor) -> Tensor:
        stride = -(-(2**24) // (len(cache) - 1)) * 128
        buffer = cache.new_empty((len(cache) - 1) * stride + cache[0].numel())
        return buffer.as_strided(cache.shape, (stride, *cache.stride()[1:])).copy_(cache)

    return {name: spread(inputs[name]) for name in _CACHES}


_QWEN, _VERIFY, _FOUR = (2048, 16, 32), "verify 4 tokens", {"each": 4, "drafts": 3}
_NARROW_STATE: dict[str, Any] = {"state_dtype": torch.bfloat16}
_OTHER_CONV: dict[str, Any] = {"conv_dtype": torch.float32, "channels_first": True}

FUSION = Fusion(
    name="gated_delta",
    title="Gated DeltaNet decode step",
    op=step,
    overwrites=_CACHES,
    reference=step_in_pytorch,
    make_inputs=make_inputs,
    cases=[
        _case("Qwen3.5-35B-A3B", _QWEN),
        _case("Qwen3.5-35B-A3B", _QWEN, _VERIFY, **_FOUR),
        _case("Qwen3.5-27B", (5120, 16, 48)),
    ],
    variants=[
        _small("verify, padding", (96, 1, 2), (16, 16), each=2, drafts=2, padding=True),
        _small("plain", (1100, 2, 2), (128, 128), padding=True),
        _small("sliced heads", (64, 1, 1), (64, 40), each=3, drafts=2, norm=False, constant=False),
        _small("8 tokens", (64, 1, 3), (32, 16), each=8, drafts=7, conv_width=2, **_NARROW_STATE),
        _small("no drafts this step", (64, 2, 4), (16, 24), drafts=3, conv_width=5, **_OTHER_CONV),
    ],
    large=True,
    cases_for=cases_for,
    activations=["qkvz", "x"],
    weights=["conv_weight", "ba_weight", "dt_bias"],
    odd_sizes={"hidden": 77, "key_dim": 13, "value_dim": 11},
    awkward=[
        Awkward("far slots", "slot * stride wraps at 2**31: use 64 bits", edit=_far_slots),
        Awkward(
            "extreme gates",
            "softplus overflows, or loses a slow head's decay",
            edit=lambda inputs: {"dt_bias": inputs["dt_bias"].sign() * 100},
        ),
    ],
    tokens=(1, 4, 8, 32, 64),
    most_tokens=64,
    least_bytes=least_bytes,
    judge=judge,
    peers=ADAPTERS.copy,
)
