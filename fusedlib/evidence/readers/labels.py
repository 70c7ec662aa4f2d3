"""What a heading, a column title or a file name says about the results under it."""

import re
from collections.abc import Collection, Sequence
from functools import lru_cache
from itertools import takewhile
from typing import Literal

Arm = Literal["off", "on"]
OTHER: dict[Arm, Arm] = {"off": "on", "on": "off"}


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


_NEGATIONS = _set("without no non not pre before disable disabled off")
_BRANCHES = _set("main master upstream")
_WORDS: dict[Arm, frozenset[str]] = {
    "off": _NEGATIONS | _BRANCHES | _set("baseline base unfused unpatched old original stock"),
    "on": _set("with post after enable enabled on fused patched pr new feat optimized optimised"),
}
_KIN: dict[Arm, frozenset[str]] = {
    "off": _set("reference ref older parent previous prior legacy vanilla default control naive"),
    "on": _set("our ours my mine proposed candidate newer follow followup improved"),
}
"""Words too weak to name an arm, but strong enough to keep a label from being the other one."""
_CHANGE = _set("this the my our change changes patch fusion fusions kernel kernels branch")
_FILLERS = _CHANGE | _set("result results arm")
_LEADS: dict[str, Arm] = {"without": "off", "no": "off", "before": "off"}
_LEADS |= {"with": "on", "after": "on"}
_SWITCHES = (("with",), ("without",), ("no",))
_RELEASES = _set("release stable last latest previous nightly")

_MODEL = re.compile(
    r"(?:[\w.-]+/)?(?:llama|qwen|deepseek|mi[sx]tral|gemma|glm|gpt\b|phi-?\d|kimi|\S*-\d+b\b)[\w.-]*",
    re.IGNORECASE,
)
_GPU = re.compile(
    r"(?:\b|(?<=\dx))(?:[AHV]100|[AH]800|G?[BH][23]00|H20|A10G?|L40S?|MI\d{3}[AX]?)\b",
    re.IGNORECASE,
)
_GPU_COUNT = re.compile(rf"(\d{{1,4}}) ?[x\xd7] ?(?:{_GPU.pattern})", re.IGNORECASE)
_SETTING = re.compile(r"(?<!seed)= ?(\d+)", re.IGNORECASE)
_UNDOING = re.compile(r"revert|remov|disabling|undo|rollback", re.IGNORECASE)
_REPEAT = re.compile(
    r"(?<![^\W_])(?:run|round|trial|rep(?:eat)?|iter(?:ation)?|pair)[\W_]*(\d{1,6})(?!\d)"
    r"|20\d\d-?\d\d-?\d\d(?:[-T_ ][\d:.-]+)?",
    re.IGNORECASE,
)
_SIZE = re.compile(
    r"(?<![^\W_])(batch(?:[ _-]size)?|bs|c(?=[=\d])|conc(?:urrency)?|[tedp]p|[io]sl|qps|rate"
    r"|(?:num_)?tokens|(?:\w+_)?len|(?:in|out)(?=[=\d]))[ _=:-]{0,2}(\d+(?:\.\d+)?k?)(?![^\W_])",
    re.IGNORECASE,
)
_LENGTHS = re.compile(
    r"\b(\d+k?) ?(?:in(?:put)?\W+(?=\d+k? ?out)|(?<=k)/(?=\d+k\b))(\d+k?)", re.IGNORECASE
)
_COMMIT = re.compile(r"(?<![^\W_])(?=[a-f]*\d)[\da-f]{7,40}(?![^\W_])")
_CHATTER = re.compile(
    r"^(?:tip|warning|info|error|fatal|starting|skipping|burstiness|(?:in|out)put tokens)\b"
    r"|\d\d:\d\d[:,<]|^export |^namespace\(|gen_kwargs|^sep=|^PS \w:|@[\w.-]+[: ].*[$#%>]"
    r"|^\W*(?:bash|sh|text|console|shell|json|log|python|details|summary)\W*$|%\||\.\.\.$"
    r"|^\$ |[\w~\])]\$(?: |$)|\bgit:\(|[\u279c\u276f]|^[a-z][\w.-]*[%#] |^[a-z]:\\.*>"
    r"|^(?!with|w/|before|after|baseline).*(?<!\S)--\w",
    re.IGNORECASE,
)
_MARKUP = re.compile(
    r"</?(?:summary|details|b|strong|h\d|html|head|body|meta|link|p|div)\b[^<>]*>|<!--.*?-->"
)
_DEEPEST = 4


