"""Whatever a release offered is still there: names, arguments with their places and defaults, and flags.

`python tests/test_releases.py` adds today's to `released.json`, which is for the day of a release.
"""

import dataclasses
import importlib
import importlib.util
import inspect
import json
from pathlib import Path

import pytest
import typer

from fuseline.cli import application

RELEASED = Path(__file__).with_name("released.json")
PACKAGES = "", ".nn", ".perf", ".record", ".record.burn", ".concepts", ".distributed", ".scans"


def arguments_of(function):
    """Each as it would be written in a call or a definition: `0:x`, `1:axis=0`, `*threads=None` or `**options`."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []

    def spelled(place, each):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            return "**" if each.kind is each.VAR_KEYWORD else "*"
        name = "" if each.kind is each.POSITIONAL_ONLY else each.name
        is_plain = isinstance(each.default, int | float | str | tuple | None)
        default = "" if each.default is each.empty else f"={each.default!r}" if is_plain else "=..."
        return f"{'*' if each.kind is each.KEYWORD_ONLY else f'{place}:'}{name}{default}"

    return [spelled(*each) for each in enumerate(parameters)]


def members_of(kind):
    ours = (base for base in kind.__mro__ if base.__module__.startswith("fuseline"))
    fields = (field.name for field in dataclasses.fields(kind)) if dataclasses.is_dataclass(kind) else ()
    return sorted(name for name in {*fields, *(name for base in ours for name in vars(base))} if name[0] != "_")


def flags_of(command, path):
    yield path, [name for each in command.params for name in (*each.opts, *each.secondary_opts) if name[0] == "-"]
    for name, inner in getattr(command, "commands", {}).items():
        yield from flags_of(inner, f"{path} {name}")


def offered():
    found = {}
    for package in ("fuseline" + each for each in PACKAGES if importlib.util.find_spec("fuseline" + each)):
        for name in (module := importlib.import_module(package)).__all__:
            found[f"{package}.{name}"] = arguments_of(item := getattr(module, name))
            for member in members_of(item) if inspect.isclass(item) else ():
                found[f"{package}.{name}.{member}"] = arguments_of(getattr(item, member, None))
    return found | dict(flags_of(typer.main.get_command(application), "fuseline"))


def is_kept(argument, now):
    """One that was required may have gained a default, and one that took only its keyword a place."""
    before, _, default = argument.partition("=")
    for other, _, others_default in (each.partition("=") for each in now):
        is_same = other == before or (before.endswith(":") and other.startswith(before))
        if (is_same or other.partition(":")[2] == before.removeprefix("*") != "") and default in ("", others_default):
            return True
    return False


def breaks(released, today):
    lost = [name for name in released if name not in today]
    for name in released.keys() & today.keys():
        lost += [f"{name}: {each}" for each in released[name] if not is_kept(each, today[name])]
        required = (each for each in today[name] if "=" not in each and each.strip("*") and each[0] != "-")
        lost += [
            f"{name}: now needs {each}" for each in required if not any(is_kept(old, [each]) for old in released[name])
        ]
    return lost


def test_all_that_was_released_is_still_offered():
    assert breaks(json.loads(RELEASED.read_text("utf-8")), offered()) == []


@pytest.mark.parametrize(
    "now", [["0:y", "1:axis=0"], ["0:x", "1:axis=1"], ["0:x", "*axis=0"], ["0:x", "1:axis=0", "*z"]]
)
def test_a_renamed_moved_changed_or_newly_required_argument_is_a_break(now):
    assert breaks({"f": ["0:x", "1:axis=0"]}, {"f": now})


if __name__ == "__main__":
    lines = (f"{json.dumps(name)}: {json.dumps(arguments)}" for name, arguments in sorted(offered().items()))
    RELEASED.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")
