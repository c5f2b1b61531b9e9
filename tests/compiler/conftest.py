import pytest

from fuseline.runtime.runner import Runner


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    """Right results prove nothing if PyTorch computed them. The mark `without_kernels` opts out."""
    original, launched = Runner.__call__, False

    # An observer would make the runner go step by step, which is not how users run it.
    def call(runner, arguments):
        nonlocal launched
        launched = launched or bool(runner.program.launches)
        return original(runner, arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Runner, "__call__", call)
        result = yield
    assert launched or pyfuncitem.get_closest_marker("without_kernels"), "none of our kernels ran"
    return result


@pytest.fixture
def unforced(monkeypatch):
    """As users have it: the performance model says which convolutions are ours."""
    monkeypatch.delenv("FUSELINE_FORCE")