@lru_cache(maxsize=4096)
def _words(label: str) -> tuple[str, ...]:
    text = _COMMIT.sub(" ", bare(label).lower())
    text = re.sub(r"= ?0\b", " false ", text)  # "fused=0" is not "fused"
    text = re.sub(r"\bw/?o\b", " without ", re.sub(r"\bw/(?!o\b)", " with ", text))
    return tuple(re.findall(r"[^\W\d_]+", text))


def _whole(words: Sequence[str]) -> Arm | None:
    """The arm, if every word speaks for it. "Without this PR" is off; "PR on main" is neither."""
    own = [word for word in words if word not in _FILLERS]
    if not own:
        return "on" if {"change", "patch", "fusion"} & set(words) else None
    if own[0] in _NEGATIONS:
        return "off" if set(own[1:]) <= _WORDS["on"] - {"on", "with", "after"} else None
    if own[0] == "with" and own[-1] in ("off", "disabled"):
        return _whole(own[:0:-1])
    return next((arm for arm, known in _WORDS.items() if set(own) <= known), None)


def arm_of(label: str) -> Arm | None:
    """The arm that the label as a whole names."""
    return _whole(_words(label))


def _before_remark(label: str) -> Arm | None:
    return arm_of(re.split(r"[(,:]| - ", label)[0])


def _leaning(label: str) -> Arm | None:
    """The arm of "with X", "before X" or "PR (X)", where X is unknown and says nothing against."""
    words = _words(label)
    lead = _before_remark(label) or _LEADS.get("".join(words[:1]))
    against = _WORDS["off"] if words and words[0] in _LEADS else _WORDS[OTHER[lead or "on"]]
    return None if against & set(words[1:]) else lead


def _rank(label: str) -> int:
    """How plainly the label speaks of an arm, from 0 to 3."""
    words = _words(label)
    mentions = set(words) & (_WORDS["off"] | _WORDS["on"] - {"on"}) or words[-1:] == ("on",)
    return 3 if arm_of(label) else 2 if _leaning(label) else int(bool(mentions))


def negates(title: str) -> bool:
    """Whether "on" under this column title would mean off, as under "disable_fusion"."""
    words = set(_words(title))
    return bool(words & {"disable", "disabled", "no", "skip", "without"}) and "/" not in title


def names_arm(label: str) -> bool:
    return _rank(label) >= 2


def arms_of(labels: Collection[str]) -> tuple[dict[str, Arm], str]:
    """The arms of labels that stand side by side, and the label that is one only by elimination.

    Words that all the labels share are set aside, unless they negate: "skip_fusion on" is not on.
    """
    if any(_UNDOING.search(label) for label in labels):  # "after revert" is not on
        return {label: arm for label in labels if (arm := arm_of(label))}, ""
    words = {label: _words(label) for label in labels}
    head = _agreeing(list(words.values()))
    tail = _agreeing([own[head:][::-1] for own in words.values()])
    shared = {word for own in words.values() for word in (*own[:head], *own[::-1][:tail])}
    negated = shared & (_NEGATIONS | {"skip", "unfused"})
    named: dict[str, Arm] = {}
    for label, said in words.items():
        if arm := arm_of(label) or (None if negated else _whole(said[head : len(said) - tail])):
            named[label] = arm
    leaning = {label: arm for label in labels if (arm := _leaning(label))} | named
    subjects = [set(said[1:]) for said in words.values() if said[:1] in _SWITCHES]
    unrelated = not named and len(subjects) > 1 and not set.intersection(*subjects)
    if len(set(leaning.values())) == 2 and not unrelated:  # as "no graphs" and "with FP8" are
        return leaning, ""
    rest = [label for label in labels if label not in named]
    if len(set(named.values())) != 1 or not all(rest) or not rest or not are_repeats(rest):
        return named, ""
    known, arm = min(named.items())
    own = set(words[rest[0]])
    # A branch may be older or newer than a release, and "fused v2" is no baseline of "fused".
    release = (own <= {"v", "vllm", "sglang"} or own & _RELEASES) and _BRANCHES & set(words[known])
    akin = own & ((_WORDS[arm] | _KIN[arm]) - (set() if arm_of(known) else shared))
    kernel = "fused" in words[known] and not arm_of(known)  # as in fused_moe beside cutlass_moe
    if release or kernel or (akin and _before_remark(rest[0]) != OTHER[arm]):
        return named, ""
    return named | dict.fromkeys(rest, OTHER[arm]), rest[0]


