"""The newest evidence in a set of runs, gathered by fusion, device and model."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

from fusedlib.errors import InputError
from fusedlib.evidence import timings
from fusedlib.evidence.accuracy import accuracy_verdict
from fusedlib.evidence.kernel_records import OURS, Bench, HostCost
from fusedlib.evidence.model_records import CHAIN_OPS, DECODE_LAYER
from fusedlib.evidence.run import Run
from fusedlib.evidence.served import HttpPoint, ServedPoint
from fusedlib.evidence.served import newest as newest_served
from fusedlib.evidence.speed import serving_verdict, step_verdict
from fusedlib.evidence.statistics import Estimate, median
from fusedlib.evidence.timings import Point
from fusedlib.evidence.verdict import Verdict, Word, gravest, recommendation

TIMED_PARTS = ("steps", "serving", "overhead")
ACCURACY_PARTS = ("logits", "scores")

_HARMS: list[Word] = ["regression", "trade-off", "not comparable"]
_SPEED: list[Word] = [*_HARMS, "gain", "inconclusive", "equivalent"]
_ACCURACY: list[Word] = [*_HARMS, "gain", "equivalent", "inconclusive"]


class Kernels:
    """One fusion's microbenchmarks on one device: the newest timing of each case, size and mode.

    A point keeps every arm and the byte floor of its own run, so no ratio spans two runs.
    """

    def __init__(self, runs: list[Run]) -> None:
        """`runs` come oldest first. Those of another kernel than the newest's are left out."""
        benches = [(r, r.bench) for r in runs if r.bench and _kernel(r) == _kernel(runs[-1])]
        newest = {
            (point.timing.case, point.timing.tokens, point.timing.mode): (run, point)
            for run, bench in benches
            for point in _points(run, bench)
        }
        self.fusion = runs[-1].fusion
        self.origins = list(newest.values())
        self.points = [point for _, point in self.origins]
        used = {id(run) for run, _ in self.origins}
        self.runs = [run for run in runs if id(run) in used]
        self.run, bench = benches[-1]
        self.copy_bytes_per_us = bench.copy_bytes_per_us
        self.host: HostCost | None = bench.host


@dataclass(frozen=True)
class ModelStudy:
    """One model with one fusion off and on."""

    fusion: str
    model: str
    runs: dict[str, Run] = field(default_factory=dict)
    """The newest run that holds each of TIMED_PARTS and ACCURACY_PARTS."""

    def records(self, part: str) -> list[Any]:
        found = getattr(self.runs[part], part) if part in self.runs else []
        return [record for record in found if record.subject.model == self.model]

    @cached_property
    def step_verdicts(self) -> list[Verdict]:
        steps = self.records("steps")
        return [step_verdict(step, len(steps)) for step in steps]

    @cached_property
    def serving_verdicts(self) -> list[Verdict]:
        steps, served = self.records("steps"), self.records("serving")
        return [serving_verdict(serving, steps, len(served)) for serving in served]

    @property
    def speed_runs(self) -> list[Run]:
        return [self.runs[part] for part in TIMED_PARTS if part in self.runs]

    @property
    def speed(self) -> Verdict | None:
        """A served model's verdict where there is one, else a bare decode step's."""
        return _weightiest(self.serving_verdicts or self.step_verdicts, _SPEED)

    @cached_property
    def accuracy(self) -> Verdict | None:
        return _weightiest(
            accuracy_verdict(logits, scores)
            for logits in self.records("logits") or [None]
            for scores in self.records("scores") or [None]
        )

    @property
    def verdicts_by_part(self) -> dict[str, list[Verdict]]:
        """The verdicts, under the part that each mainly rests on."""
        lead = "logits" if self.accuracy and self.accuracy.primary == "mean_kl" else "scores"
        accuracy = {lead: [self.accuracy]} if self.accuracy else {}
        return {"steps": self.step_verdicts, "serving": self.serving_verdicts, **accuracy}


