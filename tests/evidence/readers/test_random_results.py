"""Random results, written as people write them, give the clean result or a question."""

import csv
import io
import json
import random
from statistics import fmean

import pytest

from fusedlib.errors import InputError
from fusedlib.evidence.audit import audit

ROUNDS = 300
TITLES = {
    "output_throughput": ["Output token throughput (tok/s)", "Output tok/s", "output_throughput"],
    "mean_ttft_ms": ["Mean TTFT (ms)", "TTFT (ms)", "avg TTFT [ms]", "mean_ttft_ms"],
    "p99_tpot_ms": ["P99 TPOT (ms)", "TPOT p99", "p99_tpot_ms"],
    "time_us": ["Time (µs)", "Latency (us)"],
}
CLEAR = [
    ("Before", "After"),
    ("baseline", "fused"),
    ("main", "this change"),
    ("no-fusion", "fusion"),
    ("fusion_off", "fusion_on"),
    ("pre-PR", "PR"),
    ("w/o AITER", "w/ AITER"),
    ("Without Fused RMS Norm", "With Fused RMS Norm"),
    ("baseline", "fused, no cudagraph"),
    ("main (a1b2c3d)", "PR #4021"),
]
TRICKY = [
    ("v0.36", "PR (rebased on main)"),
    ("pre-PR", "v2"),
    ("default", "fused, no cudagraph"),
    ("new baseline", "old kernel, patched"),
    ("disable_fusion on", "disable_fusion off"),
    ("fused", "fused v2"),
    ("PR reverted", "candidate"),
    ("v0.35", "main"),
    ("with the old kernel", "mine"),
    ("Triton", "AITER"),
]
LOCALES = [("", "."), (",", "."), ("", ","), (".", ","), ("\u202f", ","), ("'", ".")]
PREFIXES = [
    *("", "", "# ", "> ", "[rank0]:", "bench-1  | ", "Sep 29 19:49:05 ", "(Worker pid=77) "),
    *("INFO 09-29 19:49:05 [serve.py:123] ", "2026-09-29T19:49:05.123Z ", "\x1b[32m"),
]
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "cp1252"]


