"""Pretrained models by hub name or folder, in 16-bit or FP8 safetensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    GenerationConfig,
)

from fusedlib.errors import FusedlibError, InputError, Unavailable
from fusedlib.models import model_names
from fusedlib.models.quantization import quantization
from fusedlib.reference.weights import Scaling, Weight, scales_shape

_REPLACED = tuple(f".{of}_scale" for of in ("input", "output", "activation", "q", "k", "v", "kv"))
"""Static scales of activations, where the engine's are dynamic, and of a cache that is 16-bit."""
_GENERATION = "generation_config.json"


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Turn the loaders' failures into one error that names the model."""
    try:
        yield
    except FusedlibError:
        raise
    except (OSError, ValueError, RuntimeError, StrictDataclassError, SafetensorError) as error:
        if Path(name).is_dir() or not isinstance(error, OSError):
            raise InputError(f"model: {name} cannot be loaded: {error}") from None
        raise Unavailable(
            f"model: {name} is no folder, none of {', '.join(model_names())}, "
            f"and cannot be downloaded: {error}"
        ) from None


def load_config(name: str) -> Any:
    with loading(name):
        return AutoConfig.from_pretrained(name, trust_remote_code=False)


def stored_quant(config: Any) -> str | None:
    """The activation format that suits the checkpoint's FP8 weights; None if it has none."""
    fields = config.to_dict()
    if not (stored := quantization(fields, "model")):
        return None
    if stored.format != "fp8":
        raise InputError(
            f"model: its {stored.method} weights are not FP8; use a 16-bit or FP8 checkpoint"
        )
    if not stored.scaling:
        raise InputError("model: its FP8 scales are not per tensor, channel or 128 x 128 block")
    if fields["quantization_config"].get("transform_config"):
        raise InputError("model: its transform_config rotates activations, and the engine does not")
    return "fp8_per_group" if stored.scaling == "block" else "fp8_per_token"


def check_unchanged(model: Any) -> None:
    """Refuse a model in memory whose tensors, modules or RoPE are not what its config gives."""
    with torch.device("meta"):
        plain = AutoModelForCausalLM.from_config(model.config)
    sizes = {key: tensor.shape for key, tensor in plain.state_dict().items()}
    kinds = {key: type(module) for key, module in plain.named_modules()}
    changed = [
        k for k, x in model.state_dict().items() if x.shape != sizes.get(k) or x.itemsize == 1
    ]
    changed += [k for k, module in model.named_modules() if k and type(module) is not kinds.get(k)]
    if changed:
        raise InputError(
            f"model: the engine would misread or ignore its {changed[0]}. "
            "Pass a plain causal language model, or the folder of an FP8 checkpoint"
        )
    rotary = model.model.rotary_emb
    built, stated = rotary.original_inv_freq, type(rotary)(model.config).original_inv_freq
    if not built.is_meta and not (
        built.shape == stated.shape
        and torch.allclose(built.to(stated), stated, 2**-7, 2**-24)  # it may be cast to 16 bits
    ):
        raise InputError("model: its RoPE was built from other values than its config now has")


def load_model(name: str, config: Any, dtype: torch.dtype) -> tuple[Any, dict[nn.Module, Weight]]:
    """The unquantised transformers model, and the FP8 codes that its linear layers came from."""
    architecture = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    options = {"config": config, "dtype": dtype, "output_loading_info": True}
    options["ignore_mismatched_sizes"] = True  # so that the report names them
    codes: dict[str, Weight] = {}
    with loading(name):
        if quant := stored_quant(config):
            folder = _folder(name)
            state, codes = _read_fp8(name, folder, quant == "fp8_per_group", dtype)
            if (folder / _GENERATION).exists():
                options["generation_config"] = GenerationConfig.from_pretrained(folder)
            del config.quantization_config
            model, report = architecture.from_pretrained(None, state_dict=state, **options)
        else:
            model, report = architecture.from_pretrained(name, use_safetensors=True, **options)
    if misshapen := report["mismatched_keys"]:
        key, found, wanted = min(misshapen)
        raise InputError(
            f"model: {name} holds {key} as {list(found)}, but its config.json gives {list(wanted)}"
        )
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"model: {name} lacks {len(missing)} weights, such as {missing[0]}")
    if unused := sorted(report["unexpected_keys"]):
        raise InputError(
            f"model: {name} holds {len(unused)} tensors that its config.json does not account for, "
            f"such as {unused[0]}"
        )
    return model, {module: codes[path] for path, module in model.named_modules() if path in codes}


def _folder(name: str) -> Path:
    if Path(name).is_dir():
        return Path(name)
    return Path(snapshot_download(name, allow_patterns=["*.safetensors", _GENERATION]))


def _read_fp8(
    name: str, folder: Path, blockwise: bool, dtype: torch.dtype
) -> tuple[dict[str, torch.Tensor], dict[str, Weight]]:
    """transformers' own FP8 loaders need further packages, and drop the codes on a CPU."""
    state: dict[str, torch.Tensor] = {}
    codes = {}
    for file in sorted(folder.glob("*.safetensors")):
        tensors = load_file(file)
        if twice := state.keys() & tensors.keys():
            raise InputError(f"model: {min(twice)} is in {file.name} and in another file of {name}")
        state |= tensors
    scaling: Scaling = "block" if blockwise else "channel"
    for key in [key for key, tensor in state.items() if tensor.dtype == torch.float8_e4m3fn]:
        scales = state.pop(
            f"{key}_scale_inv" if f"{key}_scale_inv" in state else f"{key}_scale", None
        )
        if scales is None or not scales.is_floating_point():
            raise InputError(f"model: {name} has no float scale for the FP8 weight {key}")
        shape = scales_shape(state[key].shape, scaling)
        if not blockwise and scales.numel() in (1, len(state[key])):
            scales = scales.reshape(-1, 1).expand(len(state[key]), 1)
        if scales.shape != shape:
            raise InputError(f"model: {key} has scales {list(scales.shape)}, not {list(shape)}")
        weight = Weight(state[key], scales.float(), scaling)
        codes[key.removesuffix(".weight")], state[key] = weight, weight.dequantize(dtype)
    return {key: value for key, value in state.items() if not key.endswith(_REPLACED)}, codes
