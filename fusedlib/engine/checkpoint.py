"""Pretrained models by hub name or folder, in 16-bit or FP8 safetensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

from fusedlib.engine.shapes import model_names
from fusedlib.errors import FusedlibError, InputError, Unavailable
from fusedlib.reference.formats import BLOCK
from fusedlib.reference.weights import Weight


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Turn the loaders' failures into one error that names the model."""
    try:
        yield
    except FusedlibError:
        raise
    except (OSError, ValueError, HFValidationError, SafetensorError) as error:
        if Path(name).is_dir():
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
    recipe = getattr(config, "quantization_config", None)
    if not recipe:
        return None
    method = recipe.get("quant_method")
    schemes = [group.get("weights") or {} for group in recipe.get("config_groups", {}).values()]
    eight_bit_floats = all((s.get("type"), s.get("num_bits")) == ("float", 8) for s in schemes)
    if method not in ("fp8", "compressed-tensors") or not eight_bit_floats:
        raise InputError(f"model: its {method} weights are not FP8; use a 16-bit or FP8 checkpoint")
    blocks = [recipe.get("weight_block_size"), *(s.get("block_structure") for s in schemes)]
    if any(block and list(block) != [BLOCK, BLOCK] for block in blocks):
        raise InputError(f"model: its FP8 blocks are not {BLOCK} x {BLOCK}")
    return "fp8_per_group" if any(blocks) else "fp8_per_token"


def load_model(name: str, config: Any, dtype: torch.dtype) -> tuple[Any, dict[nn.Module, Weight]]:
    """The unquantised transformers model, and the FP8 codes that its linear layers came from."""
    architecture = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    options = {"config": config, "dtype": dtype, "output_loading_info": True}
    codes: dict[str, Weight] = {}
    with loading(name):
        if quant := stored_quant(config):
            state, codes = _read_fp8(name, quant == "fp8_per_group", dtype)
            del config.quantization_config
            model, report = architecture.from_pretrained(None, state_dict=state, **options)
        else:
            model, report = architecture.from_pretrained(name, use_safetensors=True, **options)
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"model: {name} lacks {len(missing)} weights, such as {missing[0]}")
    return model, {module: codes[path] for path, module in model.named_modules() if path in codes}


def _read_fp8(
    name: str, blockwise: bool, dtype: torch.dtype
) -> tuple[dict[str, torch.Tensor], dict[str, Weight]]:
    """transformers' own FP8 loaders need further packages, and drop the codes on a CPU."""
    local = Path(name).is_dir()
    folder = Path(name if local else snapshot_download(name, allow_patterns="*.safetensors"))
    state: dict[str, torch.Tensor] = {}
    codes = {}
    for file in folder.glob("*.safetensors"):
        state |= load_file(file)
    for key in [key for key, tensor in state.items() if tensor.dtype == torch.float8_e4m3fn]:
        scales = state.pop(f"{key}_scale_inv", state.pop(f"{key}_scale", None))
        if scales is None:
            raise InputError(f"model: {name} has no scale for the FP8 weight {key}")
        if not blockwise:
            scales = scales.reshape(-1, 1).expand(len(state[key]), 1)
        weight = Weight(state[key], scales.float(), "block" if blockwise else "channel")
        codes[key.removesuffix(".weight")], state[key] = weight, weight.dequantize(dtype)
    return {key: value for key, value in state.items() if not key.endswith("_scale")}, codes
