"""The environment variables that switch fusions on in a server, and its workers' call counts."""

import json
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from fusedlib.errors import InputError, Unavailable
from fusedlib.evidence.files import write_text
from fusedlib.evidence.model_records import CHAIN_OPS, DECODE_LAYER, STANDALONE
from fusedlib.plugins.sites import Report, chosen

"""The ops that only `decode_layer` calls."""

_PUBLISH_SECONDS = 0.25


class Switches(NamedTuple):
    fusions: list[str]
    backend: str
    strict: bool
    """Each fusion was asked for by name. "all" means those that the model has a place for."""

    def require(self, working: Iterable[str], report: Report) -> None:
        """Stop unless the fusions that were asked for are among those that work."""
        working = set(working)
        missing = [name for name in self.fusions if name not in working]
        if missing and (self.strict or missing == self.fusions):
            reasons = {site.reason: site for site in report.left if site.fusion in missing}
            why = "; ".join(f"at {site.where}, {reason}" for reason, site in reasons.items())
            why = why or "the model has no such layer that fusedlib knows"
            raise Unavailable(f"FUSEDLIB_FUSIONS: cannot hook {', '.join(missing)}: {why}")

    def launches(self, calls: Counter[tuple[str, str]]) -> dict[str, int]:
        """Kernel launches by fusion. The plain PyTorch back end is no kernel."""
        ops = {name: CHAIN_OPS if name == DECODE_LAYER else (name,) for name in self.fusions}
        counts = {
            name: sum(calls[op, "triton"] + calls[op, "aiter"] for op in ops[name]) for name in ops
        }
        used = {name: count for name, count in counts.items() if count}
        return used if used and not self.strict else counts

    def publish(self) -> None:
        """Keep $FUSEDLIB_CALLS_DIR/<pid>.json up to date, from a thread."""
        if folder := os.environ.get("FUSEDLIB_CALLS_DIR"):
            from fusedlib.ops import calls

            path, read = Path(folder, f"{os.getpid()}.json"), partial(self.launches, calls)
            write_text(path, json.dumps(read()))  # a bad folder stops the start-up
            threading.Thread(target=_follow, args=(path, read), daemon=True).start()


def read_switches() -> Switches | None:
    """What the environment asks for. If that is nothing, torch is not imported."""
    names = os.environ.get("FUSEDLIB_FUSIONS", "").replace(",", " ").split()
    if not names:
        return None
    from fusedlib.ops.dispatch import check_backend

    backend, strict = os.environ.get("FUSEDLIB_BACKEND") or "auto", names != ["all"]
    try:
        check_backend(backend)
        fusions = chosen(names if strict else STANDALONE, (*STANDALONE, DECODE_LAYER))
        return Switches(fusions, backend, strict)
    except InputError as error:  # its first word is the argument's name
        name, rest = str(error).split(" ", 1)
        raise InputError(f"FUSEDLIB_{name.upper()} {rest}") from None


def _follow(path: Path, read: Callable[[], dict[str, int]]) -> None:
    written = None
    while True:
        time.sleep(_PUBLISH_SECONDS)
        if (counts := read()) != written:
            write_text(path, json.dumps(written := counts))
