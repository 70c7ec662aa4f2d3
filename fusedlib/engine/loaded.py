"""One model on one device: its weights and cache, shared by any number of arms."""

import gc
import math
import os
from functools import cached_property
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedConfig

from fusedlib.engine import checkpoint, shapes
from fusedlib.engine.cache import entry_shape, has_flash
from fusedlib.engine.decoder import Decoder, check_family, check_supported
from fusedlib.engine.runner import PREFILL_BUCKET
from fusedlib.engine.weights import SCALINGS, Weights, available_bytes
from fusedlib.errors import InputError, Unavailable
from fusedlib.evidence.model_records import STANDALONE
from fusedlib.reference.formats import round_up

_SMALLER = "use fewer slots, a shorter context, or random weights with layers or tensor_parallel"


def check_positive(**values: Any) -> None:
    for name, value in values.items():
        if value is not None and (not isinstance(value, int) or value < 1):
            raise InputError(f"{name} must be a positive integer, not {value!r}")


class LoadedModel:
    """Loads or seeds a model.

    `model` is a hub name, a folder or a transformers model; or, for random weights, a config or
    one of `model_names()`. `quant` is "fp8_per_token", "fp8_per_group", None for unquantised
    linear layers, or "auto": an FP8 checkpoint's own format, else per-token. The cache holds
    `slots` sequences of `context` tokens, and prompts enter it `chunk` tokens at a time.
    """

    def __init__(
        self,
        model: Any,
        *,
        quant: str | None = "auto",
        dtype: torch.dtype = torch.bfloat16,
        device: torch.device | str | None = None,
        slots: int = 8,
        context: int = 2048,
        chunk: int = 1024,
        layers: int | None = None,
        tensor_parallel: int = 1,
        seed: int = 0,
    ) -> None:
        check_positive(slots=slots, context=context, chunk=chunk)
        check_positive(layers=layers, tensor_parallel=tensor_parallel)
        if quant not in ("auto", None, *SCALINGS):
            raise InputError(
                f"quant must be auto, {', '.join(map(str, SCALINGS))} or None, not {quant!r}"
            )
        self.device = _check_device(device, dtype, chunk)
        self.slots, self.context, self.chunk = slots, context, chunk
        self.name, self.pretrained, config = _identify(model)
        check_family(config)
        stored_quant = checkpoint.stored_quant(config)
        self.quant = (stored_quant or "fp8_per_token") if quant == "auto" else quant
        on_gpu = self.device.type == "cuda"
        # The blockwise FP8 GEMM takes tokens four at a time.
        self.row_multiple = 4 if on_gpu and self.quant == "fp8_per_group" else 1
        slot_rows = round_up(context + self.row_multiple - 1, PREFILL_BUCKET if on_gpu else 1)
        check_supported(config, context, slot_rows)
        self.config, self.cuts = shapes.cut(config, layers, tensor_parallel)
        self.notes = list(self.cuts.values())
        if in_memory := isinstance(model, torch.nn.Module):
            checkpoint.check_unchanged(model)
        if self.cuts and (self.pretrained or in_memory):
            raise InputError("layers and tensor_parallel cut only models with random weights")
        self.vocab_size: int = self.config.vocab_size

        generator = torch.Generator(self.device).manual_seed(seed)
        weights = Weights(dtype, SCALINGS.get(self.quant), generator)

        if not in_memory:
            with torch.device("meta"):
                model = AutoModelForCausalLM.from_config(self.config)
        self._check_fit(model, weights, slots * slot_rows)
        if self.pretrained and not in_memory:
            model, stored = checkpoint.load_model(self.name, self.config, dtype)
            weights.stored = stored if self.quant == stored_quant else {}
        ends = model.generation_config.eos_token_id
        self.eos_ids: set[int] = {ends} if isinstance(ends, int) else set(ends or ())
        try:
            self.decoder = Decoder(model, weights, slots, slot_rows)
        except torch.OutOfMemoryError:
            raise Unavailable(f"{self.name} does not fit on {self.device}: {_SMALLER}") from None
        self.notes += self._arithmetic_notes(weights, stored_quant)
        obstacle = self._graph_obstacle(dtype)
        self.graphed = obstacle is None
        if obstacle and on_gpu:
            self.notes.append(f"No CUDA graphs, so times are mostly the host's: {obstacle}.")

    def suits(self, fusion: str) -> bool:
        return any(None in layer.obstacles(fusion) for layer in self.decoder.layers)

    @cached_property
    def fusions(self) -> list[str]:
        """The standalone fusions that can be on together in this model."""
        names = list(filter(self.suits, STANDALONE))
        return [name for name in names if name != "rope" or "qk_norm_rope" not in names]

    @cached_property
    def tokenizer(self) -> Any:
        if not self.pretrained:
            raise InputError(f"model: {self.name} has random weights and no tokenizer")
        with checkpoint.loading(self.name):
            return AutoTokenizer.from_pretrained(self.name, trust_remote_code=False)

    def _check_fit(self, model: Any, weights: Weights, rows: int) -> None:
        """Refuse before anything is downloaded or allocated."""
        entries = sum(math.prod(entry_shape(layer.self_attn)) for layer in model.model.layers)
        cache, parameters = rows * entries * weights.dtype.itemsize, weights.bytes_for(model)
        if cache + parameters > available_bytes(self.device):
            gc.collect()  # an earlier engine may be waiting to be freed
        if cache + parameters > (available := available_bytes(self.device)):
            raise Unavailable(
                f"{self.name} does not fit on {self.device}: "
                f"weights take {parameters / 1e9:.1f} GB and the cache {cache / 1e9:.1f} GB, "
                f"of {available / 1e9:.1f} GB; {_SMALLER}"
            )

    def _graph_obstacle(self, dtype: torch.dtype) -> str | None:
        """What makes a step read sizes on the host, which a CUDA graph cannot capture."""
        if not has_flash(self.device, dtype):
            return "attention needs 16 bits and an NVIDIA GPU from sm_80 on"
        grouped_gemm = dtype == torch.bfloat16 and torch.cuda.get_device_capability()[0] in (9, 10)
        if not grouped_gemm and any(layer.experts for layer in self.decoder.layers):
            return "experts need bfloat16 and sm_90 or sm_100"
        return None

    def _arithmetic_notes(self, weights: Weights, stored_quant: str | None) -> list[str]:
        dtype = str(weights.dtype).removeprefix("torch.")
        gemms = "".join(f", {count} by {gemm}" for gemm, count in weights.gemms.items())
        notes = [f"Linear layers: {self.quant or dtype}{gemms}."]
        if self.quant and any(layer.experts for layer in self.decoder.layers):
            notes.append(f"Routed experts run in {dtype}.")
        if self.pretrained and stored_quant:
            kept = self.quant == stored_quant
            fate = "kept, with dynamic activation scales" if kept else "converted"
            notes.append(f"The checkpoint's FP8 weights are {fate}.")
        return notes


