"""Long float32 decodes in a real vLLM engine against transformers: drafts, preemption, graphs."""

import json
import random
from dataclasses import fields
from itertools import chain as chained
from unittest.mock import patch

import pytest
import torch
from cpu_platform import attention
from in_process import engine, quick_starts  # noqa: F401
from tiny import SIZES, VOCAB, write_checkpoint, write_config
from vllm import SamplingParams
from vllm.config import CUDAGraphMode
from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadataBuilder
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor

from fusedlib.ops import calls
from fusedlib.plugins.layers import around

PROMPTS = [[5, 9, 77, 3, 200, 41, 8], [*range(100, 133)]]
CHECKPOINT = {"load_format": "auto", "dtype": "float32"}


def decode(arms, arm, steps):
    """Each prompt with its greedy reply, and the last logits computed at each position."""
    runner, logits = arms.runner, {}
    sample = runner.sample

    def recording_sample(hidden, batch, *rest):
        rows = runner.get_model().compute_logits(hidden[batch.logits_indices])
        ends, bounds = batch.positions[batch.logits_indices].tolist(), batch.cu_num_logits_np
        for name, first, last in zip(batch.req_ids, bounds, bounds[1:], strict=False):
            logits.setdefault(name, {}).update(zip(ends[first:last], rows[first:last], strict=True))
        return sample(hidden, batch, *rest)

    arms.use(arm)
    arms.forget_prefixes()
    options = SamplingParams(temperature=0, max_tokens=steps, ignore_eos=True, detokenize=False)
    with patch.object(runner, "sample", recording_sample):
        replies = arms.llm.generate([{"prompt_token_ids": p} for p in PROMPTS], options)
    texts = [p + list(r.outputs[0].token_ids) for p, r in zip(PROMPTS, replies, strict=True)]
    return texts, sorted(logits.values(), key=min)


def draft_from(arms, texts):
    """Propose the true continuation, spoiled from a random place. Returns how many were right."""
    rights, seeded = [], random.Random(0)

    def propose(original, batch, *args, **named):
        drafts, states = original(batch, *args, **named), arms.runner.req_states
        for row, index in zip(drafts, batch.idx_mapping.tolist(), strict=True):
            first, length = states.all_token_ids.gpu[index, 0], int(states.total_len.gpu[index])
            text = next(text for text in texts if text[0] == first)
            row.copy_(torch.tensor([*text[length:], *[0] * len(row)][: len(row)]))
            rights.append(right := seeded.randint(0, len(row)))
            row[right:] = (row[right:] + 1) % VOCAB
        return drafts

    around(arms.runner.speculator, "propose", propose)
    return rights


def assert_transformers_logits(model, texts, found):
    for prompt, text, rows in zip(PROMPTS, texts, found, strict=True):
        got = torch.stack([rows[place] for place in range(len(prompt), len(text) - 1)])
        want = model(torch.tensor([text])).logits[0, len(prompt) : -1]
        torch.testing.assert_close(got, want, rtol=0, atol=2e-4 * float(want.std()))


def ngram(count):
    return {"speculative_config": {"method": "ngram", "num_speculative_tokens": count}}


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text", "gpt_oss", "gemma3_text"])
def test_300_decode_steps_give_transformers_logits(tmp_path, family):
    model = write_checkpoint(tmp_path, family, max_position_embeddings=400)
    with engine(tmp_path, **CHECKPOINT) as arms:
        assert (arms.failure, arms.decode.chain.report.left) == ("", [])
        before = calls["linear", "reference"]
        assert_transformers_logits(model, *decode(arms, "on", 301))
        assert calls["linear", "reference"] - before >= 300 * 6  # at least three a layer


