"""A config's fields with transformers' defaults, and what its model type does with them.

A config states sizes, but not which channels RoPE pairs or how a router scores. types.json holds
what transformers' own modules were seen to do, for each model type and each field that changes it.
`make model-types` writes it, because importing transformers takes several seconds.
"""

import json
import math
from collections.abc import Mapping
from functools import cache
from typing import Any

from fusedlib.errors import InputError
from fusedlib.paths import DATA

TYPES = DATA / "models" / "types.json"
MAX_SIZE = 2**20
_UNSTATED = object()


@cache
def model_types() -> dict[str, Any]:
    return json.loads(TYPES.read_text(encoding="utf-8"))


class Fields:
    """The language model's fields. `known` stands in for its entry in types.json."""

    def __init__(
        self, source: str, written: Mapping[str, Any], known: Mapping[str, Any] | None = None
    ) -> None:
        self.source = source
        self.kind, written = _language_model(written)
        self.known = known or model_types().get(self.kind) or self._unlisted(written)
        self.listed = self.kind in model_types()
        aliases = self.known.get("aliases", {})
        for alias, name in aliases.items():
            if written.get(alias) and written.get(name) not in (None, written[alias]):
                raise InputError(f"{source}: {alias} and {name} are one field, and they disagree")
        self.written = {aliases.get(name, name): value for name, value in written.items()}

    def has(self, name: str) -> bool:
        """Whether the model type has this field, set or not."""
        return self.known.get("aliases", {}).get(name, name) in self.known["defaults"]

    def get(self, *names: str) -> Any:
        """The first of these that the model type has, and that is set."""
        defaults, aliases = self.known["defaults"], self.known.get("aliases", {})
        real = (aliases.get(name, name) for name in names)
        found = (self.written.get(name, defaults[name]) for name in real if name in defaults)
        return next((value for value in found if value is not None), None)

    def size(self, *names: str, default: int | None = None) -> int:
        """A count, which may be given once for each layer if they all agree."""
        value = self.get(*names)
        if isinstance(value, list) and value and value.count(value[0]) == len(value):
            value = value[0]
        value = default if value is None else value
        if type(value) is not int or not 0 < value <= MAX_SIZE:
            raise self._wrong(names, f"a whole number from 1 to {MAX_SIZE}")
        return value

    def count(self, *names: str) -> int:
        """A size that may be zero or unset."""
        return self.size(*names) if self.get(*names) else 0

    def number(self, *names: str, default: float | None = None) -> float:
        value = default if self.get(*names) is None else self.get(*names)
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            raise self._wrong(names, "a positive number")
        return float(value)

    def lacks(self, part: str, why: str) -> InputError:
        return InputError(f"{self.source} has no {part}: {why}")

    def trait(self, part: str) -> dict[str, Any]:
        """The options of a part of this model, or the InputError that refuses it."""
        found, cause = self.known["traits"][part], ""
        for name, switch in self.known.get("switches", {}).items():
            value = self.setting(name) if part in switch["traits"] else _UNSTATED
            if value is _UNSTATED or value in switch["defaults"]:
                continue
            changed = switch["traits"][part]
            if value != switch["probed"] or (cause and not isinstance(changed, str)):
                changed = f"what it does with this {name} has not been compared with transformers"
            found, cause = changed, f" with {name} = {value!r}"
        if isinstance(found, str):
            raise InputError(f"{self.source} ({self.kind or 'no model_type'}{cause}): {found}")
        return found

    def setting(self, name: str) -> Any:
        """The value that a switch of types.json looks at."""
        return self.written.get(name, _UNSTATED)

    def _wrong(self, names: tuple[str, ...], wanted: str) -> InputError:
        for name in names:
            if (value := self.get(name)) is not None:
                return InputError(f"{self.source}: {name} must be {wanted}, not {value!r}")
        return InputError(f"{self.source}: its config has no {' or '.join(names)}")

    def _unlisted(self, written: Mapping[str, Any]) -> dict[str, Any]:
        """Of a model type that transformers lacks, only the fields that are written count."""
        if self.kind:
            from transformers import CONFIG_MAPPING

            if self.kind in CONFIG_MAPPING:
                raise InputError(
                    f"{self.source}: {self.kind} is none of the causal language models "
                    "that fusedlib has compared with transformers"
                )
        unsaid = "transformers lacks this model type, and the config does not state {}".format
        plain = written.get("hidden_act") == "silu" and not written.get("swiglu_limit")
        pairs = written.get("rope_interleave", "kv_lora_rank" in written)
        routing = {"scoring": written.get("scoring_func"), "grouped": "topk_group" in written}
        routing |= {"biased": written.get("topk_method") == "noaux_tc"}
        routing |= {"renormalize": written.get("norm_topk_prob")}
        traits = {
            **{part: {} for part in ("norm", "table", "projections", "mlp")},
            "rotary": {"style": "gptj" if pairs else "neox"},
            "qk_norm": {"present": written.get("use_qk_norm") is True},
            "swiglu": {} if plain else unsaid("a plain SwiGLU"),
            "routing": unsaid("how it routes") if None in routing.values() else routing,
            "layers": unsaid("every weight"),
        }
        return {"defaults": dict.fromkeys(written), "traits": traits}


def _language_model(written: Mapping[str, Any]) -> tuple[str, Mapping[str, Any]]:
    """The type and fields of a multimodal model's text decoder, or of the model itself."""
    kind = str(written.get("model_type") or "")
    text_kind = model_types().get(kind, {}).get("text")
    inner = written.get("text_config") or written.get("llm_config")
    if isinstance(inner, Mapping) and (text_kind or kind not in model_types()):
        return _language_model({"model_type": text_kind, **inner})
    return text_kind or kind, written
