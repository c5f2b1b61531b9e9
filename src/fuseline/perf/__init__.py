"""The machine, and what work costs on it. Nothing here launches a kernel."""

__all__: list[str] = []
