"""Draws the manual's chart: fuseline bench --json | python benchmarks/chart.py > docs/speed.svg"""

import json
import math
import sys

from fuseline.concepts.svg import FAINT, INK, element, picture, text

LEFT, WIDTH, TOP, BAR, PITCH = 110.0, 480.0, 40.0, 16.0, 48.0
COLOURS = {"training": "#0072b2", "inference": "#e69f00"}


def chart(outcomes):
    models = list(dict.fromkeys(outcome["model"] for outcome in outcomes))
    most, bottom = math.ceil(max(outcome["speedup"] for outcome in outcomes)), TOP + PITCH * len(models)
    parts = [text("speed, as a multiple of the fastest peer's", LEFT + WIDTH / 2, bottom + 34)]
    for tick in range(most + 1):
        x, colour = LEFT + WIDTH * tick / most, INK if tick == 1 else FAINT
        parts.append(element("path", d=f"M{x},{TOP - 8} V{bottom}", stroke=colour, stroke_width=0.6))
        parts.append(text(f"{tick}×", x, bottom + 12))
    parts += [text(model, LEFT - 8, TOP + PITCH * row + BAR, "end") for row, model in enumerate(models)]
    for index, (mode, colour) in enumerate(COLOURS.items()):
        parts.append(element("rect", x=LEFT + 100 * index, y=8, width=12, height=12, fill=colour))
        parts.append(text(mode, LEFT + 100 * index + 18, 14, "start"))
        for outcome in (outcome for outcome in outcomes if outcome["mode"] == mode):
            y, length = TOP + PITCH * models.index(outcome["model"]) + BAR * index, WIDTH * outcome["speedup"] / most
            parts.append(element("rect", x=LEFT, y=y, width=length, height=BAR - 1, fill=colour))
            parts.append(text(f"{outcome['speedup']:.2f}×", LEFT + length - 4, y + BAR / 2 - 1, "end", fill="white"))
    return picture(LEFT + WIDTH + 24, bottom + 50, parts)


if __name__ == "__main__":
    sys.stdout.buffer.write(chart(json.load(sys.stdin)).encode() + b"\n")