class Summary:
    """The newest evidence for one device. `by_device` has the same for each of the others.

    Timings belong to the device that made them. Checks count from every device, and so does
    accuracy that was measured where nothing was timed, such as on the CPU.
    """

    def __init__(
        self, runs: Iterable[Run], live: Run | None = None, device: str | None = None
    ) -> None:
        """`live` is a run that was made just now, and `device` any part of a device's name.

        By default the device is the live run's, or else that of the first of `runs` with a timing.
        """
        self._given, self.live = list(runs), live
        fresh = [live] if live else []
        self.runs = sorted(self._given, key=lambda run: run.environment.created) + fresh
        self.checks = _standing_checks(self.runs)
        timed = [run.environment.device for run in self._given + fresh if run.timed]
        first = [_named(device, timed)] if device else [run.environment.device for run in fresh]
        self.devices = list(dict.fromkeys(name for name in first + timed if name in timed))
        self.device = self.devices[0] if self.devices else None

        benches: dict[str, list[Run]] = {}
        models: dict[tuple[Any, ...], ModelStudy] = {}
        for run in self.runs:
            here = run.timed and run.environment.device == self.device
            if here and run.bench and run.bench.timings:
                # A live benchmark stands alone: it is what the reader asked to see.
                earlier = [] if run is live else benches.get(run.fusion, [])
                benches[run.fusion] = [*earlier, run]
            shared = run is live or run.environment.device not in self.devices[1:]
            for part in TIMED_PARTS * here + ACCURACY_PARTS * shared:
                for record in getattr(run, part):
                    # A live accuracy run is often short, so it stands beside the recorded one.
                    key = run.fusion, record.subject.model, part in ACCURACY_PARTS and run is live
                    models.setdefault((*key, *_servers(run)), ModelStudy(*key[:2])).runs[part] = run
        self.kernels = list(map(Kernels, benches.values()))
        self.models = list(models.values())

    @cached_property
    def by_device(self) -> list["Summary"]:
        """This summary, then each other device's."""
        return [self, *(Summary(self._given, self.live, name) for name in self.devices[1:])]

    @cached_property
    def served(self) -> list[ServedPoint]:
        """Every fusion's newest timings inside installed engines, on any device."""
        fusions = dict.fromkeys(run.fusion for run in self.runs if run.served)
        return [point for fusion in fusions for point in newest_served(self.runs, fusion)]

    @property
    def sources(self) -> list[Run]:
        """The runs of any device that no newer one replaced altogether."""
        used = list(self.checks) + [point.run for point in self.served]
        for summary in self.by_device:
            used += [run for kernels in summary.kernels for run in kernels.runs]
            used += [run for study in summary.models for run in study.runs.values()]
        return list({id(run): run for run in used}.values())

    @property
    def own_models(self) -> list[ModelStudy]:
        """The studies that this device ran a part of."""
        return [
            study
            for study in self.models
            if any(run.environment.device == self.device for run in study.runs.values())
        ]

    def served_of(self, fusion: str = DECODE_LAYER) -> list[ServedPoint]:
        return [point for point in self.served if point.run.fusion == fusion]

    @cached_property
    def served_verdicts(self) -> list[tuple[ServedPoint, Verdict]]:
        """The worst loss first; then from the headline workload up, the least gain first.

        A loss is a trade-off if the same fusion gains on another model or workload.
        """

        def place(point: ServedPoint) -> tuple[float, ...]:
            step, speedup = point.step, point.speedup.value
            return min(speedup, 1), not point.plain, step.batch, step.context, speedup

        points = sorted(self.served, key=place)
        found = [(point, point.verdict(len(self.served_of(point.run.fusion)))) for point in points]
        gaining = {point.run.fusion for point, own in found if own.verdict == "gain"}
        return [
            (point, replace(own, verdict="trade-off"))
            if own.verdict == "regression" and point.run.fusion in gaining
            else (point, own)
            for point, own in found
        ]

    def over_http(self, fusion: str) -> list[ModelStudy]:
        """Every device's comparisons of two real servers."""
        return [
            study
            for device in self.by_device
            for study in device.own_models
            if study.fusion == fusion
            and any(record.subject.baseline == "server" for record in study.records("serving"))
        ]

    def http_points(self, fusion: str = DECODE_LAYER) -> list[HttpPoint]:
        """Their workloads that have a time per output token, by engine and model."""
        points = (
            HttpPoint(study.runs["serving"], *judged)
            for study in self.over_http(fusion)
            for judged in zip(study.records("serving"), study.serving_verdicts, strict=True)
        )
        sound = (p for p in points if p.speedup and p.verdict.verdict != "not comparable")
        return sorted(sound, key=lambda p: (p.engine, p.record.subject.model, p.workload))

    def kernels_of(self, fusion: str) -> Kernels | None:
        return next((kernels for kernels in self.kernels if kernels.fusion == fusion), None)

    def leading_models(self, fusion: str | None = None) -> "Summary":
        """The first device's summary that has a timed model, with this fusion or with any."""
        for summary in self.by_device:
            if any(s.speed_runs and fusion in (None, s.fusion) for s in summary.models):
                return summary
        return self

    def accuracy_studies(self, fusion: str) -> list[ModelStudy]:
        """Those that the verdict rests on: for a fusion in an installed engine, every device's."""
        devices = self.by_device if self.served_of(fusion) else [self]
        found = {
            (study.model, *(id(study.runs.get(part)) for part in ACCURACY_PARTS)): study
            for device in devices
            for study in device.models
            if study.fusion == fusion
        }
        return list(found.values())

    def _installed(self, fusion: str) -> list[tuple[str, Verdict]]:
        """Each place that an engine timed in process, then each that HTTP servers did."""
        found = [(p.label, own) for p, own in self.served_verdicts if p.run.fusion == fusion]
        for study in self.over_http(fusion) if found else []:
            engine = study.records("serving")[0].settings.get("engine")
            found += [(f"{study.model} in {engine}", own) for own in study.serving_verdicts]
        return found

    def verdicts(
        self, fusion: str, without: Container[str] = ()
    ) -> tuple[Verdict | None, Verdict | None]:
        """The worst news on speed and accuracy: from installed engines, else from served models."""
        studies = [study for study in self.models if study.fusion == fusion]
        served = [study for study in studies if study.serving_verdicts]
        installed = [found for place, found in self._installed(fusion) if place not in without]
        speed = _weightiest(installed or (study.speed for study in served or studies), _SPEED)
        return speed, _weightiest(study.accuracy for study in self.accuracy_studies(fusion))

    def _unproven_harms(self, fusion: str) -> dict[str, str]:
        """The places with a large harm that is not proven, if some other place gains."""
        installed = self._installed(fusion)
        proven = {place for place, own in installed if own.verdict in _HARMS}
        suspects = [(place, own) for place, own in installed if own.suspect and place not in proven]
        suspects.sort(key=lambda pair: _largest_harm(pair[1]))  # a place keeps its last
        harms = {place: str(own.alarm) for place, own in suspects}
        gains = any(own.verdict == "gain" for place, own in installed if place not in harms)
        return dict(sorted(harms.items())) if gains else {}

    def advice(self, fusion: str) -> str:
        """Whether to switch the fusion on. No gain outweighs a failed check."""
        checks = [check for run in self.checks if run.fusion == fusion for check in run.checks]
        failing = dict.fromkeys(check.backend for check in checks if check.status == "failed")
        if failing:
            return f"Leave it off with {', '.join(failing)}: it fails its checks."
        slower = [
            point.label
            for point, found in self.served_verdicts
            if point.run.fusion == fusion and found.verdict == "trade-off"
        ]
        unproven = self._unproven_harms(fusion)
        if any(verdicts := self.verdicts(fusion, without=[*slower, *unproven])):
            return recommendation(*verdicts, slower, unproven) + self._accuracy_scope(fusion)
        layers = (run for run in self.runs if run.fusion == DECODE_LAYER and run.timed)
        if fusion in CHAIN_OPS:
            if not any(fusion in run.kernel_hashes for run in layers):
                return f"It runs as part of {DECODE_LAYER}, but no model that uses it was timed."
            layer = self.leading_models(DECODE_LAYER).advice(DECODE_LAYER)
            return f"It runs as part of {DECODE_LAYER}, whose recommendation is this. {layer}"
        return "No model was run with this alone switched on, so there is no recommendation."

    def _accuracy_scope(self, fusion: str) -> str:
        """A sentence, if accuracy holds on other models than some that an engine timed."""
        shown = {
            study.model.partition(" in ")[0]
            for study in self.accuracy_studies(fusion)
            if study.accuracy and study.accuracy.verdict in ("gain", "equivalent")
        }
        untested = {point.served.subject.model for point in self.served_of(fusion)} - shown
        return f" Accuracy was shown only on {', '.join(sorted(shown))}." * bool(shown and untested)

    def to_json(self) -> dict[str, Any]:
        """Every device's results. A part with no data is None."""
        models = [(self.device, study) for study in self.models]
        models += [(other.device, s) for other in self.by_device[1:] for s in other.own_models]
        kernels = [
            {"fusion": point.fusion, "case": point.timing.case, "tokens": point.timing.tokens}
            | {"mode": point.timing.mode, "floor_us": point.floor_us}
            | _origin(run)
            | _times(point.us)
            | {"missing": point.timing.missing, "below_floor": point.below_floor}
            for summary in self.by_device
            for found in summary.kernels
            for run, point in found.origins
        ]
        steps = [
            {"fusion": study.fusion, "batch": step.batch, **asdict(step.subject)}
            | {"context": step.context, "prefill": step.prefill}
            | {"chain": step.chain and asdict(step.chain)}
            | {"floor_us": sum(step.floor_us.values()) or None}
            | _origin(study.runs["steps"])
            | _times({OURS: median(step.us["on"]), "best_peers": median(step.us["off"])})
            for _, study in models
            for step in study.records("steps")
        ]
        studies = [
            {"fusion": study.fusion, "model": study.model}
            | {"device": device if study.speed_runs else None}
            | {"stale": any(run.stale for run in study.runs.values())}
            | {"speed": study.speed and study.speed.to_json()}
            | {"accuracy": study.accuracy and study.accuracy.to_json()}
            for device, study in models
            if study.speed or study.accuracy
        ]
        failed = [
            {"fusion": run.fusion, **asdict(check), **_origin(run)}
            for run in self.checks
            for check in run.checks
            if check.status == "failed"
        ]
        parts = {"kernels": kernels, "steps": steps, "studies": studies, "failed_checks": failed}
        served = [point.to_json() for point in self.served_of() if point.plain]
        engines = {point["engine"] for point in served}
        served += [p.to_json() for p in self.http_points() if p.engine.lower() not in engines]
        parts["served"] = served
        return {name: part or None for name, part in parts.items()}


