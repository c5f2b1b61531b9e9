"""What the user sets through environment variables."""

import os
from contextlib import suppress
from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import NamedTuple

PACKED_MEBIBYTES = 512


class Debug(IntEnum):
    """What is printed to standard error. Each level includes those before it."""

    PLANS = 1
    GRAPHS = 2
    CODE = 3


class Settings(NamedTuple):
    cache: str | None
    cuda: bool
    """Use our kernels for CUDA tensors."""
    debug: int
    """Zero, or a level of `Debug`."""
    direct: bool
    """Never use Winograd convolution."""
    force: bool
    """Use our kernels even where PyTorch's are predicted to be faster."""
    limit: int | None
    """Take over only this many operators in the whole process."""
    off: bool
    """Leave everything to PyTorch."""
    packed_bytes: int
    """The most that one model keeps in packed weights."""
    pytorch_capability: str
    """The vector instructions that PyTorch was told to keep to, or nothing."""
    target: str | None
    """Plan for this CPU family in place of the host's, or run a GPU's kernels on CPU tensors."""
    threads: int | None
    """What OpenMP is told, which also holds for our own threads."""
    timeout: int
    """Seconds for which a rank waits for the others."""

    @property
    def cache_directory(self) -> Path:
        return _directory(self.cache)

    @property
    def profile_path(self) -> Path:
        return _profile_path(self.cache)


# Looked up on every call of a fused layer, where building paths would show.
@cache
def _directory(chosen: str | None) -> Path:
    if chosen:
        return Path(chosen)
    # Imported here, so that the GPU's kernels run from a clone on a machine where nothing can be installed.
    import platformdirs

    # A user with no home gets an error, or a path that still starts with "~" and would land in the working folder.
    with suppress(KeyError, OSError, RuntimeError):
        if (usual := platformdirs.user_cache_path("fuseline")).is_absolute():
            return usual
    return Path(os.devnull)


@cache
def _profile_path(chosen: str | None) -> Path:
    return _directory(chosen) / "profile.json"


def read_settings() -> Settings:
    return Settings(
        cache=os.environ.get("FUSELINE_CACHE") or None,
        cuda=_flag("FUSELINE_CUDA", default=True),
        debug=_number("FUSELINE_DEBUG") or 0,
        direct=_flag("FUSELINE_DIRECT"),
        force=_flag("FUSELINE_FORCE"),
        limit=_number("FUSELINE_LIMIT"),
        off=is_off(),
        packed_bytes=(PACKED_MEBIBYTES if (packed := _number("FUSELINE_PACKED_MIB")) is None else packed) << 20,
        pytorch_capability=os.environ.get("ATEN_CPU_CAPABILITY", ""),
        target=os.environ.get("FUSELINE_TARGET") or None,
        threads=int(threads) if (threads := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() else None,
        timeout=_number("FUSELINE_TIMEOUT", least=1) or 600,
    )


def is_off() -> bool:
    """For each call of a model, on which reading all the settings would show."""
    return _flag("FUSELINE_OFF")


def read_rank() -> tuple[int, int]:
    """This process's rank among those that torchrun or Slurm has started together, and their number."""
    # A batch script is told how many tasks its job may start, and is yet only one process.
    tasks = () if os.environ.get("ENVIRONMENT") == "BATCH" else [("SLURM_PROCID", "SLURM_NTASKS")]
    for names in ("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"), *tasks:
        rank, count = map(_number, names)
        if rank is not None and count is not None:
            if rank >= count:
                raise ValueError(f"{names[0]} is {rank} and {names[1]} is {count}; ranks count from zero")
            return rank, count
    return 0, 1


def read_rank_folder() -> Path | None:
    """For each attempt, torchrun gives every local rank a new folder, named by its number."""
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE")
    return Path(error_file).parent if error_file else None


def _flag(name: str, default: bool = False) -> bool:
    value = os.environ.get(name, "")
    if value not in ("", "0", "1"):
        raise ValueError(f"{name} is {value!r}; set it to 1 or 0")
    return value == "1" if value else default


def _number(name: str, least: int = 0) -> int | None:
    value = os.environ.get(name, "")
    if value and not (value.isdecimal() and int(value) >= least):
        raise ValueError(f"{name} is {value!r}; set it to a whole number from {least} up")
    return int(value) if value else None
