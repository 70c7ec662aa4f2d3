"""How numbers, and the origin of numbers, are put into words."""

from collections.abc import Iterable

from fusedlib.evidence.fingerprint import PLUGINS
from fusedlib.evidence.model_records import Serving, Subject
from fusedlib.evidence.run import Run
from fusedlib.evidence.statistics import Estimate
from fusedlib.report.document import Caption, Line, Mark, plain

NONE = "\N{EN DASH}"
MODES = {"alone": "alone", "between_gemms": "between GEMMs"}


def number(value: float | None) -> str:
    """Four significant digits; whole numbers from 1,000 up."""
    if value is None:
        return NONE
    if abs(value) >= 1e12:
        return f"{value:.3g}"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def microseconds(time: Estimate | None) -> str:
    if time is None:
        return NONE
    digits = 2 if abs(time.value) < 100 else 0
    ends = time.interval and " ({0:,.{2}f} to {1:,.{2}f})".format(*time.interval, digits)
    return f"{time.value:,.{digits}f}{ends or ''}"


def factor(ratio: Estimate | None) -> str:
    """A ratio with its interval: "1.52x (1.49 to 1.55)"."""
    if ratio is None:
        return NONE
    ends = ratio.interval and " ({:.2f} to {:.2f})".format(*ratio.interval)
    return f"{ratio.value:.2f}x{ends or ''}"


def extent(values: Iterable[float], form: str) -> str:
    """The lowest and the highest value, or the one where they print alike."""
    ordered = sorted(values)
    return " to ".join(dict.fromkeys(map(form.format, ordered[:1] + ordered[-1:]))) or NONE


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'s' * (amount != 1)}"


def place(run: Run, live: Run | None) -> str:
    """Live or recorded, and where."""
    made = run.environment
    where = "on the CPU, in Triton's interpreter" if made.interpreted else f"on {made.device}"
    return f"{'live' if run is live else 'recorded'} {where}"


def origin(run: Run, live: Run | None) -> Line:
    """The place, and whether the run is stale."""
    words = place(run, live)
    return (f"{words}, ", Mark("stale", "bad")) if run.stale else words


def staleness(runs: Iterable[Run]) -> str:
    """What has changed since these runs, or nothing if they are all fresh."""
    if not (changed := {name for run in runs for name in run.changed}):
        return ""
    if changed <= set(PLUGINS):
        return "Stale: the engine's plugin has changed since, but no kernel has."
    return "Stale: code that ran has changed since."


def places(runs: Iterable[Run], live: Run | None) -> list[str]:
    """Each distinct origin, as plain text."""
    return list(dict.fromkeys(plain(origin(run, live)) for run in runs))


def provenance(runs: Iterable[Run], live: Run | None) -> list[Caption]:
    """One caption for each distinct run: device, date, versions and command."""
    captions = []
    for run in {id(run): run for run in runs}.values():
        made = run.environment
        when = "Measured live" if run is live else f"Recorded {made.created[:10]}"
        how = ", in Triton's interpreter" * made.interpreted
        words = f"{when} on {made.device}{how}; {versions(run)}. Command: {made.command}"
        stale = Mark(f"{staleness([run])} ", "bad")
        captions.append(Caption((stale, words) if run.stale else words))
    return captions


def versions(run: Run) -> str:
    return ", ".join(f"{name} {version}" for name, version in run.environment.versions.items())


def served_at(serving: Serving) -> str:
    cap = serving.settings.get("max_concurrency")
    return f"serving, concurrency {cap:g}" if isinstance(cap, int | float) else "serving"


def weights(subject: Subject) -> str:
    return "pretrained weights" if subject.pretrained else "random weights"


def proof(subject: Subject) -> str:
    """What the on arm ran, and how the model was cut."""
    launches = [
        f"{name}: kernel not exercised"
        if name in subject.idle
        else f"{name}: {count(subject.kernel_calls[name], 'kernel call')}"
        for name in subject.fusions
    ]
    return "; ".join([weights(subject), *(note.rstrip(".") for note in subject.notes), *launches])
