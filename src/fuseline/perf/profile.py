"""The file in which `fuseline calibrate` keeps what it has measured of a machine's speed."""

import json
import math
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from fuseline.perf.built_in import BUILT_IN, FAMILIES, Ceilings, Profile, Scores
from fuseline.perf.processor import nameless_identity
from fuseline.perf.work import Work
from fuseline.warning import warn

FORMAT = 1


def with_free_packing(profile: Profile) -> Profile:
    """For frozen weights, which are packed once. Each call still reads them from memory."""
    units = profile.unit_seconds
    return replace(profile, unit_seconds=units._replace(gathered_numbers=0, filter_bytes=units.swept_bytes))


def save_profile(profile: Profile, path: Path, identity: str) -> None:
    from fuseline.files import write_atomically

    content = {
        "format": FORMAT,
        "machine": identity,
        "unit_seconds": profile.unit_seconds._asdict(),
        "ceilings": profile.ceilings._asdict(),
        "scores": {family: scores._asdict() for family, scores in zip(FAMILIES, profile.scores, strict=True)},
    }
    write_atomically(path, json.dumps(content, indent=2).encode())
    load_profile.cache_clear()


@lru_cache(maxsize=8)
def load_profile(path: Path, identity: str) -> Profile:
    """The built-in profile stands in for a missing file, and with a warning for one that cannot be used."""
    try:
        return _parse(json.loads(path.read_bytes()), identity)
    except (FileNotFoundError, NotADirectoryError):
        return BUILT_IN
    except (OSError, ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        problem = f"it has no entry {error}" if isinstance(error, KeyError) else error
        warn(f"Fuseline ignores the profile {path}: {problem}. Run `fuseline calibrate` again.")
        return BUILT_IN


def _parse(content: Any, identity: str) -> Profile:
    if content["format"] != FORMAT:
        raise ValueError(f"its format is {content['format']!r}, and this version reads {FORMAT}")
    if content["machine"] != identity and content["machine"] != nameless_identity():
        raise ValueError(f"it was measured on {content['machine']!r}, and this is {identity!r}")
    # A term that was added since the file was written keeps its built-in value.
    units = BUILT_IN.unit_seconds._replace(**content["unit_seconds"])
    scores = tuple(Scores(**content["scores"][family]) for family in FAMILIES)
    profile = Profile(units, Ceilings(**content["ceilings"]), scores)
    groups: list[Work | Ceilings | Scores] = [units, profile.ceilings, *scores]
    for numbers in groups:
        for name, number in numbers._asdict().items():
            if not math.isfinite(number) or number < 0 or (number == 0 and not isinstance(numbers, Scores)):
                raise ValueError(f"its {name} is {number}")
    return profile