def selected(runs: list[Run], fusions: list[str], model: str | None) -> list[Run]:
    """The runs of these fusions, or of any, that have a model with `model` in its name."""
    known = sorted({run.fusion for run in runs})
    if unknown := [name for name in fusions if name not in known]:
        raise InputError(f"--fusion: no run is of {unknown[0]!r}; choose from {', '.join(known)}")
    runs = [run for run in runs if run.fusion in (fusions or known)]
    if model is None:
        return runs
    kept = [run for run in runs if any(model.lower() in name.lower() for name in _models(run))]
    if not kept:
        names = ", ".join(sorted(set().union(*map(_models, runs)))) or "none"
        raise InputError(f"--model: no run is of {model!r}; these runs have: {names}")
    return kept


def _models(run: Run) -> set[str]:
    parts = (*TIMED_PARTS, *ACCURACY_PARTS, "served")
    return {record.subject.model for part in parts for record in getattr(run, part)}


def _named(device: str, known: list[str]) -> str:
    found = {device} & set(known) or {name for name in known if device.lower() in name.lower()}
    if len(found) != 1:
        choices = ", ".join(dict.fromkeys(known)) or "none"
        fits = "several devices" if found else "no device"
        raise InputError(f"device: {device!r} fits {fits}; these runs have timings of: {choices}")
    return found.pop()


