import pytest

from fuseline.frontends.pytorch.piece import Piece
from fuseline.runtime.runner import Runner


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    """Right results prove nothing if PyTorch computed them. The mark `without_kernels` opts out, and
    `without_compile` is for kernels that are reached in another way."""
    original, launched, pieces = Runner.__call__, False, []

    # An observer would make the runner go step by step, which is not how users run it.
    def call(runner, arguments):
        nonlocal launched
        launched = launched or bool(runner.program.launches)
        return original(runner, arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Runner, "__call__", call)
        patch.setattr(Piece, "__init__", lambda *a, make=Piece.__init__, **k: pieces.append(1) or make(*a, **k))
        result = yield
    if not pyfuncitem.get_closest_marker("without_kernels"):
        assert launched, "none of our kernels ran"
        assert pieces or pyfuncitem.get_closest_marker("without_compile"), "nothing was compiled"
    return result


@pytest.fixture
def unforced(monkeypatch):
    """As users have it: the performance model says which convolutions are ours."""
    monkeypatch.delenv("FUSELINE_FORCE")