@pytest.mark.parametrize(
    ("family", "count", "backend", "steps"),
    [
        ("qwen3_5_moe_text", 3, "reference", 301),
        ("gpt_oss", 7, "reference", 301),
        ("qwen3_moe", 1, "reference", 301),
        ("qwen3_5_text", 2, "triton", 6),
    ],
)
def test_accepted_and_rejected_drafts_leave_the_logits_of_plain_decoding(
    tmp_path, monkeypatch, family, count, backend, steps
):
    monkeypatch.setenv("FUSEDLIB_MAX_BATCH", str(len(PROMPTS) * (count + 1)))
    model = write_checkpoint(tmp_path, family, max_position_embeddings=400)
    with engine(tmp_path, **CHECKPOINT, **ngram(count)) as arms:
        assert (arms.failure, arms.decode.chain.report.left) == ("", [])
        arms.decode.chain.backend = backend
        greedy = [
            model.generate(torch.tensor([p]), max_new_tokens=steps, eos_token_id=None)[0].tolist()
            for p in PROMPTS
        ]
        rights, before = draft_from(arms, greedy), calls["decode_attention", backend]
        texts, logits = decode(arms, "on", steps)
        assert texts == greedy
        assert_transformers_logits(model, texts, logits)
        assert set(rights) == set(range(count + 1))
        attention = sum(hasattr(block.ours, "qkv") for block in arms.decode.chain.blocks)
        verified = (calls["decode_attention", backend] - before) / attention
        assert steps / (count + 1) <= verified < 0.8 * steps


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_text"])
def test_a_preempted_request_resumes_with_transformers_logits(tmp_path, family):
    model = write_checkpoint(tmp_path, family, max_position_embeddings=90)
    with engine(tmp_path, **CHECKPOINT) as arms:
        scheduler, preempted = arms.llm.llm_engine.engine_core.engine_core.scheduler, []

        def schedule(original, *args):
            if len(scheduler.running) == 2 and scheduler.running[1].num_output_tokens == 9:
                preempted.append(not preempted and arms.llm.reset_prefix_cache(True))
            return original(*args)

        around(scheduler, "schedule", schedule)
        assert_transformers_logits(model, *decode(arms, "on", 20))
        assert preempted[0]


