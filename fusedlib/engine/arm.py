"""A model with some fusions switched on: its logits, its generations and its serving times."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedlib.arguments import check_choice
from fusedlib.engine.cache import ATTENTIONS, Batch, has_flash
from fusedlib.engine.loaded import LoadedModel, check_positive
from fusedlib.engine.ops import GLUE, Ops, check_names, counting
from fusedlib.engine.runner import Runner
from fusedlib.engine.scheduler import Reply, Scheduler
from fusedlib.engine.switches import LayerSwitches
from fusedlib.errors import InputError
from fusedlib.evidence.model_records import DECODE_LAYER, Subject
from fusedlib.evidence.workload import Request
from fusedlib.peers import vllm
from fusedlib.reference.formats import round_up


class Engine(LoadedModel):
    """A model with loaded or random weights. `arm` runs it with chosen fusions on."""

    def arm(
        self, ops: Ops | None = None, *, best_peers: bool = False, attention: str = "triton"
    ) -> "Arm":
        """The model with each fusion in `ops` done by its callable; with none, the off arm.

        `best_peers` makes the rest the fastest mix of Inductor's kernels and vLLM's. On a GPU,
        a decode step's `attention` is "triton", which is `decode_attention`, or PyTorch's "flash".
        """
        return Arm(self, ops or {}, best_peers, attention)


class Arm:
    """Made by `Engine.arm`. Arms share one cache, so only one may run at a time."""

    def __init__(self, engine: Engine, ops: Ops, best_peers: bool, attention: str) -> None:
        check_names(ops)
        check_choice("attention", attention, ATTENTIONS)
        rotating = ops.keys() & {"rope", "qk_norm_rope"}
        if rotating and ("rope_cache" in ops or best_peers):
            other = "rope_cache" if "rope_cache" in ops else "the best mix of peers"
            raise InputError(f"{min(rotating)} matched no layer: {other} does every rotation")
        if {"rope", "qk_norm_rope"} <= ops.keys() and "qk_norm_rope" in engine.fusions:
            raise InputError("rope matched no layer: qk_norm_rope already does every rotation")
        self.engine, self.attention = engine, attention
        self.launches: Counter[str] = Counter()
        self.switches = LayerSwitches(counting(ops, self.launches), best_peers)
        self._optional = GLUE if DECODE_LAYER in ops else ()
        asked = [fusion for fusion in ops if fusion not in self._optional]
        self._notes = [note for fusion in asked for note in self._left_unfused(fusion)]
        if best_peers:
            used = engine.quant == "fp8_per_token" and vllm.available()
            large = "vLLM's SiLU-mul + quant for large batches" if used else "no vLLM"
            self._notes.append(f"Peers between the GEMMs: Inductor, and {large}.")
        self._attention_used = ""
        if has_flash(engine.device, engine.decoder.embedding.dtype):
            ours = attention == "triton" and engine.decoder.layers[0].attention.cache.suits_triton
            name = "fusedlib's Triton kernel" if ours else "PyTorch's FlashAttention"
            self._attention_used = "triton" if ours else "flash"
            self._notes.append(f"Decode attention: {name}.")
        self.runner = Runner(
            engine.decoder, self.switches, attention, self.launches, engine.row_multiple,
            engine.graphed,
        )  # fmt: skip

    def subject(self) -> Subject:
        """The model, and the kernel launches of this arm so far."""
        engine, launches = self.engine, self.launches
        fusions = [f for f in self.switches.ops if launches[f] or f not in self._optional]
        calls = {fusion: launches[fusion] for fusion in fusions}
        return Subject(
            engine.name, engine.pretrained, fusions, calls, engine.notes + self._notes,
            baseline="best_peers" if self.switches.best_peers else "unfused",
            attention=self._attention_used, cuts=engine.cuts,
        )  # fmt: skip

    def warm_up(self) -> None:
        """Compile and capture whatever serving will need."""
        self.runner.warm_up(self.engine.chunk)

    def logits(self, token_ids: Sequence[int], start: int = 0) -> Tensor:
        """Float32 logits [len - start, vocabulary] after each token from `start` on.

        Earlier tokens take the unfused path, which spares an interpreted kernel a long prompt.
        With "decode_layer" on, the others go one by one through the decode step.
        """
        self._check_prompt(token_ids, "token_ids")
        if not 0 <= start < len(token_ids):
            raise InputError(f"start must lie within the {len(token_ids)} tokens, not at {start}")
        decoder = self.engine.decoder
        self._feed(token_ids[:start], 0, LayerSwitches({}), decode=False)
        decode = DECODE_LAYER in self.switches.ops
        hidden = torch.cat(self._feed(token_ids[start:], start, self.switches, decode))
        return decoder.scores(hidden).float() / decoder.logit_divisor

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        max_new_tokens: int,
        stop: Callable[[list[int]], bool] | None = None,
        done: Callable[[int, list[int]], object] | None = None,
    ) -> list[list[int]]:
        """Greedy continuations. Each ends at the limit, or once `stop(its new tokens)` is true.

        `done(index, tokens)` is called as each one ends.
        """
        check_positive(max_new_tokens=max_new_tokens)
        requests = [Request(prompt, max_new_tokens) for prompt in prompts]
        return [reply.tokens for reply in self.scheduler(requests, stop=stop, done=done).run()]

    def serve(self, requests: Sequence[Request], concurrency: int | None = None) -> list[Reply]:
        """Serve timed requests, at most `concurrency` at once. Every prompt is computed in full."""
        check_positive(concurrency=concurrency)
        return self.scheduler(requests, concurrency=concurrency).run()

    def scheduler(self, requests: Sequence[Request], **options: Any) -> Scheduler:
        """Check every request and warm up, then start the clock."""
        engine = self.engine
        for index, request in enumerate(requests):
            name, prompt = f"request {index}", len(request.prompt)
            self._check_prompt(request.prompt, name)
            check_positive(**{f"{name}: output_len": request.output_len})
            if not 0 <= request.arrival < math.inf:
                raise InputError(f"{name}: arrival must be 0 or later, not {request.arrival}")
            if prompt + request.output_len > engine.context:
                raise InputError(
                    f"{name}: the cache would be full: {prompt} prompt and {request.output_len} "
                    f"new tokens pass a slot's context of {engine.context}; raise context"
                )
        self.warm_up()
        return Scheduler(self.runner, requests, slots=engine.slots, chunk=engine.chunk, **options)

    def _check_prompt(self, tokens: Sequence[int], name: str) -> None:
        context, vocabulary = self.engine.context, self.engine.vocab_size
        if isinstance(tokens, str) or not len(tokens):
            raise InputError(f"{name}: the prompt must be one or more token ids")
        if len(tokens) > context:
            raise InputError(
                f"{name}: the prompt has {len(tokens)} tokens, more than the context of {context}"
            )
        if min(tokens) < 0 or max(tokens) >= vocabulary:
            raise InputError(f"{name}: a token id lies outside the vocabulary of {vocabulary}")

    def _feed(
        self, tokens: Sequence[int], start: int, switches: LayerSwitches, decode: bool
    ) -> list[Tensor]:
        """Run tokens through slot 0 with no graph, and return each step's hidden states."""
        engine, states = self.engine, []
        step = 1 if decode else engine.chunk
        for first in range(0, len(tokens), step):
            chunk = torch.as_tensor(tokens[first : first + step], device=engine.device)
            rows = torch.arange(round_up(len(chunk), engine.row_multiple), device=engine.device)
            idle = (rows > 0) & decode  # these rows pad a decode step, from the spare slot
            positions, slots = (rows + start + first) * ~idle, engine.slots * idle
            batch = Batch(positions, slots, engine.decoder.pages, decode, self.attention)
            padded = torch.nn.functional.pad(chunk, (0, len(rows) - len(chunk)))
            states.append(engine.decoder.hidden(padded, batch, switches)[: len(chunk)])
        return states

    def _left_unfused(self, fusion: str) -> list[str]:
        """A note for each reason that some layers keep the plain path; an error if all do."""
        layers = defaultdict(list)
        for index, layer in enumerate(self.engine.decoder.layers):
            for obstacle in layer.obstacles(fusion):
                layers[obstacle].append(index)
        if not layers.pop(None, None):
            reasons = "; ".join(map(str, layers))
            raise InputError(f"{fusion} matched no layer of {self.engine.name}: {reasons}")
        return [
            f"{fusion} keeps the plain path in {_spans(indices)}: {reason}."
            for reason, indices in layers.items()
        ]


def _spans(indices: list[int]) -> str:
    """[0, 1, 2, 5] as "layers 0 to 2, 5"."""
    firsts = [index for index in indices if index - 1 not in indices]
    lasts = [index for index in indices if index + 1 not in indices]
    spans = (f"{a}" if a == b else f"{a} to {b}" for a, b in zip(firsts, lasts, strict=True))
    return ("layers " if len(indices) > 1 else "layer ") + ", ".join(spans)
