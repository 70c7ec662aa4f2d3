"""The Gated DeltaNet block against vLLM's own module and Triton kernels, in a running engine."""

from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
from common import distance
from cpu_platform import delta as stand_ins
from in_process import engine, quick_starts  # noqa: F401
from tiny import write_checkpoint
from vllm.model_executor.layers.mamba import mamba_utils

import fusedlib as fl
from fusedlib.layers.delta import delta_block
from fusedlib.peers import vllm
from fusedlib.plugins.layers import around
from fusedlib.plugins.sites import Left
from fusedlib.plugins.vllm import delta
from fusedlib.plugins.vllm.adapter import VllmAdapter
from fusedlib.study.checks.awkward import PLAIN
from fusedlib.study.checks.check import check_one

PROMPTS = [[5, 9, 77, 3, 200, 41, 8], [*range(100, 159)]]
DRAFTS = {
    "method": "ngram", "num_speculative_tokens": 2, "rejection_sample_method": "synthetic",
    "synthetic_acceptance_rates": [0.67, 0.33],
}  # fmt: skip
OTHER = {"enable_prefix_caching": False, "dtype": "bfloat16"}


@contextmanager
def first_layer(folder, **settings):
    """An engine, its first layer, and what reads that layer's weights."""
    write_checkpoint(folder, "qwen3_5_text")
    with engine(folder, None, **{"load_format": "auto", "dtype": "float32"} | settings) as arms:
        decoder = arms.runner.get_model().model
        layer, adapter = decoder.layers[0], VllmAdapter(decoder, arms.runner.model_config, "triton")
        norm = fl.Norm(layer.input_layernorm.weight, layer.input_layernorm.variance_epsilon, True)
        yield arms, layer, lambda: delta.read(adapter, layer.linear_attn, norm)


def alternate(arms, layer, weights, tolerance):
    """Run both on every step that the block can serve, and keep each one's caches in turn.

    vLLM stages its indices as it does for a CUDA graph, and ours must be views of those buffers.
    Returns a list that fills with each step's tokens a request and its accepted counts.
    """
    module, steps, inputs = layer.linear_attn, [], []
    (group,) = (g for (g,) in arms.runner.attn_groups if module.prefix in g.layer_names)
    builder = group.get_metadata_builder(0)
    builder.use_full_cuda_graph = True
    staged = {t.data_ptr() for t in vars(builder).values() if isinstance(t, torch.Tensor)}

    def keep_input(normalize, x, *args, **named):
        inputs.append(x.clone())
        return normalize(x, *args, **named)

    def both(forward, *args, **named):
        if not (each := delta.tokens_each(module)):
            steps.append((None, []))
            return forward(*args, **named)
        x, theirs = inputs[-1], delta.state(module)
        assert {t.data_ptr() for t in theirs[2:] if t is not None} <= staged
        ours = theirs._replace(conv=theirs.conv.clone(), recurrent=theirs.recurrent.clone())
        steps.append((each, [] if ours.accepted is None else ours.accepted.tolist()))
        backend = "triton" if len(steps) in (3, 4) else "reference"  # the interpreter is slow
        out = delta_block(x, weights, ours, backend=backend)
        want = forward(*args, **named)
        assert distance(out.float() - x, want) < tolerance
        written = ours.slots[:, 0], ours.slots[:, :each].flatten()
        for got, right, slots in zip(ours[:2], theirs[:2], written, strict=True):
            assert distance(got[slots], right[slots]) < tolerance
            if len(steps) % 2:
                right[slots] = got[slots]
            got[slots] = right[slots]
            assert torch.equal(*(t.contiguous().view(torch.uint8) for t in (got, right)))
        return want

    around(layer.input_layernorm, "forward_fused", keep_input)
    around(module, "forward_cuda", both)
    return steps


@pytest.fixture
def conv_layout(request, monkeypatch):
    monkeypatch.setenv("VLLM_SSM_CONV_STATE_LAYOUT", request.param)
    mamba_utils.get_conv_state_layout.cache_clear()
    yield
    mamba_utils.get_conv_state_layout.cache_clear()


@pytest.mark.parametrize(
    ("settings", "conv_layout", "tolerance"),
    [
        ({}, "SD", 1e-5),
        ({"speculative_config": DRAFTS}, "SD", 1e-5),
        ({"speculative_config": DRAFTS, **OTHER}, "DS", 0.02),
    ],
    indirect=["conv_layout"],
)
def test_our_steps_and_vllms_agree_and_can_alternate(tmp_path, settings, conv_layout, tolerance):
    with first_layer(tmp_path, **settings) as (arms, layer, read):
        weights, drafted = read(), "speculative_config" in settings
        assert weights.conv.data_ptr() == layer.linear_attn.conv1d.weight.data_ptr()
        steps = alternate(arms, layer, weights, tolerance)
        arms.generate(PROMPTS, 10)
        assert {each for each, _ in steps} == {None, 3 if drafted else 1}
        assert {n for _, accepted in steps for n in accepted} == ({1, 2, 3} if drafted else set())


def test_a_step_with_no_drafts_follows_the_accepted_ones_and_a_ragged_step_is_refused(tmp_path):
    with first_layer(tmp_path, speculative_config=DRAFTS) as (arms, layer, read):
        steps, engine = alternate(arms, layer, read(), 1e-5), arms.llm.llm_engine
        scheduler = engine.engine_core.engine_core.scheduler
        with arms.requests(PROMPTS, 40):
            for kept in [(2, 2), (2, 2), (2, 2), (0, 0), (2, 1), (2, 2), (1, 1), (0, 0)]:
                for request, count in zip(scheduler.running, kept, strict=False):
                    del request.spec_token_ids[count:]
                engine.step()
        assert [each for each, _ in steps] == [None, None, 3, 1, None, 3, 2, 1]
        assert max(steps[3][1] + steps[7][1]) > 1

        module, ba = layer.linear_attn, read().ba
        for owner, name, value, reason in [
            (module, "use_replayssm", True, "--use-replayssm"),
            (module, "gqa_interleaved_layout", True, "interleave"),
            (module, "beta_scale", 2.0, "beta is scaled"),
            (module.norm, "activation", "sigmoid", "output gate is sigmoid"),
            (module.cache_config, "mamba_cache_dtype", "bfloat16", "cache holds torch.bfloat16"),
            (module.A_log, "data", module.A_log.data[:2], "every rank holds"),
        ]:
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(owner, name, value)
                with pytest.raises(Left, match=reason):
                    read()
        with pytest.raises(Left, match="b and a projection is quantised"):
            delta.read(
                SimpleNamespace(weight=lambda _: fl.Weight.quantize(ba, "tensor")), module, None
            )


def test_the_benchmarks_peer_passes_the_judge(monkeypatch):
    def module(name):
        convolution = SimpleNamespace(causal_conv1d_update=stand_ins.convolve_step)
        return convolution if name.endswith("causal_conv1d") else import_module(f"vllm.{name}")

    stand_ins.install(monkeypatch)
    monkeypatch.setattr(vllm, "module", module)
    fusion = fl.FUSIONS["gated_delta"]
    case = replace(fusion.variants[1], params=fusion.variants[1].params | {"padding": False})
    found = check_one(
        fusion, "vllm", lambda **inputs: fusion.peers()["vllm"](**inputs)(), case, PLAIN, 3,
        torch.bfloat16, torch.device("cpu"),
    )  # fmt: skip
    assert found.status == "passed", found
