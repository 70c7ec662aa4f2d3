"""One colour and one marker per back end, the same in every figure.

The colours are chosen so that people with any common colour blindness can tell them apart.
"""

import html
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from fusedlib.evidence.kernel_records import OURS
from fusedlib.evidence.model_records import CHAIN_OPS


@dataclass(frozen=True)
class Look:
    colour: str
    marker: str

    def trace(self, dash: str = "solid", width: float = 2) -> dict[str, Any]:
        """Keywords for a plotly scatter trace."""
        return {
            "line": {"color": self.colour, "dash": dash, "width": width},
            "marker": {"color": self.colour, "symbol": self.marker, "size": 8},
        }


NEUTRAL = Look("#767676", "circle-open")
"""For what is no back end: the byte floor, the off-against-off control."""

_LOOKS = {
    OURS: Look("#0072B2", "circle"),
    "vllm": Look("#E69F00", "square"),
    "flashinfer": Look("#009E73", "diamond"),
    "aiter": Look("#D55E00", "triangle-up"),
    "sglang": Look("#CC79A7", "triangle-down"),
    "inductor": Look("#56B4E9", "cross"),
    "pytorch": Look("#8C6D31", "x"),
}
_READING_ORDER = (
    *("overview", "decode_layer"),
    *("rms_norm_quant", "rope", "grouped_topk", "qk_norm_rope", "mla_norm_quant"),
    *("all", "serving", "rope_cache", "silu_mul_quant", "fp8_linear"),
    *(*CHAIN_OPS, *_LOOKS),
)


def look(library: str) -> Look:
    """A user's own kernel, whatever its name, is a black star."""
    return _LOOKS.get(library, Look("#000000", "star"))


def label(text: str) -> str:
    """Text for a figure. plotly reads tags in its labels, and MathJax dollar signs."""
    return html.escape(text, quote=False).replace("$", "&#36;")


def axis_title(title: str, *source: str) -> str:
    """With small lines below it that say where the figure's numbers come from."""
    lines = [f'<span style="font-size:11px">{label(line)}</span>' for line in source]
    return "<br>".join([title, *lines])


def menu(names: Sequence[str]) -> dict[str, Any]:
    """A menu that shows the traces of one name. `names` has each trace's."""
    buttons = [
        {"label": label(name), "args": [{"visible": [other == name for other in names]}]}
        for name in dict.fromkeys(names)
    ]
    return {"buttons": buttons, "x": 0, "xanchor": "left", "y": 1.02, "yanchor": "bottom"}


def layout(height: int) -> dict[str, Any]:
    """A layout that stays readable from a phone's width up."""
    axis = {"gridcolor": "#e8ebef", "zeroline": False, "automargin": True, "title_standoff": 8}
    return {
        "template": {"layout": {"xaxis": axis, "yaxis": axis}},
        "plot_bgcolor": "white",
        "height": height,
        "margin": {"l": 10, "r": 10, "t": 30, "b": 10},
        "font": {"family": "system-ui, sans-serif", "size": 13, "color": "#1c2430"},
        "legend": {"orientation": "h", "x": 0, "y": 1.02, "yanchor": "bottom"},
        "dragmode": False,
    }


def in_reading_order(names: Iterable[str]) -> list[str]:
    """Pages, fusions or libraries in the report's order, with unknown ones last."""
    rank = {name: index for index, name in enumerate(_READING_ORDER)}
    return sorted(set(names), key=lambda name: (rank.get(name, len(rank)), name))
