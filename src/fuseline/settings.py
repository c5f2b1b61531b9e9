"""The environment variables, all read here."""

import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path


@dataclass(frozen=True)
class Settings:
    cache: str | None
    cuda: bool
    """Use our kernels for CUDA tensors."""
    debug: bool
    """Print each graph and its plan."""
    direct: bool
    """Never use Winograd convolution."""
    force: bool
    """Use our convolution even where PyTorch's is predicted to be faster."""
    target: str | None
    """Plan for this CPU family in place of the host's, or run a GPU's kernels on CPU tensors."""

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

    return platformdirs.user_cache_path("fuseline")


@cache
def _profile_path(chosen: str | None) -> Path:
    return _directory(chosen) / "profile.json"


def read_settings() -> Settings:
    return Settings(
        cache=os.environ.get("FUSELINE_CACHE") or None,
        cuda=_flag("FUSELINE_CUDA"),
        debug=_flag("FUSELINE_DEBUG"),
        direct=_flag("FUSELINE_DIRECT"),
        force=_flag("FUSELINE_FORCE"),
        target=os.environ.get("FUSELINE_TARGET") or None,
    )


def _flag(name: str) -> bool:
    value = os.environ.get(name, "")
    if value not in ("", "0", "1"):
        raise ValueError(f"{name} is {value!r}; set it to 1 or 0")
    return value == "1"
