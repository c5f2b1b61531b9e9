"""The environment variables, all read here."""

import os
from dataclasses import dataclass
from pathlib import Path

import platformdirs


@dataclass(frozen=True)
class Settings:
    cache: str | None
    debug: bool
    """Print each graph and its plan."""
    direct: bool
    """Never use Winograd convolution."""
    target: str | None
    """Plan for this CPU family's lanes and registers in place of the host's."""

    @property
    def cache_directory(self) -> Path:
        return Path(self.cache) if self.cache else platformdirs.user_cache_path("fuseline")


def read_settings() -> Settings:
    return Settings(
        cache=os.environ.get("FUSELINE_CACHE") or None,
        debug=_flag("FUSELINE_DEBUG"),
        direct=_flag("FUSELINE_DIRECT"),
        target=os.environ.get("FUSELINE_TARGET") or None,
    )


def _flag(name: str) -> bool:
    value = os.environ.get(name, "")
    if value not in ("", "0", "1"):
        raise ValueError(f"{name} is {value!r}; set it to 1 or 0")
    return value == "1"
