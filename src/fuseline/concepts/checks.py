"""Checks of the numbers that engines, models and layers take as options."""


def as_count(name: str, value: float) -> int:
    """A float such as 1e5 will do."""
    if not value >= 1 or value % 1:
        raise ValueError(f"{name} must be a whole number above zero, not {value!r}")
    return int(value)


def require_positive(**settings: float) -> None:
    for name, value in settings.items():
        if not value > 0:
            raise ValueError(f"{name} must be above zero, not {value!r}")
