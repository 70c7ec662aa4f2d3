"""How a checkpoint stores its linear layers, from the config's quantization_config."""

import fnmatch
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from fusedlib.errors import InputError

BLOCK = [128, 128]


class Quantization(NamedTuple):
    method: str
    format: str
    """fp8, mxfp4, int4 and so on."""
    scaling: str | None
    """tensor, channel or block (128 x 128) for the FP8 layouts that `fl.Weight` holds."""
    itemsize: float
    """Bytes a weight, with its share of the scales."""
    skipped: re.Pattern[str] | None
    """The linear layers that it leaves. None if the recipe lists those that it takes instead."""

    def covers(self, module: str) -> bool:
        if self.skipped is None:
            raise InputError("quantization_config: fusedlib reads no other targets than Linear")
        return not self.skipped.match(module)


def quantization(config: Mapping[str, Any], source: str) -> Quantization | None:
    """None for a model whose weights are all in its dtype."""
    text = config.get("text_config")
    inner = text.get("quantization_config") if isinstance(text, Mapping) else None
    if not (recipe := config.get("quantization_config") or inner):
        return None
    try:
        method = recipe.get("quant_method")
        method = str(getattr(method, "value", method))  # an enum, in a model in memory
        return Quantization(method, *_storage(method, recipe), _skipped(recipe))
    except (AttributeError, KeyError, TypeError, ValueError, ZeroDivisionError, re.error) as error:
        raise InputError(f"{source}: its quantization_config cannot be read: {error}") from None


def _storage(method: str, recipe: Mapping[str, Any]) -> tuple[str, str | None, float]:
    match method, recipe.get("quant_algo"):
        case "fp8", _:
            block = recipe.get("weight_block_size")
            return _fp8("block" if block else "tensor", block)
        case "modelopt", "FP8":
            return _fp8("tensor", None)
        case "modelopt", "NVFP4":
            return "nvfp4", None, 1 / 2 + 1 / 16
        case "mxfp4", _:
            return "mxfp4", None, 1 / 2 + 1 / 32
        case "awq" | "gptq", _:
            return _grouped("int", recipe.get("bits", 4), recipe.get("group_size", 128))
        case "compressed-tensors", _:
            schemes = [group["weights"] for group in recipe["config_groups"].values()]
            if not schemes or schemes.count(schemes[0]) < len(schemes):
                raise ValueError("its weights must all have one format")
            kind, bits, strategy = (schemes[0][key] for key in ("type", "num_bits", "strategy"))
            if (kind, bits) == ("float", 8) and strategy in ("tensor", "channel", "block"):
                return _fp8(strategy, schemes[0].get("block_structure"))
            return _grouped("fp" if kind == "float" else kind, bits, schemes[0].get("group_size"))
    raise ValueError(f"fusedlib does not know the layout of {method} weights")


def _fp8(scaling: str, block: list[int] | None) -> tuple[str, str | None, float]:
    if scaling != "block" or block is None:
        return "fp8", scaling, 1
    rows, columns = block
    return "fp8", scaling if [rows, columns] == BLOCK else None, 1 + 4 / (rows * columns)


def _grouped(kind: str, bits: int, group: int | None) -> tuple[str, None, float]:
    return f"{kind}{bits}", None, bits / 8 + (2 / group if group and group > 0 else 0)


def _skipped(recipe: Mapping[str, Any]) -> re.Pattern[str] | None:
    """An entry is a regular expression after "re:", or a glob for a run of a name's parts."""
    groups = (recipe.get("config_groups") or {}).values()
    if groups and all("Linear" not in group.get("targets", ["Linear"]) for group in groups):
        return None
    keys = ("modules_to_not_convert", "ignore", "ignored_layers", "exclude_modules")
    entries = (e.replace("language_model.", "") for key in keys for e in recipe.get(key) or ())
    parts = [
        entry[3:] if entry.startswith("re:") else rf"(.*\.)?{fnmatch.translate(entry)[:-2]}(\.|$)"
        for entry in entries
    ]
    return re.compile("|".join(parts) or "$^")
