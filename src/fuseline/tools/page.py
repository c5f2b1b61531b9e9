"""Draws a report as HTML with inline SVG: no scripts, and nothing to fetch."""

import math
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

import jinja2

OTHER_KERNELS = "other kernels"
KINDS = {
    "convolution": "#2a6fbb",
    "input gradient": "#2f9e8f",
    "weight gradient": "#8a5cc2",
    "input and weight gradient": "#b5558f",
    OTHER_KERNELS: "#e0952b",
    "fallbacks": "#cf4b4b",
    "not captured": "#8b9099",
}
# The plot's frame within the drawing.
LEFT, RIGHT, TOP, BOTTOM = 60, 740, 15, 315


@dataclass(frozen=True)
class _Scale:
    """A logarithmic axis over whole decades."""

    low: int
    high: int
    start: float
    end: float

    @classmethod
    def covering(cls, numbers: list[float], start: float, end: float) -> "_Scale":
        return cls(math.floor(math.log10(min(numbers))), math.floor(math.log10(max(numbers))) + 1, start, end)

    def __call__(self, number: float) -> float:
        return round(self.start + (math.log10(number) - self.low) / (self.high - self.low) * (self.end - self.start), 1)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        return [(self(10.0**power), f"{10.0**power:g}") for power in range(self.low, self.high + 1)]


def render_page(report: dict[str, Any], whole: bool) -> str:
    """A whole document, or a fragment for a notebook."""
    kernels = [kernel | {"kind": _kind(kernel["name"])} for kernel in report["kernels"]]
    parts = dict.fromkeys(KINDS, 0.0) | {"not captured": report["uncaptured_seconds"]}
    parts["fallbacks"] = sum(fallback["measured_seconds"] for fallback in report["fallbacks"])
    for kernel in kernels:
        parts[kernel["kind"]] += kernel["measured_seconds"]
    source = (files("fuseline.tools") / "page.html").read_text(encoding="utf-8")
    template = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True).from_string(
        source
    )
    return template.render(
        report | {"kernels": kernels}, whole=whole, colors=KINDS, parts=parts, plot=_roofline(report, kernels)
    )


def _kind(name: str) -> str:
    return max(filter(name.endswith, KINDS), key=len, default=OTHER_KERNELS)


def _roofline(report: dict[str, Any], kernels: list[dict[str, Any]]) -> dict[str, Any]:
    peak, bandwidth = report["peak_flops_per_second"] / 1e9, report["peak_bytes_per_second"] / 1e9
    # Kernels that are all launch overhead would stretch the axes and say nothing.
    shown = [k for k in kernels if k["flops"] and (k["bound"] != "overhead" or k["runner_up"])]
    points = [(k["flops"] / k["moved_bytes"], k["flops"] / k["measured_seconds"] / 1e9, k) for k in shown]
    ridge = peak / bandwidth
    x = _Scale.covering([ridge, *(point[0] for point in points)], LEFT, RIGHT)
    y = _Scale.covering([peak, bandwidth * 10.0**x.low, *(point[1] for point in points)], BOTTOM, TOP)
    corners = [(10.0**x.low, bandwidth * 10.0**x.low), (ridge, peak), (10.0**x.high, peak)]
    return {
        "frame": (LEFT, RIGHT, TOP, BOTTOM),
        "x": x,
        "y": y,
        "roof": " ".join(f"{x(a)},{y(b)}" for a, b in corners),
        "points": [
            (x(a), y(b), 2.5 + 22 * math.sqrt(k["measured_seconds"] / report["measured_seconds"]), k)
            for a, b, k in points
        ],
    }
