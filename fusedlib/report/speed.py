"""Tables and sentences about kernel timings."""

from collections import defaultdict
from collections.abc import Sequence

from fusedlib.evidence import timings
from fusedlib.evidence.kernel_records import COMPILED, OURS
from fusedlib.evidence.statistics import Estimate, median
from fusedlib.evidence.summary import Kernels
from fusedlib.evidence.timings import DECODE_TOKENS, LOSS, Point, geomean
from fusedlib.report.document import Block, Bullets, Folded, Line, Mark, Paragraph, Table
from fusedlib.report.style import in_reading_order
from fusedlib.report.wording import MODES, NONE, count, extent, factor, microseconds

DECODE = f"1 to {DECODE_TOKENS} tokens"
SLOWER = f"over {LOSS:.0%} slower than the fastest peer"
MARKS = "★ marks the fastest peer, and † a time below the byte floor."


def headline_table(first: str, groups: Sequence[tuple[Line, Sequence[Point]]]) -> Table:
    """A row for each group of points, and one for all of them in which each group counts once."""
    tops = [timings.at_largest(timings.in_mode(found, "alone")) for _, found in groups]
    sizes = {point.timing.tokens for top in tops for point in top}
    size = count(min(sizes), "token") if len(sizes) == 1 else "each row's most tokens"
    columns = [first, f"over vLLM, {DECODE}", f"over the fastest peer, {DECODE}"]
    columns += [f"over the fastest peer between GEMMs, {DECODE}", f"over the fastest peer, {size}"]
    columns += [f"share of copy bandwidth, {size}", f"points over {LOSS:.0%} slower"]
    rows: list[list[Line]] = []
    for (name, found), largest in zip(groups, tops, strict=True):
        rows.append(
            [
                name,
                *map(factor, _decode_means(found)),
                extent((s.value for point in largest if (s := point.speedup())), "{:.2f}x"),
                _shares(largest),
                _loss_count(found),
            ]
        )
    if len(groups) > 1:
        by_column = zip(*(_decode_means(found) for _, found in groups), strict=True)
        means = [factor(geomean([mean for mean in column if mean])) for column in by_column]
        everything = [point for _, found in groups for point in found]
        rows.append([Mark("all"), *means, NONE, NONE, _loss_count(everything)])
    return Table(columns, rows).without_empty_columns(NONE)


def subjects(found: Sequence[Point]) -> str:
    return " or ".join(dict.fromkeys(point.subject for point in found))


def by_case(found: Sequence[Point]) -> list[tuple[str, list[Point]]]:
    cases: dict[str, list[Point]] = defaultdict(list)
    for point in found:
        cases[point.timing.case].append(point)
    return list(cases.items())


def answer(found: Sequence[Point]) -> str:
    """How one fusion does in one mode, at few tokens and at many."""
    sentences = []
    best, vllm = (geomean(timings.decode_speedups(found, peer)) for peer in (None, "vllm"))
    if best:
        sizes = extent((p.timing.tokens for p in found if p.timing.tokens <= DECODE_TOKENS), "{}")
        unit = "token" if sizes == "1" else "tokens"
        sentences.append(
            f"At {sizes} {unit} it runs at {factor(best)} the speed of the fastest peer"
            + (f", and at {factor(vllm)} that of vLLM." if vllm else ".")
        )
    largest = [point for point in timings.at_largest(found) if point.bandwidth_share]
    if largest and largest[0].timing.tokens > DECODE_TOKENS:
        size = count(largest[0].timing.tokens, "token")
        sentences.append(f"At {size} it reaches {_shares(largest)} of copy bandwidth.")
    return " ".join(sentences)


def loss_sentence(found: Sequence[Point]) -> str:
    raced, lost = _raced(found), [point for point in found if point.is_loss]
    if not raced:
        return "No peer was timed beside it."
    modes = " or ".join(dict.fromkeys(MODES[point.timing.mode] for point in raced))
    return f"It is {SLOWER} at {len(lost) or 'none'} of {count(len(raced), 'point')} ({modes})."


def ratio_table(found: Sequence[Point]) -> Table:
    """The speed-up over the fastest peer, by case and token count."""
    sizes = sorted({point.timing.tokens for point in found})
    rows = []
    for case, members in by_case(found):
        cells = {point.timing.tokens: _speedup_cell(point) for point in members}
        rows.append([case, *(cells.get(size, NONE) for size in sizes)])
    return Table(["speed-up over the fastest peer, by tokens", *map("{:,}".format, sizes)], rows)


def points_table(found: Sequence[Point]) -> Table:
    libraries = in_reading_order(name for point in found for name in point.us)
    rows: list[list[Line]] = [
        [point.timing.case, MODES[point.timing.mode], f"{point.timing.tokens:,}"]
        + [_time_cell(point, name) for name in libraries]
        + [microseconds(Estimate(point.floor_us))]
        for point in found
    ]
    times = [f"{name}, µs" for name in (*libraries, "byte floor")]
    return Table(["case", "timed", "tokens", *times], rows)