def _identify(model: Any) -> tuple[str, bool, Any]:
    """The model's name, whether it is pretrained, and its config."""
    if isinstance(model, PreTrainedConfig):
        return model.name_or_path or model.model_type, False, model
    if isinstance(model, torch.nn.Module) and hasattr(model, "config"):
        config: Any = model.config
        return config.name_or_path or config.model_type, bool(config.name_or_path), config
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"model must be a name, a folder, a config or a model, not {model!r}")
    if model in shapes.model_names():
        return str(model), False, shapes.model_config(str(model))
    return str(model), True, checkpoint.load_config(str(model))


def _check_device(asked: torch.device | str | None, dtype: torch.dtype, chunk: int) -> torch.device:
    device = torch.device(asked or ("cuda" if torch.cuda.is_available() else "cpu"))
    if dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise InputError(f"dtype must be torch.bfloat16, float16 or float32, not {dtype!r}")
    if device.type == "cpu":
        return device
    if device.type != "cuda" or not torch.cuda.is_available():
        raise Unavailable(f"device: {device} is not available; the engine runs on cpu or cuda")
    if device.index not in (None, torch.cuda.current_device()):
        raise InputError(f"device: {device} is not current; call torch.cuda.set_device first")
    if chunk % PREFILL_BUCKET:
        raise InputError(f"chunk must be a multiple of {PREFILL_BUCKET} on a GPU, not {chunk}")
    return device
