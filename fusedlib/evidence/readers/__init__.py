"""Readers of what vLLM, SGLang and lm_eval write, and of tables pasted from a pull request."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path, PurePath
from typing import Any

from bs4.dammit import UnicodeDammit

from fusedlib.errors import InputError
from fusedlib.evidence.files import MAX_BYTES, read_bytes
from fusedlib.evidence.readers import labels, layouts, lm_eval, values
from fusedlib.evidence.readers.context import Context
from fusedlib.evidence.readers.names import TIME, Name, split_title, stated_unit
from fusedlib.evidence.readers.quoting import quotable
from fusedlib.evidence.readers.records import read_record
from fusedlib.evidence.readers.result import Result, Unread
from fusedlib.evidence.readers.scan import Json, Table, scan
from fusedlib.evidence.readers.tables import at_line, read_table

Source = str | os.PathLike[str] | Iterable["Source"]
"""A file, a folder, text of more than one line, or a list of these."""

MAX_RESULTS = 5_000

_SUFFIXES = (".json", ".jsonl", ".txt", ".log", ".out", ".md", ".csv", ".tsv")
_WANTED = "no results of vLLM, SGLang or lm_eval, and no table of a known metric (see --metric)"


def read(source: Source, unread: Unread, unnamed: Name | None = None) -> list[Result]:
    """Every result in the source. What was passed over is added to `unread`."""
    if isinstance(source, str) and ("\n" in source or source.lstrip().startswith(("{", '[{"'))):
        if len(source) > MAX_BYTES:
            raise InputError(f"pasted text: larger than the limit of {MAX_BYTES >> 20} MiB")
        file = PurePath("pasted text")
        return _needed(_read(source, file, file, unread, unnamed), file)
    if isinstance(source, bytes) or not isinstance(source, str | os.PathLike | Iterable):
        raise InputError(f"a source is a path, text or a list of them, not {type(source).__name__}")
    if not isinstance(source, str | os.PathLike):
        return [result for inner in source for result in read(inner, unread, unnamed)]
    if not source or "\0" in str(source):
        raise InputError("a source is empty, or is not a path")
    path = Path(source)
    if not os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
        return _needed(_read(_text(path), path, PurePath(path.name), unread, unnamed), path)
    results = []
    for file in _files(path):
        name = PurePath(path.name, file.relative_to(path))
        found = _read(_text(file), file, name, unread, unnamed) if _is_text(file) else []
        if not found:
            unread.file = quotable(str(name))
            unread.add("no results")
        results += found
    return _needed(results, path)


def _needed(results: list[Result], source: PurePath) -> list[Result]:
    if not results:
        raise InputError(f"{source}: holds {_WANTED}")
    return results


def _text(path: Path) -> str:
    return UnicodeDammit(read_bytes(path), user_encodings=["utf-8", "cp1252"]).unicode_markup or ""


def _is_text(file: Path) -> bool:
    return file.suffix.lower() in _SUFFIXES


def _files(folder: Path) -> list[Path]:
    """The files at any depth. Hidden ones are editors' copies."""
    found = list(islice(folder.rglob("*"), MAX_RESULTS + 1))
    if len(found) > MAX_RESULTS:
        raise InputError(f"{folder}: more than the limit of {MAX_RESULTS:,} files")
    shown = (f for f in found if not any(p.startswith(".") for p in f.relative_to(folder).parts))
    return sorted(file for file in shown if file.is_file())


def _read(
    text: str, file: PurePath, name: PurePath, unread: Unread, unnamed: Name | None
) -> list[Result]:
    unread.file = quotable(str(name))
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    try:
        results = list(islice(_results(text, file, unread, unnamed), MAX_RESULTS + 1))
    except InputError as error:
        raise InputError(f"{file}: {error}") from None
    if len(results) > MAX_RESULTS:
        raise InputError(f"{file}: more than the limit of {MAX_RESULTS:,} results")
    sizes = labels.settings_in([*name.parts[1:-1], name.stem])
    sizes.pop("model_id", None)
    date = values.date_in(name.name) if len(results) == 1 else ""
    return [
        replace(
            result,
            settings=sizes | result.settings,
            date=result.date or date,
            file=file,
            name=unread.file,
            index=index,
        )
        for index, result in enumerate(results)
    ]


def _results(text: str, file: PurePath, unread: Unread, unnamed: Name | None) -> Iterator[Result]:
    samples, context = lm_eval.Samples(), Context(unread)
    for item in scan(layouts.without_html(text)):
        context.see(item.above)
        if isinstance(item, Json):
            found = _from_json(item, samples, unread)
        elif not (found := _from_table(item, context, unnamed)):
            prose = item.delimiter not in ("|", "\t", ";") and len(item.text) < 4
            (context.see if prose else context.note)(item.text)
        yield from context.place(found, item.line) if found else []
    yield from samples.results(file.name)


def _from_table(table: Table, context: Context, unnamed: Name | None) -> list[Result]:
    """With `unnamed`, only the tables that name no metric are read."""
    context.note(table.between)
    unit = stated_unit("\n".join(line for _, line in table.above[-3:]))
    own = Unread() if unnamed else context.unread
    if lm_eval.is_printed(table):
        found = lm_eval.read_printed(table, own)
    else:
        titles = [text for _, line in table.above[-3:] if (text := labels.heading(line))]
        named = _heading_metric(titles[-1]) if titles else None
        found = read_table(table, own, named or (Name(TIME, unit) if unit else None), unit)
    if not unnamed:
        return found
    return [] if found else read_table(table, context.unread, unnamed, unit)


def _heading_metric(heading: str) -> Name | None:
    """The metric of a table under "Mean TTFT (ms)", or under "RMSNorm on an H100 (us)"."""
    name, rest = split_title(heading)
    about = all(w in ("on", "for", "at", "-") or labels.settings_in([w]) for w in rest.split())
    return name if about or (name and name.key == TIME and name.unit) else None


def _from_json(item: Json, samples: lm_eval.Samples, unread: Unread) -> list[Result]:
    with at_line(item.line):
        records: list[Any] = item.value if isinstance(item.value, list) else [item.value]
        if not all(isinstance(record, dict) and "doc_id" in record for record in records):
            return list(islice(read_record(item.value, item.line, unread), MAX_RESULTS + 1))
        for record in records:
            samples.add(record)
    return []
