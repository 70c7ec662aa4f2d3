"""Rotary position embedding of q and k, as views of the QKV projection."""

from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from fusedlib import peers
from fusedlib.fusions import judges
from fusedlib.fusions.fusion import Case, Fusion, Inputs, nbytes
from fusedlib.models import Model
from fusedlib.ops.rope import reference, rope, rope_
from fusedlib.reference.rope_table import rope_table

TABLE_ROWS = 32768


def angles(
    tokens: int, device: torch.device, rotary_dim: int, base: float, scaling: dict | None = None
) -> Inputs:
    """A float32 table, which all calls share as a model's layers do, and scattered positions."""
    table = _table(rotary_dim, base, tuple((scaling or {}).items()), device)
    start = torch.randint(TABLE_ROWS, (), device=device)
    positions = (start + 7919 * torch.arange(tokens, device=device)) % TABLE_ROWS
    return {"positions": positions, "table": table}


@lru_cache(8)
def _table(rotary_dim: int, base: float, scaling: tuple, device: torch.device) -> Tensor:
    table = rope_table(rotary_dim, TABLE_ROWS, base=base, scaling=dict(scaling) or None)
    return table[:TABLE_ROWS].to(device)


def angle_bytes(positions: Tensor, table: Tensor) -> int:
    return nbytes(positions, table[: len(positions)])


def judge_heads(name: str, got: Any, want: Tensor, rotary_dim: int, style: str) -> judges.Finding:
    """A rotation mixes a pair's members, so its error scales with the pair's length."""
    size = want.double().abs()
    turned = size[..., :rotary_dim]
    if style == "neox":
        partner = turned.roll(rotary_dim // 2, -1)
    else:
        partner = turned.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)
    size[..., :rotary_dim] = torch.hypot(turned, partner.nan_to_num(0, 0))
    return judges.close(name, got, want, judges.ROUNDINGS, size)


def make_inputs(
    tokens: int,
    dtype: torch.dtype,
    device: torch.device,
    *,
    q_heads: int,
    k_heads: int,
    base: float,
    head_dim: int = 128,
    rotary_dim: int = 128,
    style: str = "neox",
    scaling: dict | None = None,
    mla: tuple[int, int] | None = None,
    offsets: bool = False,
) -> Inputs:
    """`mla` counts the channels before the rotary ones, in a query head and in the key latent."""
    inputs: Inputs = {**angles(tokens, device, rotary_dim, base, scaling), "style": style}
    if offsets:
        inputs["offsets"] = (inputs["positions"] // 3).int()
        inputs["positions"] = inputs["positions"] - inputs["offsets"]
    if mla:
        q = torch.randn(tokens, q_heads, mla[0] + head_dim, dtype=dtype, device=device)
        latent = torch.randn(tokens, 1, mla[1] + head_dim, dtype=dtype, device=device)
        return inputs | {"q": q[..., -head_dim:], "k": latent[..., -head_dim:]}
    qkv = torch.randn(tokens, q_heads + 2 * k_heads, head_dim, dtype=dtype, device=device)
    k = qkv[:, q_heads : q_heads + k_heads] if k_heads else None
    return inputs | {"q": qkv[:, :q_heads], "k": k}


def least_bytes(positions: Tensor, q: Tensor, k: Tensor | None, table: Tensor, **_: Any) -> int:
    turned = [x[..., : table.shape[1]] for x in (q, k) if x is not None]
    return 2 * nbytes(*turned) + angle_bytes(positions, table)


def judge(result: Any, **inputs: Any) -> Iterator[judges.Finding]:
    wanted = reference.rope(**inputs, precision=torch.float64)
    for name, got, want in zip("qk", result, wanted, strict=True):
        if want is not None:
            yield judge_heads(name, got, want, inputs["table"].shape[1], inputs["style"])


def _case(
    model: str, q_heads: int, k_heads: int, base: float, label: str = "", **params: Any
) -> Case:
    return Case(model, {"q_heads": q_heads, "k_heads": k_heads, "base": base, **params}, label)


_YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 8192}
_DEEPSEEK = _YARN | {"factor": 40.0, "original_max_position_embeddings": 4096}
_DEEPSEEK |= {"mscale": 0.707, "mscale_all_dim": 0.707}
_MLA: dict[str, Any] = {"head_dim": 64, "rotary_dim": 64, "style": "gptj", "mla": (128, 512)}


def cases_for(model: Model) -> dict[str, dict[str, Any]]:
    params = model.rotary | {"q_heads": model.heads.query, "k_heads": model.heads.key}
    if latents := model.latents:
        params |= {"k_heads": 1, "mla": (latents.unrotated, latents.key_value)}
    return {"": params | {"base": model.rope["rope_theta"]}}


FUSION = Fusion(
    name="rope",
    title="RoPE",
    op=rope,
    in_place=rope_,
    reference=reference.rope,
    make_inputs=make_inputs,
    cases=[
        _case("Llama-3-8B", 32, 8, 5e5),
        _case("DeepSeek-V2-Lite", 16, 1, 1e4, scaling=_DEEPSEEK, **_MLA),
        _case("Hunyuan-A13B", 32, 8, 1e4, scaling={"rope_type": "dynamic", "alpha": 1000.0}),
        _case("Yarn-Mistral-7B", 32, 8, 1e4, scaling=_YARN),
        _case("Qwen3-235B", 64, 4, 1e6),
        _case("Mixtral-8x7B", 32, 8, 1e6),
        _case("Mistral-7B", 32, 8, 1e4),
    ],
    variants=[
        _case(
            "Pythia-70M", 8, 8, 1e4, "partial, offsets", head_dim=64, rotary_dim=16, offsets=True
        ),
        _case("GPT-J-6B", 16, 0, 1e4, "partial, no key", head_dim=256, rotary_dim=64, style="gptj"),
    ],
    cases_for=cases_for,
    activations=["q", "k"],
    odd_sizes={"q_heads": 7, "head_dim": 82, "rotary_dim": 38},
    least_bytes=least_bytes,
    judge=judge,
    peers=partial(peers.adapters, "rope"),
    speed_model="Llama-3-8B",
    accuracy_model="HuggingFaceTB/SmolLM2-135M-Instruct",
    workload="rope",
)
