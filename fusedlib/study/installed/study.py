"""One model in one start of vLLM: its settings, and each part's records."""

import sys
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from statistics import median
from typing import Any

import torch
import vllm
from tqdm.auto import tqdm
from transformers import AutoTokenizer

from fusedlib.engine.checkpoint import load_config
from fusedlib.engine.shapes import cut
from fusedlib.errors import InputError, Unavailable
from fusedlib.evidence.fingerprint import built_in_hashes, executed
from fusedlib.evidence.model_records import DECODE_LAYER, STANDALONE, Logits, Scores, Subject
from fusedlib.evidence.run import Run
from fusedlib.evidence.served_records import Served, verifying
from fusedlib.models import Model
from fusedlib.ops import calls
from fusedlib.paths import DATA
from fusedlib.plugins.rules import LIMIT, batch_limit, check_model
from fusedlib.plugins.switches import Switches
from fusedlib.plugins.vllm.decode import needs_triton_experts
from fusedlib.study.benchmarks.timing import copy_bandwidth
from fusedlib.study.gpu_lock import gpu_turn
from fusedlib.study.installed import accuracy, speed
from fusedlib.study.installed.arms import Arms
from fusedlib.study.installed.options import EngineOptions, Load
from fusedlib.study.models.gsm8k import MAX_NEW_TOKENS

_BLOCK = 64
"""The largest cache block that vLLM chooses by itself, in tokens."""


