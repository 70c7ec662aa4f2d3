"""Real vLLM servers on loopback, compiled by vLLM's Inductor pipeline. They test wiring only."""

import json
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from tiny import VOCAB, write_config, write_qwen3, write_tokenizer
from transformers import AutoConfig, AutoModelForCausalLM

from fusedlib.errors import FusedlibError
from fusedlib.evidence.run import load_run
from fusedlib.evidence.summary import Summary
from fusedlib.study.serving.secrets import Secrets
from fusedlib.study.serving.server import Server
from fusedlib.study.serving.servers import compare_servers

PROMPTS = ["w1 w2 w3 w4 w5", "w9 w8 w70", "w200 w17 w33 w90 w141 w6 w250"]
TOKENS = 16


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    """All servers share one compile cache, so a switch that missed its key would show.

    They run in float32: in bfloat16 one rounding decides between a seeded model's near-ties.
    """
    folder = tmp_path_factory.mktemp("vllm")
    model = write_qwen3(folder / "model")

    def build(fusions="", size=1, model=model, backend="triton"):
        return (
            f"FUSEDLIB_FUSIONS={fusions} FUSEDLIB_BACKEND={backend} "
            f"VLLM_CACHE_ROOT={folder}/cache "
            f"{Path(sys.executable).with_name('vllm')} serve {model} --tensor-parallel-size {size} "
            "--host 127.0.0.1 --port {port} --max-model-len 256 --max-num-seqs 4 "
            "--max-num-batched-tokens 32 --kv-cache-memory-bytes 16777216 "
            "--dtype float32 --kernel-config.enable_jit_warmup false "
            f"--override-generation-config.max_new_tokens {TOKENS}"
        )

    return build


@contextmanager
def serving(command, log):
    server = Server("test", command, Secrets(), log=log)
    try:
        server.start()
        yield server
    finally:
        server.stop()


def greedy(server):
    replies = {}
    with server.watched() as client:
        for prompt in PROMPTS:
            client.complete([prompt], [], lambda _, text, key=prompt: replies.update({key: text}))
    return [replies[prompt].split() for prompt in PROMPTS]


def counts(folder):
    time.sleep(2)  # workers write their counts a few times a second
    return [json.loads(path.read_text()) for path in sorted(folder.glob("[0-9]*.json"))]


@pytest.mark.parametrize(
    ("size", "fusions", "per_step"),
    [
        (1, "all", {"rms_norm_quant": 4, "qk_norm_rope": 2}),
        (2, "rms_norm_quant,rope", {"rms_norm_quant": 4, "rope": 2}),
    ],
)
def test_every_worker_runs_our_kernels_and_greedy_tokens_do_not_change(
    command, tmp_path, size, fusions, per_step
):
    counted = f"FUSEDLIB_CALLS_DIR={tmp_path} "
    with serving(counted + command(size=size), tmp_path / "off.log") as off:
        expected = greedy(off)
    assert [len(reply) for reply in expected] == [TOKENS] * len(PROMPTS)
    assert len({token for reply in expected for token in reply}) > TOKENS
    assert counts(tmp_path) == []

    with serving(counted + command(fusions, size), tmp_path / "on.log") as on:
        warm = counts(tmp_path)
        assert greedy(on) == expected
        workers = counts(tmp_path)
    assert len(workers) == size
    for before, after in zip(warm, workers, strict=True):
        served = {name: after[name] - before[name] for name in after}
        assert served == {name: n * TOKENS * len(PROMPTS) for name, n in per_step.items()}


def test_two_ranks_decode_a_dense_and_a_moe_layer_as_vllms_prefill_does(command, tmp_path):
    model = write_tokenizer(write_config(tmp_path / "model", "glm4_moe"))
    launch = command("decode_layer", 2, model, backend="reference")  # the interpreter takes minutes
    flags = "--load-format dummy --enforce-eager --no-enable-prefix-caching -cc.custom_ops+=none"
    log, replies = tmp_path / "on.log", []
    with (
        serving(f"FUSEDLIB_RANDOM_WEIGHTS=1 {launch} {flags}", log) as on,
        on.watched() as client,
    ):
        client.complete(PROMPTS[:1], [], lambda _, text: replies.append(text.split()))
        longer = " ".join([PROMPTS[0], *replies[0][:8]])
        client.complete([longer], [], lambda _, text: replies.append(text.split()))
    assert replies[1][:8] == replies[0][8:]
    assert len(set(replies[0])) > TOKENS / 2
    taken = ["attention block: fused 2", "MLP block: fused 1", "MoE block: fused 1"]
    assert [log.read_text().count(line) for line in [*taken, "the chain matches"]] == [2] * 4


