"""Reading a Hugging Face config: one that fusedlib carries, a file, a folder or a hub name."""

import json
import os
from pathlib import Path
from typing import Any

from fusedlib.errors import InputError, Unavailable
from fusedlib.evidence.files import read_text
from fusedlib.paths import DATA

_FOLDER = DATA / "models"


def model_names() -> list[str]:
    """The models whose configs need no download."""
    return sorted(path.parent.name for path in _FOLDER.glob("*/config.json"))


def names_a_config(source: str) -> bool:
    """Whether to look for a config. A bare word that is no file is taken for a misspelling."""
    return _carried(source) is not None or is_local(source) or "/" in source


def is_local(source: str) -> bool:
    return source.endswith(".json") or os.path.lexists(_home(source))


def read_config(source: str) -> dict[str, Any]:
    """The fields of its config.json. ModelOpt may keep the quantisation in a file beside it."""
    local = _carried(source) or _local(source)
    file = local or _download(source, "config.json")
    fields, beside = _read_fields(file), file.with_name("hf_quant_config.json")
    if file.name != "config.json" or fields.get("quantization_config"):
        return fields
    if not local:
        beside = _download(source, beside.name, absent=beside)
    if beside.exists():
        recipe = _read_fields(beside).get("quantization")
        recipe = recipe if isinstance(recipe, dict) else {}
        fields["quantization_config"] = {"quant_method": "modelopt", **recipe}
    return fields


def _read_fields(file: Path) -> dict[str, Any]:
    try:
        fields = json.loads(read_text(file))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{file}: not JSON: {error}") from None
    if not isinstance(fields, dict):
        raise InputError(f"{file}: a config is a JSON object, not a {type(fields).__name__}")
    return fields


def _carried(source: str) -> Path | None:
    found = (name for name in model_names() if name.lower() == source.lower())
    return next((_FOLDER / name / "config.json" for name in found), None)


def _local(source: str) -> Path | None:
    if not is_local(source):
        return None
    path = _home(source)
    return path / "config.json" if path.is_dir() else path


def _download(source: str, name: str, absent: Path | None = None) -> Path:
    """`absent` is the answer for an optional file that the hub, or offline its cache, lacks."""
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(source, name))
    except errors.HFValidationError:
        raise InputError(f"{source}: no such file or folder") from None
    except (errors.EntryNotFoundError, errors.HfHubHTTPError) as error:
        if absent and isinstance(error, errors.EntryNotFoundError):
            return absent
        cause = " ".join(str(error).split())
        raise Unavailable(
            f"{source} is no file or folder, and its {name} cannot be downloaded: {cause}"
        ) from None


def _home(source: str) -> Path:
    return Path(source).expanduser() if source.startswith("~/") else Path(source)
