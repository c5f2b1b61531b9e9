import dataclasses
import gc
import importlib.util
import math
import os
import pickle

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

from fuseline.frontends.pytorch import tensors
from fuseline.ir.layout import reach
from fuseline.runtime.slots import assign_slots

# Shrinking would compile hundreds of kernels; HYPOTHESIS_EXAMPLES turns a run into a longer, random search.
SEARCH = int(os.environ.get("HYPOTHESIS_EXAMPLES", "0"))
settings.register_profile(
    "fuseline",
    derandomize=not SEARCH,
    max_examples=SEARCH or 12,
    database=None,
    deadline=None,
    phases=[Phase.explicit, Phase.generate],
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("fuseline")

# Tracing makes millions of objects, which the collector would otherwise walk over again and again.
gc.set_threshold(50_000, 20, 50)

HAS_GPU, HAS_TRITON = torch.cuda.is_available(), importlib.util.find_spec("triton") is not None
if not HAS_GPU:
    # Triton reads this when it is imported.
    os.environ["TRITON_INTERPRET"] = "1"

GUARD_BYTES = 256
# Any four or eight of these bytes are a NaN, which shows wherever a kernel reads what nobody wrote.
POISON = 0xFF


@pytest.fixture(autouse=True, scope="session")
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("FUSELINE_")]:
            patch.delenv(name)
        # Parallel workers have their folders within one that belongs to this run, and share the kernels there.
        folder = tmp_path_factory.getbasetemp()
        patch.setenv(
            "FUSELINE_CACHE", str((folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder) / "cache")
        )
        # Tests are of our kernels, also on shapes where PyTorch's would be chosen.
        patch.setenv("FUSELINE_FORCE", "1")
        # Other tests keep the other cores busy, so helper processes would only add their start.
        patch.setattr("fuseline.codegen.cpu.helpers.MOST_HELPERS", 1)
        yield


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.manual_seed(0)
    torch.compiler.reset()
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def _plans_anew(request, monkeypatch):
    """Tests change how plans are made, which no key says. Each plan still takes the form that it has on disk."""
    if not request.node.get_closest_marker("cached_plans"):
        for module in ("pytorch.piece", "onnx.model"):
            name = f"fuseline.frontends.{module}.remembered"
            monkeypatch.setattr(name, lambda _, build: pickle.loads(pickle.dumps(build())))


@pytest.fixture
def triton(monkeypatch):
    """Sends what the test computes to the Triton kernels: on the GPU if there is one, and else to the interpreter."""
    if not HAS_TRITON:
        pytest.skip("Triton has no release for this system")
    if HAS_GPU:
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
        torch.set_default_device("cuda")
    else:
        from triton.runtime import interpreter

        monkeypatch.setenv("FUSELINE_TARGET", "sm_90")
        # It spends two fifths of its time on overflow checks whose results it then ignores.
        builder = interpreter.interpreter_builder
        monkeypatch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
        monkeypatch.setattr(interpreter, "_patch_lang", _once_in_each_launch(interpreter._patch_lang))
    yield
    torch.set_default_device(None)


def _once_in_each_launch(patch_language):
    """The interpreter searches Triton's whole language anew at each call of a function like `tl.sum`."""
    patched = set()

    def patch(function):
        if not function.__module__ or not function.__module__.startswith("triton."):
            patched.clear()
        elif function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch_language(function)

    return patch


@pytest.fixture(params=["cpu", "triton"])
def back_end(request):
    if request.param == "triton":
        request.getfixturevalue("triton")
    return request.param


@pytest.fixture
def guarded_buffers(monkeypatch):
    """Poisons every buffer that a kernel is given, scratch included, and checks the bytes around it afterwards."""
    blocks = []

    def empty(value, device="cpu"):
        shape, strides, dtype = value.shape, value.strides, tensors.torch_dtype(value.dtype)
        size = (math.prod(shape) and reach(shape, strides)) * dtype.itemsize
        block = torch.full((size + 2 * GUARD_BYTES,), POISON, dtype=torch.uint8, device=device)
        blocks.append(block)
        storage = torch.from_dlpack(block[GUARD_BYTES : GUARD_BYTES + size]).untyped_storage()
        return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape, strides)

    def unshared(*arguments, **options):
        return [[value] for slot in assign_slots(*arguments, **options) for value in slot]

    monkeypatch.setattr(tensors, "empty", empty)
    monkeypatch.setattr("fuseline.runtime.launch.assign_slots", unshared)
    yield
    assert blocks, "no kernel ran"
    for block in blocks:
        assert (block[:GUARD_BYTES] == POISON).all() and (block[-GUARD_BYTES:] == POISON).all()
