import math
import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

from fuseline.compiler.cpu.pool import pool

# Shrinking would compile hundreds of kernels; HYPOTHESIS_EXAMPLES turns a run into a longer, random search.
SEARCH = int(os.environ.get("HYPOTHESIS_EXAMPLES", "0"))
settings.register_profile(
    "fuseline",
    derandomize=not SEARCH,
    max_examples=SEARCH or 30,
    database=None,
    deadline=None,
    phases=[Phase.explicit, Phase.generate],
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("fuseline")

GUARD_BYTES = 256
# Any four or eight of these bytes are a NaN, which shows wherever a kernel reads what nobody wrote.
POISON = 0xFF


@pytest.fixture(autouse=True, scope="session")
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("FUSELINE_")]:
            patch.delenv(name)
        patch.setenv("FUSELINE_CACHE", str(tmp_path_factory.mktemp("cache")))
        # Tests are of our kernels, also on shapes where PyTorch's would be chosen.
        patch.setenv("FUSELINE_FORCE", "1")
        yield


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.manual_seed(0)
    torch.compiler.reset()
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def guarded_buffers(monkeypatch):
    """Poisons every buffer that a kernel is given, scratch included, and checks the bytes around it afterwards."""
    blocks = []

    def empty(shape, strides, dtype):
        size = math.prod(shape) * dtype.itemsize
        block = torch.full((size + 2 * GUARD_BYTES,), POISON, dtype=torch.uint8)
        blocks.append(block)
        storage = torch.from_numpy(block.numpy()[GUARD_BYTES : GUARD_BYTES + size]).untyped_storage()
        return torch.empty(0, dtype=dtype).set_(storage, 0, shape, strides)

    monkeypatch.setattr(pool, "empty", empty)
    yield
    assert blocks, "no kernel ran"
    for block in blocks:
        assert (block[:GUARD_BYTES] == POISON).all() and (block[-GUARD_BYTES:] == POISON).all()
