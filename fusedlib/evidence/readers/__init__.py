"""Readers of what vLLM, SGLang and lm_eval write, and of tables pasted from a pull request."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path, PurePath
from typing import Any

from fusedlib.errors import InputError
from fusedlib.evidence.files import MAX_BYTES, read_text
from fusedlib.evidence.readers.labels import model_in, place
from fusedlib.evidence.readers.records import Samples, read_record
from fusedlib.evidence.readers.result import Result
from fusedlib.evidence.readers.scan import Json, scan
from fusedlib.evidence.readers.tables import read_table
from fusedlib.evidence.readers.values import Name

Source = str | os.PathLike[str] | Iterable["Source"]
"""A file, a folder, text of more than one line, or a list of these."""

MAX_RESULTS = 5_000

_SUFFIXES = (".json", ".jsonl", ".txt", ".log", ".out", ".md", ".csv", ".tsv")


def read(source: Source, notes: list[str], unnamed: Name | None = None) -> list[Result]:
    """Every result in the source. What was passed over is added to `notes`."""
    if isinstance(source, str) and ("\n" in source or source.lstrip().startswith(("{", '[{"'))):
        if len(source) > MAX_BYTES:
            raise InputError(f"pasted text: larger than the limit of {MAX_BYTES >> 20} MiB")
        text = source.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
        return _read(text, PurePath("pasted text"), notes, unnamed, needed=True)
    if isinstance(source, bytes) or not isinstance(source, str | os.PathLike | Iterable):
        raise InputError(f"a source is a path, text or a list of them, not {type(source).__name__}")
    if not isinstance(source, str | os.PathLike):
        return [result for inner in source for result in read(inner, notes, unnamed)]
    if not source or "\0" in str(source):
        raise InputError("a source is empty, or is not a path")
    path = Path(source)
    if not os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
        return _read(read_text(path), path, notes, unnamed, needed=True)
    results = [r for f in _files(path) for r in _read(read_text(f), f, notes, unnamed, False)]
    if not results:
        raise InputError(f"{path}: the folder holds no results")
    return results


def _files(folder: Path) -> list[Path]:
    """The files that may hold results, at any depth. Hidden ones are editors' copies."""
    found = list(islice(folder.rglob("*"), MAX_RESULTS + 1))
    if len(found) > MAX_RESULTS:
        raise InputError(f"{folder}: more than the limit of {MAX_RESULTS:,} files")
    shown = (f for f in found if not any(p.startswith(".") for p in f.relative_to(folder).parts))
    return sorted(file for file in shown if file.suffix.lower() in _SUFFIXES and file.is_file())


def _read(
    text: str, file: PurePath, notes: list[str], unnamed: Name | None, needed: bool
) -> list[Result]:
    skipped: list[str] = []
    try:
        results = list(islice(_results(text, file, skipped, unnamed), MAX_RESULTS + 1))
    except InputError as error:
        raise InputError(f"{file}: {error}") from None
    if len(results) > MAX_RESULTS:
        raise InputError(f"{file}: more than the limit of {MAX_RESULTS:,} results")
    if not results and needed:
        wanted = "results of vLLM, SGLang or lm_eval, or a table of their metrics"
        why = f"; {skipped[0]}" if skipped else ""
        raise InputError(f"{file}: holds no {'table for --metric' if unnamed else wanted}{why}")
    notes += [f"Not read: {file}, {what}." for what in skipped[:5]] if results else []
    notes += [f"Not read: {len(skipped) - 5} more in {file}."] if results and skipped[5:] else []
    notes += [] if results else [f"Not read: {file} holds no results."]
    return [replace(result, file=file, index=i) for i, result in enumerate(results)]


def _results(text: str, file: PurePath, notes: list[str], unnamed: Name | None) -> Iterator[Result]:
    samples, headings = Samples(), list[str]()
    label = section = ""
    for item in scan(text):
        headings += item.headings
        if isinstance(item, Json):
            found = _from_json(item, samples)
        else:
            found = read_table(item, notes, unnamed)
        if not found:
            continue
        if any(result.label for result in found) and not isinstance(item, Json):
            label, section = "", ", ".join(headings[-3:]) or section
        else:
            label, section = place(headings, label, section)
        headings = []
        for result in found:
            result.label = result.label or label
            result.section = ", ".join(filter(None, [section, result.section]))
            if model := model_in(f"{result.section} {label}"):
                result.settings.setdefault("model_id", model)
            yield result
    yield from samples.results(file.name)


def _from_json(item: Json, samples: Samples) -> list[Result]:
    try:
        records: list[Any] = item.value if isinstance(item.value, list) else [item.value]
        if not all(isinstance(record, dict) and "doc_id" in record for record in records):
            return list(islice(read_record(item.value, item.line), MAX_RESULTS + 1))
        for record in records:
            samples.add(record)
    except InputError as error:
        raise InputError(f"line {item.line}: {error}") from None
    return []