class VllmStudy:
    """Adds to `run`. Call `start`, `switch_on`, then any of the parts."""

    arms: Arms

    def __init__(self, run: Run, parts: list[str], options: EngineOptions, scratch: Path) -> None:
        self.run, self.parts, self.options = run, parts, options
        fusions = list(STANDALONE) if run.fusion == "all" else [run.fusion]
        self.switches = Switches(fusions, options.backend, strict=run.fusion != "all")
        known = DATA / "models" / options.model
        self.path = (
            str(known) if known.parent.name == "models" and known.is_dir() else options.model
        )
        folder = Path(self.path)
        self.pretrained = not folder.is_dir() or any(folder.glob("*.safetensors"))
        self.config, self.cuts = cut(
            load_config(self.path), options.layers, options.tensor_parallel
        )
        self.text = self.config.get_text_config()
        self.model = Model(self.config.to_dict())
        self.notes = list(self.cuts.values())
        if self.cuts:
            if self.pretrained:
                raise InputError("layers and tensor_parallel cut only a model with random weights")
            self.config.save_pretrained(scratch)
            self.path = str(scratch)
        if "gsm8k" in parts and not self.pretrained:
            raise InputError(f"gsm8k needs pretrained weights, and {options.model} has none")
        if options.drafts and parts != ["step"]:
            raise InputError("drafts: only the part step can be measured with random drafts")
        longest = max(load.longest for load in options.loads) + options.steps // 2
        if "step" in parts and longest > self.text.max_position_embeddings:
            raise InputError(
                f"batches: the timed steps reach position {longest:,}, and {options.model} ends at "
                f"{self.text.max_position_embeddings:,}"
            )
        self.limit = LIMIT
        """The largest batch in which accuracy is measured."""
        if run.fusion == DECODE_LAYER:
            check_model(self.config, float16=False)
            self.limit = min(LIMIT, batch_limit(self.model.experts, self.model.top_k))
        self.logit_batches = accuracy.logit_batches(options.logit_prompts, self.limit)
        self.name = (folder.resolve().name if folder.is_dir() else options.model) + self._changes()
        self.logit_tokens = options.logit_tokens or (320 if self.pretrained else 32)
        self.off_answers: list[Any] = []
        self._exact: list[torch.Tensor] = []

    def _changes(self) -> str:
        """A model that is cut or set up otherwise must not pass for the whole one."""
        options = self.options
        changes = [f"{options.layers} layers"] * bool(options.layers)
        changes += [f"one rank of {options.tensor_parallel}"] * (options.tensor_parallel > 1)
        changes += [verifying(options.drafts + 1)] * bool(options.drafts)
        changes += [f"{name}={value}" for name, value in options.engine_args.items()]
        return f" ({', '.join(changes)})" * bool(changes)

    def _loads(self) -> list[Load]:
        """Each batch that will decode, with its contexts at their longest."""
        options, loads = self.options, []
        if "step" in self.parts:
            more = options.steps // 2 + speed.SPARE_STEPS
            timed = [*options.loads, Load(1, options.context, options.context)]
            loads += [Load(load.batch, load.shortest + more, load.longest + more) for load in timed]
        if "logits" in self.parts:
            more = self.logit_tokens + 2
            loads += [
                Load(batch, more, accuracy.LONGEST_PROMPT + more) for batch in self.logit_batches
            ]
        if "gsm8k" in self.parts:
            longest = accuracy.LONGEST_PROMPT + MAX_NEW_TOKENS
            loads += [Load(batch, longest, longest) for batch in range(1, self.limit + 1)]
        return loads

    def start(self) -> None:
        """Stock defaults, but for a cache and limits just large enough to share the GPU."""
        loads = self._loads()
        tokens = max(sum(load.contexts) + _BLOCK * load.batch for load in loads)
        drafts, most = self.options.drafts, max(load.batch for load in loads)
        # A window frees nothing during a prefill, and the prefix cache keeps a further state.
        per_token = speed.cache_bytes(self.model, 1, 1) - speed.cache_bytes(self.model, 0, 1)
        states = speed.cache_bytes(self.model, 0, 2 + drafts) if self.model.delta else 0
        settings: dict[str, Any] = {
            "max_model_len": min(tokens, self.text.max_position_embeddings),
            "max_num_seqs": -(-most // 16) * 16,  # a graph's size
            "kv_cache_memory_bytes": per_token * (tokens + 4 * _BLOCK) + (most + 1) * states,
        }
        if drafts:
            settings["speculative_config"] = {"method": "ngram", "num_speculative_tokens": drafts}
        if not self.pretrained:
            settings |= {"load_format": "dummy", "skip_tokenizer_init": True}
        if self.model.experts and needs_triton_experts(self.config, "auto"):
            settings["moe_backend"] = "triton"
        if self.model.delta and torch.cuda.is_available():  # FlashInfer's takes minutes to build
            settings["additional_config"] = {"gdn_prefill_backend": "triton"}
        settings |= self.options.engine_args
        self.notes.append("vLLM's settings: " + ", ".join(f"{k}={v}" for k, v in settings.items()))
        unused = {"gpu_memory_utilization": 0.01, "disable_log_stats": True}
        with gpu_turn(timed=False):
            self.arms = Arms(self.path, unused | settings | {"seed": self.options.seed})
        if drafts:
            self.arms.draft_at_random()
        self.run.environment.versions["vllm"] = vllm.__version__

    @gpu_turn(timed=False)
    def check(self) -> None:
        self.arms.check(self.switches)

    def switch_on(self) -> None:
        arms, before = self.arms, calls.copy()
        with gpu_turn(timed=False):
            arms.switch_on(self.switches, {load.batch for load in self._loads()})
        print(arms.log, file=sys.stderr)
        ran = calls - before
        launches = self.switches.launches(ran)
        subject = Subject(
            self.name, self.pretrained, list(launches), launches,
            self.notes + arms.log.splitlines(), failure=arms.failure, baseline="server",
            cuts=self.cuts,
        )  # fmt: skip
        self.run.served.append(Served(f"vllm {vllm.__version__}", subject, memory=arms.memory))
        self.run.kernel_hashes.update(built_in_hashes(["vllm", *launches, *executed(ran)]))

    @property
    def served(self) -> Served:
        return self.run.served[0]

    def _record(self, **fields: Any) -> None:
        self.run.served[0] = replace(self.served, **fields)

    @property
    def _subject(self) -> Subject:
        """Accuracy is filed by model, where the embedded engine's must not replace vLLM's."""
        return replace(self.served.subject, model=f"{self.name} in {self.served.engine}")

    def step(self, load: Load) -> None:
        self.served.steps.append(step := speed.time_load(self.arms, self.model, load, self.options))
        off, on = (median(step.us[arm]) for arm in ("off", "on"))
        tqdm.write(f"{self.name} {load}: {off:.0f} us off, {on:.0f} us on", sys.stderr)

    def baseline(self) -> None:
        """What the floor and the off arm rest on."""
        if torch.cuda.is_available():
            with gpu_turn(timed=False):
                copy_bandwidth(1)  # compiles
            with gpu_turn(timed=True):
                self._record(copy_bytes_per_us=copy_bandwidth(5))
        self._record(tuned_moe=speed.tuned_moe(self.arms))

    def first_token(self) -> None:
        ms = speed.time_first_token(self.arms, self.options)
        self._record(ttft_ms=ms, ttft_tokens=self.options.context)

    def trace(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for arm in ("off", "on"):
            path = folder / f"{Path(self.options.model).name}.{self.run.fusion}.{arm}.json.gz"
            self.served.timeline[arm] = speed.trace(self.arms, arm, self.options, path)

    @cached_property
    def _texts(self) -> list[list[int]]:
        tokenizer = AutoTokenizer.from_pretrained(self.path) if self.pretrained else None
        return accuracy.texts(self.text, self.logit_batches, self.logit_tokens, tokenizer)

    @gpu_turn(timed=False)
    def float32(self) -> None:
        """Call it before `start`. A quantised checkpoint has no float32 form to compare with."""
        if self.pretrained and not getattr(self.config, "quantization_config", None):
            self._exact = list(accuracy.float32_logits(self.path, self._texts, self.logit_tokens))

    @gpu_turn(timed=False)
    def logits(self) -> None:
        arms, tokens, texts, exact = self.arms, self.logit_tokens, self._texts, self._exact
        off, on = (
            accuracy.decode_logits(arms, arm, texts, self.logit_batches, tokens)
            for arm in ("off", "on")
        )
        self._record(logits=accuracy.distance(off, on))
        if exact:
            found = Logits(
                self._subject, tokens * len(texts), accuracy.distance(exact, on),
                accuracy.distance(exact, off), "stock vLLM", "transformers in float32",
                context=max(map(len, texts)) - 1,
            )  # fmt: skip
            self.run.logits.append(found)

    @gpu_turn(timed=False)
    def gsm8k_off(self) -> None:
        self.off_answers = accuracy.answers(self.arms, "off", self.options.problems, self.limit)

    @gpu_turn(timed=False)
    def gsm8k_on(self) -> None:
        if not self.off_answers:
            raise Unavailable("the off arm gave no answers")
        on = accuracy.answers(self.arms, "on", self.options.problems, self.limit)
        self.run.scores.append(Scores(self._subject, self.off_answers, on))