def losses(found: Sequence[Point]) -> list[Block]:
    rows: list[list[Line]] = [
        [
            point.fusion,
            point.timing.case,
            MODES[point.timing.mode],
            f"{point.timing.tokens:,}",
            microseconds(point.us[point.subject]),
            str(point.fastest_peer),
            microseconds(point.us[str(point.fastest_peer)]),
            Mark(factor(point.speedup()), "bad"),
        ]
        for point in found
        if point.is_loss
    ]
    columns = ["fusion", "case", "timed", "tokens", f"{subjects(found)}, µs", "beaten by", "its µs"]
    first = int(len({point.fusion for point in found}) == 1)  # one fusion need not be named
    return [Table([*columns[first:], "speed-up"], [row[first:] for row in rows])] if rows else []


def floor_warning(found: Sequence[Point]) -> list[Block]:
    lines = [
        f"{point.fusion}, {point.timing.case}, {count(point.timing.tokens, 'token')}, "
        f"{MODES[point.timing.mode]} (floor {point.floor_us:,.2f} µs): "
        + ", ".join(f"{name} {point.us[name].value:,.2f}" for name in point.below_floor)
        for point in found
        if point.below_floor
    ]
    warning = (
        Mark(f"{count(len(lines), 'point')} with a time below the byte floor (†)."),
        " That beats the copy bandwidth of the same run, so it is no measure of memory speed: the "
        "bytes may have been in the cache, as a GEMM's fresh output is, or have been mostly reads.",
    )
    return [Paragraph(warning, "warning"), Folded("Which", [Bullets(lines)])] if lines else []


def missing(found: Sequence[Point]) -> list[Block]:
    """Each arm that was not timed somewhere, with the reason."""
    gaps: dict[tuple[str, str, str], list[Point]] = defaultdict(list)
    for point in found:
        for arm, reason in point.timing.missing.items():
            gaps[point.fusion, arm, reason].append(point)
    rows = []
    for (fusion, arm, reason), members in gaps.items():
        everywhere = len(members) == sum(point.fusion == fusion for point in found)
        cases = ", ".join(case for case, _ in by_case(members))
        sizes = extent((point.timing.tokens for point in members), "{:,}")
        where = "everywhere" if everywhere else f"{cases} (tokens: {sizes})"
        rows.append([fusion, arm, where, reason])
    return [Table(["fusion", "not timed", "where", "why"], rows, grouped=1)] if rows else []


def host_cost(benches: Sequence[Kernels]) -> list[Block]:
    """What a call costs the CPU when no CUDA graph hides it."""
    own = {OURS: "eager", COMPILED: "compiled", "triton": "bare Triton launch"}
    ours, theirs = [], {}
    for kernels in benches:
        if host := kernels.host:
            times = {arm: median(us) for arm, us in host.us.items() if arm in own}
            eager, bare = times.get(OURS), times.get("triton")
            cells = [microseconds(times.get(arm)) for arm in own]
            share = factor(timings.ratio(eager, bare) if eager and bare else None)
            ours.append([kernels.fusion, *cells, share])
            others = {arm: us for arm, us in host.us.items() if arm not in own}
            theirs[kernels.fusion] = timings.by_library(others)
    peers = in_reading_order(name for times in theirs.values() for name in times)
    rows = [
        [fusion, *(f"{times[name].value:.1f}" if name in times else NONE for name in peers)]
        for fusion, times in theirs.items()
        if times
    ]
    tables = [
        Table(["host cost", *(f"{name}, µs" for name in own.values()), "eager / bare"], ours),
        Table(["the peers' host cost, µs", *peers], rows),
    ]
    return [table for table in tables if table.rows]


def _decode_means(found: Sequence[Point]) -> list[Estimate | None]:
    alone, chained = timings.in_mode(found, "alone"), timings.in_mode(found, "between_gemms")
    asked = [(alone, "vllm"), (alone, None), (chained, None)]
    return [geomean(timings.decode_speedups(points, peer)) for points, peer in asked]


def _shares(found: Sequence[Point]) -> str:
    shares = [share for point in found if (share := point.bandwidth_share)]
    return extent(shares, "{:.0%}") + " (beats the copy)" * (max(shares, default=0) > 1)


def _raced(found: Sequence[Point]) -> list[Point]:
    return [point for point in found if point.subject in point.us and point.fastest_peer]


def _loss_count(found: Sequence[Point]) -> Line:
    lost = sum(point.is_loss for point in found)
    words = f"{lost} of {len(_raced(found))}"
    return Mark(words, "bad") if lost else words


def _time_cell(point: Point, library: str) -> Line:
    words = microseconds(point.us.get(library)) + " †" * (library in point.below_floor)
    return Mark(f"{words} ★") if library == point.fastest_peer else words


def _speedup_cell(point: Point) -> Line:
    speedup = point.speedup()
    words = f"{speedup.value:.2f}" + " †" * bool(point.below_floor) if speedup else NONE
    return Mark(f"{words} \N{BLACK DOWN-POINTING TRIANGLE}", "bad") if point.is_loss else words
