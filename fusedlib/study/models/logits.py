"""How far a fusion moves a model's logits, beside how far mere rounding moves them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from fusedlib.arguments import FLOATS
from fusedlib.engine import Arm, Engine, Ops, fused_ops
from fusedlib.errors import InputError, Unavailable
from fusedlib.evidence.model_records import MAX_KL, Divergence, Logits
from fusedlib.study.models.gsm8k import PROBLEMS, read_problems

CONTROL = "the reference, on inputs moved by at most one bfloat16 rounding"

_ROUNDING = torch.finfo(torch.bfloat16).eps / 2
_STRIDE = 72
"""How much further into the context each prompt starts: the 16th lies past position 1,024."""
_FURTHEST, _EXAMPLES = 2048, 32


def measure_logits(engine: Engine, ops: Ops, *, prompts: int, tokens: int | None = None) -> Logits:
    """Feed every arm the same GSM8K questions and worked answers, and compare their logits.

    Other worked examples come first, more for each prompt, so that late positions are compared too.
    With `tokens`, only that many of each answer's tokens go through the fusion and are compared,
    which keeps an interpreted kernel affordable.
    """
    _check_counts(prompts, tokens)
    references = fused_ops(list(ops), backend="reference")
    off, on = engine.arm(), engine.arm(ops)
    control = engine.arm({name: _rounded_otherwise(op) for name, op in references.items()})
    return _compare(off.logits, on, control, prompts, tokens, CONTROL)


def measure_against_float32(
    exact: Engine, on: Arm, peers: Arm, *, prompts: int, tokens: int
) -> Logits:
    """How far the on arm and the peers each lie from `exact`, the same model in float32."""
    _check_counts(prompts, tokens)
    # Compiling would take longer than these few calls do.
    baseline = torch.compiler.set_stance("force_eager")(exact.arm().logits)
    found = _compare(baseline, on, peers, prompts, tokens, "the best mix of peers")
    return replace(found, baseline="the unquantised model in float32")


def _check_counts(prompts: int, tokens: int | None) -> None:
    if not 1 <= prompts <= PROBLEMS:
        raise InputError(f"prompts must be from 1 to {PROBLEMS}, not {prompts}")
    if tokens is not None and tokens < 1:
        raise InputError(f"tokens must be at least 1, not {tokens}")


def _compare(
    baseline_logits: Callable[[list[int], int], Tensor],
    on: Arm,
    control: Arm,
    prompts: int,
    tokens: int | None,
    change: str,
) -> Logits:
    engine, moved, harmless, compared, context = on.engine, [], [], 0, 0
    problems = read_problems("test")[:prompts]
    solved = read_problems("train")[:_EXAMPLES]
    text = "".join(f"Question: {one['question']}\nAnswer: {one['answer']}\n\n" for one in solved)
    examples = encode(engine, text)[:_FURTHEST]
    for i, problem in enumerate(tqdm(problems, "logits", unit="prompt", leave=False, disable=None)):
        ids, start = _teacher_forced(engine, problem, tokens)
        room = max(0, min(engine.context, _FURTHEST) - len(ids))
        before = examples[: i * _STRIDE % (room + 1)]
        ids, start = before + ids, len(before) + start
        context = max(context, len(ids))
        baseline = baseline_logits(ids, start)
        if not baseline.isfinite().all():
            raise Unavailable(f"{engine.name} gives NaN or infinite logits even with no fusion")
        moved.append(divergence(baseline, on.logits(ids, start)))
        harmless.append(divergence(baseline, control.logits(ids, start)))
        compared += len(baseline)
    arms = _by_prompt(moved), _by_prompt(harmless)
    return Logits(on.subject(), compared, *arms, change, context=context)


def divergence(off: Tensor, on: Tensor) -> tuple[float, float, float]:
    """The mean and worst KL(off ‖ on) in nats, and top-1 agreement, of [tokens, vocab] logits."""
    p, q = off.double().log_softmax(-1), on.double().log_softmax(-1)
    kl = (p.exp() * (p - q)).sum(-1).nan_to_num(MAX_KL).clamp(0, MAX_KL)
    agreement = (off.argmax(-1) == on.argmax(-1)).double().mean()
    return kl.mean().item(), kl.max().item(), agreement.item()


def _teacher_forced(
    engine: Engine, problem: Mapping[str, str], tokens: int | None
) -> tuple[list[int], int]:
    """The problem's token ids, and the first position to compare."""
    question = f"Question: {problem['question']}\nAnswer:"
    ids = encode(engine, f"{question} {problem['answer']}")[: engine.context]
    if tokens is None:
        return ids, 0
    ids = ids[: len(encode(engine, question)) + tokens]
    return ids, max(0, len(ids) - tokens)


def encode(engine: Engine, text: str) -> list[int]:
    """Token ids. A seeded model has no tokenizer, and reads bytes."""
    if engine.pretrained:
        return engine.tokenizer.encode(text)
    return [byte % engine.vocab_size for byte in text.encode()]


def _rounded_otherwise(op: Callable[..., Any]) -> Callable[..., Any]:
    """The op with its first floating-point input moved in the last bit.

    Another batch size would be a poorer control: many kernels give the same bits at any size.
    """

    def control(*args: Any, **options: Any) -> Any:
        first = next(i for i, arg in enumerate(args) if getattr(arg, "dtype", None) in FLOATS)
        x = args[first].float()
        # Like rounding itself, the noise is a fixed function of the value that looks random.
        nudged = (x * (1 + _ROUNDING * torch.sin(1e4 * x))).to(args[first].dtype)
        return op(*args[:first], nudged, *args[first + 1 :], **options)

    return control


def _by_prompt(rows: Sequence[tuple[float, float, float]]) -> Divergence:
    return Divergence(*map(list, zip(*rows, strict=True)))