def measure(model, options):
    """The exit status and the run of `fusedlib measure` in vLLM."""
    out = model.with_name("run.json")
    settings = {"enforce_eager": True, "kernel_config": {"enable_jit_warmup": False}}
    settings |= {"block_size": 32, "max_num_batched_tokens": 256}
    settings |= {"compilation_config": {"custom_ops": ["none"]}}
    words = (
        f"measure decode_layer --engine vllm --model {model} --out {out} --context 40 --rounds 1 "
        f"{options} --engine-args"
    )
    done = subprocess.run(
        [sys.executable, "-m", "fusedlib", *words.split(), json.dumps(settings)],
        capture_output=True, text=True,
    )  # fmt: skip
    assert out.exists(), done.stderr
    return done.returncode, load_run(out)


@pytest.mark.parametrize(
    ("family", "fields"),
    [("qwen3_5_moe_text", {}), ("gpt_oss", {"quantization_config": {"quant_method": "mxfp4"}})],
)
def test_measure_times_verify_steps_whose_drafts_reach_more_experts(tmp_path, family, fields):
    model = write_config(tmp_path / "tiny", family, **fields)
    status, run = measure(model, "--parts step --batches 1 --drafts 3")
    assert (status, run.skipped) == (0, {})
    ((step,), subject) = run.served[0].steps, run.served[0].subject
    assert subject.model.startswith("tiny (verifying 4 tokens")
    assert 3 < step.experts <= 8  # one token has two


def test_measure_records_each_part_of_a_checkpoint_in_the_transformers_back_end(tmp_path):
    model = write_tokenizer(write_config(tmp_path / "tiny", "llama"))
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model)).save_pretrained(model)
    status, run = measure(model, "--batches 2x30-60 --skewed 1 --logit-prompts 2 --logit-tokens 3")
    assert status == 1
    assert run.skipped == {"step 1x40 skewed": "the model has no router to skew"}
    (served,), (logits,) = run.served, run.logits
    (step,) = served.steps
    assert (step.batch, step.context, step.lengths) == (2, 45, (30, 60))
    assert step.us.keys() == served.ttft_ms.keys() == {"off", "on", "off_again"}
    layer = 128 * (256 + 128 + 512 + 256) + (256 + 128 + 512 + 128) + 2 * 128  # and biases, norms
    assert step.bytes == 2 * (2 * layer + VOCAB * 128 + 90 * 2 * 2 * 64)
    assert (logits.tokens, logits.context) == (6, 254)
    assert 0 < max(logits.on.mean_kl + logits.control.mean_kl) < 1e-4
    assert Summary([run]).to_json()["served"] is None  # a CPU's times are no speed


def test_a_whole_study_counts_the_kernels_and_claims_no_speed(command, tmp_path):
    out = tmp_path / "run.json"
    compare_servers(
        command(), command("all"), out=out, together=True, wiring_only=True, scale=0.008,
        prompts=3, rounds=2, vocab=VOCAB,
    )  # fmt: skip
    run = load_run(out)
    (study,) = run.serving
    assert [len(study.runs[arm]) for arm in ("off", "on")] == [2, 2]
    assert set(study.subject.kernel_calls) == {"rms_norm_quant", "qk_norm_rope"}
    assert all(study.subject.kernel_calls.values())
    assert run.environment.interpreted
    assert not any(model.speed for model in Summary([run]).models)


def test_a_fusion_that_the_model_has_no_place_for_stops_the_start_up(command, tmp_path):
    log = tmp_path / "on.log"
    with pytest.raises(FusedlibError, match="exited"), serving(command("grouped_topk"), log):
        pass
    assert "cannot hook grouped_topk: the model has no such layer" in log.read_text()