class Study:
    """Runs by concurrency and arm, and one way to write them down."""

    def __init__(self, rng):
        self.rng = rng
        self.labels = rng.choice(rng.choice([CLEAR, CLEAR, TRICKY]))
        keys = rng.sample(sorted(TITLES)[:2] + sorted(TITLES)[2:3], rng.randint(1, 3))
        self.titles = {
            key: rng.choice(TITLES[key]) for key in rng.choice([keys] * 4 + [["time_us"]])
        }
        self.loads = rng.sample([1, 8, 64], rng.randint(1, 3))
        self.rounds = range(rng.choice([1, 1, 3]))
        self.arms = rng.sample([0, 1], 2)
        self.group, self.point = rng.choice(LOCALES)
        self.digits = rng.choice([0, 1, 2, 2] if self.group == "." else [0, 1, 2, 2, 4])
        sizes = {key: rng.choice([30, 990, 2500]) for key in self.titles}
        self.runs = {
            (load, arm, i): {
                key: round(size * rng.uniform(0.9, 1.1), self.digits) for key, size in sizes.items()
            }
            for load in self.loads
            for arm in self.arms
            for i in self.rounds
        }

    def cell(self, run, key):
        text = f"{self.runs[run][key]:,.{self.digits}f}"
        return text.translate({ord(","): self.group, ord("."): self.point})

    def table(self, rows):
        style = self.rng.choice(["|", "  ", "\t", ";", ","])
        if self.group == "." and not self.digits:
            style = ";"  # elsewhere nothing tells 2.500 from a decimal, and the manual says so
        if style == "|":
            lines = [f"| {' | '.join(row)} |" for row in rows]
            return "\n".join([lines[0], "|" + "---|" * len(rows[0]), *lines[1:], ""])
        if style == "  ":
            return "".join("".join(f"{cell:<70}" for cell in row) + "\n" for row in rows)
        csv.writer(text := io.StringIO(), delimiter=style, lineterminator="\n").writerows(rows)
        return text.getvalue()

    def run_in_each_row(self):
        rows = [["config", "Concurrency", *self.titles.values()]]
        for run in self.runs:
            rows.append(
                [self.labels[run[1]], str(run[0]), *(self.cell(run, k) for k in self.titles)]
            )
        order = self.rng.sample(range(len(rows[0])), len(rows[0]))
        return self.table([[row[i] for i in order] for row in rows])

    def arms_in_the_titles(self):
        form = self.rng.choice(["{} ({})", "{1} {0}"])
        columns = [(key, arm) for key in self.titles for arm in self.arms]
        rows = [["Concurrency", *(form.format(self.titles[k], self.labels[a]) for k, a in columns)]]
        for load, i in ((load, i) for load in self.loads for i in self.rounds):
            rows.append([str(load), *(self.cell((load, arm, i), key) for key, arm in columns)])
        return self.table(rows)

    def run_in_each_column(self):
        text = ""
        for load in self.loads:
            runs = [run for run in self.runs if run[0] == load]
            rows = [["Metric", *(f"{self.labels[arm]} run {i + 1}" for _, arm, i in runs)]]
            rows += [
                [title, *(self.cell(r, key) for r in runs)] for key, title in self.titles.items()
            ]
            text += f"### Concurrency {load}\n\n{self.table(rows)}\n"
        return text

    def blocks(self):
        if self.group == "." and not self.digits:
            return self.run_in_each_row()
        prefix, lines = self.rng.choice(PREFIXES), []
        for run in self.runs:
            lines += [self.labels[run[1]], "100%|####| 8/8 [00:40<00:00]"]
            lines += [" Serving Benchmark Result ".center(50, "="), "Backend:      sglang"]
            lines += [f"Maximum request concurrency:   {run[0]}", "Total input text tokens:   70"]
            lines += [f"{title}:   {self.cell(run, key)}" for key, title in self.titles.items()]
            lines += ["=" * 50, ""]
        return "".join(f"{prefix}{line}\n" for line in lines)

    def json_lines(self):
        return "".join(
            json.dumps({"label": self.labels[arm], "max_concurrency": load, **figures}) + "\n"
            for (load, arm, _), figures in self.runs.items()
        )

    def means(self):
        return sorted(
            [
                fmean(self.runs[load, arm, i][key] for i in self.rounds)
                for key in self.titles
                for arm in (0, 1)
            ]
            for load in self.loads
        )


LAYOUTS = [
    *(Study.run_in_each_row, Study.arms_in_the_titles, Study.run_in_each_column),
    *(Study.blocks, Study.json_lines),
]


def test_random_results_give_the_clean_result_or_a_question(tmp_path):
    rng, answered, clear = random.Random(0), 0, 0
    for _ in range(ROUNDS):
        study = Study(rng)
        text = rng.choice(LAYOUTS)(study).replace("\n", rng.choice(["\n", "\r\n"]))
        encoding = rng.choice(ENCODINGS[: 3 if "\u202f" in text else 4])
        (tmp_path / "results.txt").write_bytes(text.encode(encoding))
        clear += study.labels in CLEAR
        try:
            found = audit(tmp_path / "results.txt").comparisons
        except InputError:
            continue
        answered += study.labels in CLEAR
        metrics = [[c.verdict.metrics[key] for key in study.titles] for c in found]
        got = [[value for m in row for value in (m.off, m.on)] for row in metrics]
        assert all(None not in row for row in got), text
        assert sorted(got) == [pytest.approx(row) for row in study.means()], text
        assert all(len(c.off) == len(c.on) == len(study.rounds) for c in found), text
    assert answered > 0.9 * clear
