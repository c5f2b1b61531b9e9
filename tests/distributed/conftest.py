import pytest
from ranks import World

from fuseline.distributed import placement


def join():
    placement.all("cpu")


@pytest.fixture(scope="session")
def on_ranks():
    """on_ranks(size, function, *arguments) gives each rank's result."""
    yield from running()


@pytest.fixture(scope="session")
def on_spatial_ranks():
    """Others, since `spatial=True` leaves its mark on a placement."""
    yield from running()


def running():
    worlds = {}

    def run(size, function, *arguments):
        if size not in worlds or not worlds[size].processes:
            worlds[size] = World(size)
            worlds[size].run(join)
        return worlds[size].run(function, *arguments)

    yield run
    for world in worlds.values():
        world.close()