def capture(arms, patch, tokens, each=1):
    """Stand in for a CUDA graph of the chain, which keeps the views that it was captured with."""
    runner, chain, views = arms.runner, arms.decode.chain, {}
    padding = chain.adapter.padding
    for name in ("cache", "state"):
        around(chain.adapter, name, lambda read, m: views.get(m) or views.setdefault(m, read(m)))
    patch.setattr(chain.adapter, "padding", lambda n: views.setdefault(n, padding(n)))
    with patch.context() as during:
        during.setattr("fusedlib.plugins.vllm.decode.capturing", lambda _: True)
        runner._dummy_run(tokens, uniform_decode=True)
    patch.setattr(chain.adapter, "padding", views.get)

    graph = BatchExecutionDescriptor(CUDAGraphMode.FULL, tokens, tokens // each, each)
    ids, positions = (
        runner.input_buffers.input_ids[:tokens],
        runner.input_buffers.positions[:tokens],
    )
    around(arms.manager, "dispatch", lambda f, *a, **k: graph if a[2] == each else f(*a, **k))
    arms.manager.run_fullgraph = lambda _: chain(chain.embed(ids), positions)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_a_padded_graph_replays_with_no_attention_metadata_built(tmp_path, monkeypatch, family):
    model, built = write_checkpoint(tmp_path, family, max_position_embeddings=90), []
    with engine(tmp_path, **CHECKPOINT) as arms:
        arms.use("on")
        capture(arms, monkeypatch, 4)
        build = attention.Builder.build
        monkeypatch.setattr(
            attention.Builder, "build", lambda *a, **k: built.append(1) or build(*a, **k)
        )
        assert_transformers_logits(model, *decode(arms, "on", 40))
        assert 0 < len(built) <= 4  # for the prompts alone


@pytest.mark.parametrize("count", [0, 2])
def test_a_graph_with_a_recurrent_state_replays_on_renewed_indices(tmp_path, monkeypatch, count):
    model, built = write_checkpoint(tmp_path, "qwen3_5_text", max_position_embeddings=90), []
    monkeypatch.setenv("FUSEDLIB_MAX_BATCH", str(4 * (count + 1)))
    settings = {"enable_prefix_caching": False} | (ngram(count) if count else {})
    with engine(tmp_path, **CHECKPOINT, **settings) as arms:
        config = arms.runner.vllm_config
        config.compilation_config.max_cudagraph_capture_size = None
        for group in chained.from_iterable(arms.runner.attn_groups):
            if isinstance(builder := group.get_metadata_builder(0), GDNAttentionMetadataBuilder):
                builder.__init__(builder.kv_cache_spec, group.layer_names, config, builder.device)
                builder.use_full_cuda_graph = True  # it then fills buffers that a graph can read
                around(builder, "build", lambda f, *a, **k: built.append(1) or f(*a, **k))
        greedy = decode(arms, "off", 30)[0]
        arms.use("on")
        capture(arms, monkeypatch, 4 * (count + 1), count + 1)
        rights = draft_from(arms, greedy) if count else [0]
        built.clear()
        assert_transformers_logits(model, *decode(arms, "on", 30))
        assert set(rights) == set(range(count + 1))
        assert 0 < len(built) <= 8  # for the prompts, and when the requests change


def test_inputs_that_are_kept_from_the_last_step_equal_vllms_own(tmp_path, monkeypatch):
    write_checkpoint(tmp_path, "qwen3", max_position_embeddings=90)
    with engine(tmp_path, **CHECKPOINT) as arms:
        arms.use("on")
        capture(arms, monkeypatch, 4)
        runner, kept = arms.runner, []

        def values(batch):
            found = {field.name: getattr(batch, field.name) for field in fields(batch)}
            return {k: v.tolist() if hasattr(v, "tolist") else v for k, v in found.items()}

        def compare(ours, *step):
            last, batch = arms.decode.host._last, ours(*step)
            kept.append(last is not None and batch.idx_mapping is last.idx_mapping)
            assert values(batch) == values(type(runner).prepare_inputs(runner, *step))
            return batch

        around(runner, "prepare_inputs", compare)
        with arms.requests(PROMPTS, 12):
            for _ in range(4):
                arms.step()
            with arms.requests([[7, 8, 9]], 4):  # joins and leaves
                arms.finish()
        assert 4 <= sum(kept) <= len(kept) - 4


def eagle3(folder):
    config = SIZES | {"model_type": "llama", "architectures": ["LlamaForCausalLMEagle3"]}
    config |= {"num_hidden_layers": 1, "draft_vocab_size": VOCAB, "dtype": "float32"}
    config["eagle_aux_hidden_state_layer_ids"] = [0, 1, 2]
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    return {"method": "eagle3", "model": str(folder)}


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "qwen3_5_text"])
def test_a_draft_model_gets_the_hidden_states_that_vllm_would_give_it(tmp_path, family):
    hybrid = {"mtp_num_hidden_layers": 1} if family == "qwen3_5_text" else {}
    folder = write_config(tmp_path / "target", family, dtype="float32", **hybrid)
    drafts = {"method": "mtp"} if hybrid else eagle3(tmp_path / "draft")
    drafts["num_speculative_tokens"] = 2
    with engine(folder, speculative_config=drafts, dtype="float32") as arms:
        assert not arms.failure
        assert arms.decode.chain.taps == [0, 2, 4] * (not hybrid)
        proposed = []

        def propose(original, *args, **named):
            proposed.append((drafts := original(*args, **named)).tolist())
            return drafts

        around(arms.runner.speculator, "propose", propose)
        off, before = decode(arms, "off", 12)[0], calls["decode_attention", "reference"]
        assert decode(arms, "on", 12)[0] == off
        assert calls["decode_attention", "reference"] > before + 4
        assert proposed[: len(proposed) // 2] == proposed[len(proposed) // 2 :]
        assert len({token for step in proposed for row in step for token in row}) > 8
