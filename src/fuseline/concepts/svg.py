"""The little SVG that the drawings need."""

from collections.abc import Iterable
from html import escape

INK, FAINT = "#1f2933", "#9aa5b1"


def element(tag: str, *children: str, **attributes: object) -> str:
    """Underscores in attributes' names become hyphens. Children are markup."""
    values = {name: f"{value:.1f}" if isinstance(value, float) else str(value) for name, value in attributes.items()}
    listed = "".join(f' {name.replace("_", "-")}="{escape(value)}"' for name, value in values.items())
    return f"<{tag}{listed}>{''.join(children)}</{tag}>"


def text(content: str, x: float, y: float, anchor: str = "middle", **attributes: object) -> str:
    """Centred vertically on `y`."""
    return element("text", escape(content), x=x, y=y + 4.5, text_anchor=anchor, **{"fill": INK, **attributes})


def picture(width: float, height: float, parts: Iterable[str]) -> str:
    # An opaque ground keeps it legible on a dark page.
    ground = element("rect", width=width, height=height, fill="white")
    return element(
        "svg",
        "\n".join(["", ground, *parts, ""]),
        xmlns="http://www.w3.org/2000/svg",
        width=width,
        height=height,
        viewBox=f"0 0 {width:.1f} {height:.1f}",
        font_family="sans-serif",
        font_size=13,
    )
