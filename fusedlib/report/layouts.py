"""The table of `fusedlib layouts`, whose cases are named "<fusion> <layout>" and have no peers."""

from collections import defaultdict

from fusedlib.evidence.kernel_records import COMPILED, OURS
from fusedlib.evidence.statistics import median
from fusedlib.evidence.summary import Kernels
from fusedlib.evidence.timings import Point
from fusedlib.report.document import Block, Caption, Line, Table
from fusedlib.report.wording import extent, provenance


def layout_table(kernels: Kernels) -> list[Block]:
    found: dict[tuple[str, int], dict[str, Point]] = defaultdict(dict)
    for point in kernels.points:
        if point.timing.mode == "alone":
            fusion, _, layout = point.timing.case.partition(" ")
            found[fusion, point.timing.tokens][layout] = point
    rows: list[list[Line]] = []
    for (fusion, tokens), points in found.items():
        times = [f"{_us(point, OURS):,.2f}" for point in points.values()]
        ratios = [_us(point, COMPILED) / _us(point, OURS) for point in points.values()]
        floor = f"{points['packed'].floor_us:,.2f}"
        rows.append([fusion, f"{tokens:,}", *times, floor, extent(ratios, "{:.2f}x")])
    layouts = [f"{layout}, µs" for layout in next(iter(found.values()))]
    columns = ["op", "tokens", *layouts, "byte floor, packed", "compiled / function"]
    note = "Medians, timed alone in a CUDA graph. Odd widths are other sizes than the packed ones."
    return [Table(columns, rows, grouped=1), Caption(note), *provenance(kernels.runs, None)]


def _us(point: Point, arm: str) -> float:
    return median(point.timing.us[arm]).value