def _kernel(run: Run) -> tuple[str | None, set[str]]:
    """Whose kernel a benchmark studied, and which version of fusedlib's."""
    subjects = set(map(timings.subject, run.bench.timings if run.bench else []))
    return run.kernel_hashes.get(run.fusion), subjects


def _points(run: Run, bench: Bench) -> list[Point]:
    named = [replace(timing, case=run.case_name(timing.case)) for timing in bench.timings]
    return timings.points(run.fusion, replace(bench, timings=named))


def _standing_checks(runs: list[Run]) -> list[Run]:
    """The newest checks of each place, and older ones with a failure that none has settled."""
    standing: list[Run] = []
    for run in runs:
        if run.checks:
            standing = [old for old in standing if _stands(old, run)] + [run]
    return standing


def _stands(old: Run, new: Run) -> bool:
    if _place(old) != _place(new):
        return True
    failed = {(c.backend, c.case, c.input) for c in old.checks if c.status == "failed"}
    rerun = {(c.backend, c.case, c.input) for c in new.checks if c.status != "skipped"}
    return old.kernel_hashes == new.kernel_hashes and bool(failed - rerun)


def _place(run: Run) -> tuple[str, str]:
    return run.fusion, run.environment.device


def _weightiest(
    verdicts: Iterable[Verdict | None], order: list[Word] = _ACCURACY
) -> Verdict | None:
    found = list(filter(None, verdicts))
    return gravest(found, order) if found else None


def _largest_harm(verdict: Verdict) -> float:
    """Of the primary metric and the means, as a share of the off arm's figure."""
    return max(
        abs((metric.ratio or 1) - 1) * (metric.finding == "possible regression")
        for key, metric in verdict.metrics.items()
        if key == verdict.primary or key.startswith("mean_")
    )


def _servers(run: Run) -> list[Any]:
    """What keeps two comparisons of servers apart: the engine and the requests' lengths."""
    records = [record for record in run.serving if record.subject.baseline == "server"]
    names = ("engine", "random_input_len", "random_output_len")
    return [record.settings.get(name) for record in records[:1] for name in names]


def _origin(run: Run) -> dict[str, Any]:
    return {"device": run.environment.device, "stale": run.stale}


def _times(us: Mapping[str, Estimate]) -> dict[str, Any]:
    return {
        "us": {name: time.value for name, time in us.items()},
        "intervals": {name: time.interval for name, time in us.items()},
    }
