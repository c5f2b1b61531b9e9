"""`fuseline calibrate`"""

import json
from typing import Annotated

import typer
from rich.table import Column, Table

from fuseline.cli.output import JsonFlag, console, track
from fuseline.process import require_pytorch
from fuseline.tools.names import CALIBRATION_SECONDS


def calibrate(
    seconds: Annotated[int, typer.Option(min=1, help="About how long to measure.")] = CALIBRATION_SECONDS,
    as_json: JsonFlag = False,
) -> None:
    """Measure this machine, so that kernels and predictions fit it. Run it while nothing else does."""
    require_pytorch("fuseline calibrate")
    from fuseline.perf.built_in import FAMILIES
    from fuseline.perf.machine import identity
    from fuseline.perf.profile import save_profile
    from fuseline.settings import read_settings
    from fuseline.tools import calibrate as calibrating

    path, profile = read_settings().profile_path, calibrating.calibrate(track, seconds)
    try:
        save_profile(profile, path, identity())
    except OSError as error:
        console(stderr=True).print(
            f"The profile could not be saved ({error}); set FUSELINE_CACHE to a writable folder."
        )
        raise typer.Exit(1) from error
    if as_json:
        print(json.dumps(json.loads(path.read_bytes()) | {"path": str(path)}, indent=2))
        return
    table = Table("Family", *(Column(name, justify="right") for name in ("Bandwidth", "Compute", "Held-out accuracy")))
    for family, scores in zip(FAMILIES, profile.scores, strict=True):
        table.add_row(family, *(f"{score:.0%}" for score in scores))
    flops, bandwidth = (ceiling / 1e9 for ceiling in profile.ceilings)
    console().print(table, f"Each thread reaches {flops:.0f} GFLOP/s and {bandwidth:.1f} GB/s.\nSaved to {path}")