def _agreeing(labels: list[tuple[str, ...]]) -> int:
    """How many words they all start with."""
    return len(list(takewhile(lambda words: len(set(words)) == 1, zip(*labels, strict=False))))


def are_repeats(labels: Collection[str]) -> bool:
    """Whether the labels are the same but for a date, or a run number that counts from 0 or 1."""
    if len({tuple(_SETTING.findall(bare(label))) for label in labels}) > 1:  # as in "FUSE=0"
        return False
    distinct = {" ".join(re.findall(r"[^\W_]+(?:\.\d+)*", bare(label).lower())) for label in labels}
    counted = [re.fullmatch(r"(.*[^v\d. ]|) ?(\d{1,4})", label) for label in distinct]
    numbers = {int(match[2]) for match in counted if match}
    alike = all(counted) and len({match[1] for match in counted if match}) == 1
    return len(distinct) < 2 or (alike and numbers <= set(range(len(distinct) + 1)))


def bare(label: str) -> str:
    """The label without its run number and sizes."""
    return _SIZE.sub("", without_round(label[:200])).strip(" ,_-")


def without_round(label: str) -> str:
    return _REPEAT.sub("", label).replace("()", "").strip(" ,_-")


def round_in(label: str) -> int | None:
    match = _REPEAT.search(label[:200])
    return int(match[1]) if match and match[1] else None


def settings_in(texts: Sequence[str]) -> dict[str, float | str]:
    """The model, the GPU and the sizes, such as "batch 8" or "tp4", in these words."""
    found: dict[str, float | str] = {}
    for text in texts:
        found |= {key.lower(): value for key, value in _SIZE.findall(text[:200])}
        found |= {"isl": both[1], "osl": both[2]} if (both := _LENGTHS.search(text[:200])) else {}
        found |= {"gpu": gpu[0].upper()} if (gpu := _GPU.search(text[:200])) else {}
        found |= {"gpus": count[1]} if (count := _GPU_COUNT.search(text[:200])) else {}
        found |= {"model_id": model} if (model := model_in(text)) else {}
    return found


def model_in(text: str) -> str:
    """The first word that looks like a model's name, or ""."""
    words = (word.strip(".") for word in re.findall(r"[\w./-]+", text[:200]))
    return next((word for word in words if _MODEL.fullmatch(word) and not _rank(word)), "")


def heading(line: str) -> str:
    """The line without its decoration, or "" if it is a command, a prompt or a log's line."""
    if _CHATTER.search(line.strip()[:400]):
        return ""
    text = _MARKUP.sub("", line[:200])
    text = without_round(text).strip(' \t*_`=-:|,;"')
    return text[1:-1] if re.fullmatch(r"\([^()]*\)", text) else text


def outline(old: tuple[str, ...], new: Sequence[str]) -> tuple[str, ...]:
    """The headings in force: new ones replace as many old ones, and an arm replaces an arm."""
    arm = max(reversed(new), key=_rank, default="")
    new = [*([arm] if _rank(arm) and arm not in new[-_DEEPEST:] else []), *new[-_DEEPEST:]]
    kept = len(old) - len(new)
    if names_arm(arm) and names_arm(former := max(reversed(old), key=_rank, default="")):
        kept = old.index(former) - new.index(arm)
    return (*old[: max(kept, 0)], *new)


def label_and_section(headings: Sequence[str], own: Sequence[str]) -> tuple[str, tuple[str, ...]]:
    """The words most likely to name a result's arm, and the others. Its own titles come first."""
    texts = [*headings, *own]
    weights = [2 * _rank(text) for text in headings] + [max(2 * _rank(t) + 1.5, 3) for t in own]
    places = [i for i, text in enumerate(texts) if _rank(text) or _could_be_label(text)]
    best = max(reversed(places), key=weights.__getitem__, default=None)
    return "" if best is None else texts.pop(best), tuple(texts)


def _could_be_label(text: str) -> bool:
    return bool(re.search(r"\w", bare(text))) and not model_in(text)
