"""What training loops and predictors do to a model, beyond calling it."""

import copy
import io
import itertools
import multiprocessing
import signal
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from support import Function, Ran, assert_close, import_monai, randomized
from torch import nn
from torch.utils.data import DataLoader

import fuseline
from fuseline.codegen.cpu import jit
from fuseline.frontends.pytorch import substitutions, torch_internals
from fuseline.ir.kernels import Correlate, CorrelateGradient
from fuseline.nn import FusedBatchNorm2d
from fuseline.runtime import kernels as code
from fuseline.runtime.pool import PAGE_BYTES, pool
from fuseline.runtime.runner import observing, recording
from fuseline.runtime.threads import pytorch_threads

needs_fork = pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="there is no fork here")


def smooth():
    """With no activation, no sign can flip on rounding."""
    layers = nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.InstanceNorm2d(8, affine=True), nn.Conv2d(8, 4, 3)
    return randomized(nn.Sequential(*layers))


def exact(model):
    return fuseline.uncompile(copy.deepcopy(model)).double()


def assert_trains(model, x):
    reference = exact(model)
    with recording() as events:
        result, expected = model(x), reference(x.double())
        gradient = torch.randn_like(result)
        ours = torch.autograd.grad(result, model[0].weight, gradient)
    assert Ran(events).kernels(CorrelateGradient)
    assert_close(result, expected)
    assert_close(*ours, *torch.autograd.grad(expected, reference[0].weight, gradient.double()))


@pytest.fixture
def x():
    return torch.randn(2, 3, 8, 9)


class Segmenter(nn.Module):
    """As in nnU-Net, the decoder holds the encoder too, so the state dict lists its tensors twice."""

    def __init__(self):
        super().__init__()
        stem = nn.Conv3d(1, 8, 3, padding=1), nn.InstanceNorm3d(8, affine=True), nn.LeakyReLU(inplace=True)
        self.encoder = nn.ModuleList([nn.Sequential(*stem), nn.Conv3d(8, 16, 3, (1, 2, 2), 1)])
        up = nn.ConvTranspose3d(16, 8, (1, 2, 2), (1, 2, 2))
        self.decoder = nn.ModuleDict({"encoder": self.encoder, "up": up, "head": nn.Conv3d(16, 8, 1)})

    def forward(self, x):
        skip = self.encoder[0](x)
        return self.decoder.head(torch.cat([self.decoder.up(self.encoder[1](skip)), skip], 1))


def test_nnunets_predictor():
    @torch.inference_mode()
    def predict(network, volume):
        before, total = torch.get_num_threads(), 0
        torch.set_num_threads(3)
        for fold in folds:
            network.load_state_dict(fold)
            for start in (0, 8):
                patch = volume[None, :, :, :, start : start + 16]
                prediction = network(patch)
                for axes in [(2,), (4,), (2, 3, 4)]:
                    prediction += network(patch.flip(axes)).flip(axes)
                prediction /= 4
                total = total + prediction
        torch.set_num_threads(before)
        return total

    folds = [randomized(Segmenter()).state_dict() for _ in range(2)]
    network, volume = fuseline.compile(Segmenter().eval()), torch.randn(1, 16, 16, 24)
    with recording() as events:
        result = predict(network, volume)
    assert len(Ran(events).kernels(Correlate)) == 16 * 4 and not Ran(events).fallbacks
    assert_close(result, predict(exact(network), volume.double()))


def test_training_goes_on_after_a_first_call_under_inference_mode():
    model, x = fuseline.compile(smooth()), torch.randn(2, 3, 64, 64)
    with torch.inference_mode():
        assert model(x).is_inference()
    assert_trains(model, x)


def test_gradients_accumulate_over_a_short_last_batch_while_layers_freeze_and_thaw():
    model = fuseline.compile(smooth())
    reference, batches = exact(model), torch.randn(5, 3, 8, 9).split(2)
    for batch, frozen in zip(batches, (True, False, False), strict=True):
        with recording() as events:
            for network, x in ((model, batch), (reference, batch.double())):
                network[0].requires_grad_(not frozen)
                network(x).square().sum().backward()
        assert len(Ran(events).kernels(CorrelateGradient)) == 2 - frozen
        assert (model[0].weight.grad is None) == frozen
    for ours, wanted in zip(model.parameters(), reference.parameters(), strict=True):
        assert_close(ours.grad, wanted.grad)


@pytest.mark.parametrize(("forward", "backward"), [(3, 1), (1, 3)])
def test_the_thread_count_may_change_between_the_passes(guarded_buffers, forward, backward):
    model, x = fuseline.compile(smooth()), torch.randn(4, 3, 40, 40)
    torch.set_num_threads(forward)
    result = model(x)
    gradient = torch.randn_like(result)
    expected = torch.autograd.grad(result, model.parameters(), gradient, retain_graph=True)
    torch.set_num_threads(backward)
    torch.testing.assert_close(torch.autograd.grad(result, model.parameters(), gradient), expected, rtol=0, atol=0)


def test_torch_save_takes_the_model_and_its_pooled_results():
    model, x, file = fuseline.compile(smooth()), torch.randn(4, 3, 64, 64), io.BytesIO()
    result = model(x).detach()
    torch.save((model, result), file)
    assert b"fuseline" not in file.getvalue()
    restored, saved = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert torch.equal(saved, result)
    assert_close(result, restored.double()(x.double()))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.without_compile
def test_export_to_onnx(x):
    reference = pytest.importorskip("onnx.reference")
    model, file = fuseline.compile(randomized(smooth().append(FusedBatchNorm2d(4))).eval()), io.BytesIO()
    result = model(x)
    torch.onnx.export(model, (x,), file, input_names=["x"], dynamo=False)
    (exported,) = reference.ReferenceEvaluator(file.getvalue()).run(None, {"x": x.numpy()})
    assert_close(result, torch.from_numpy(exported).double())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_monais_metadata_comes_through_and_causes_no_new_trace(x):
    data = import_monai().data
    model = fuseline.compile(smooth())
    assert_trains(model, x)
    images = [data.MetaTensor(image, torch.eye(4) * (2 + n), {"name": f"scan {n}"}) for n, image in enumerate(x)]
    with torch.compiler.set_stance("fail_on_recompile"), recording() as events:
        result = model(data.list_data_collate(images))
        result.square().sum().backward()
    assert Ran(events).kernels(CorrelateGradient) and torch.equal(result.as_tensor(), model(x))
    second = data.decollate_batch(result)[1]
    assert second.meta["name"] == "scan 1" and torch.equal(second.affine, images[1].affine)


def test_autocast_gives_eagers_dtypes_and_results(x):
    eager = smooth().extend([nn.BatchNorm2d(4), nn.ReLU()])
    model, gradient, results = fuseline.compile(copy.deepcopy(eager)), torch.randn(2, 4, 6, 7).bfloat16(), []
    for network in (model, eager):
        with torch.autocast("cpu"):
            result = network(x)
        results.append((result, *torch.autograd.grad(result, network.parameters(), gradient), *network.buffers()))
    torch.testing.assert_close(*results)
    assert model(x).dtype == torch.float32


@pytest.mark.parametrize("prepare", [fuseline.compile, partial(torch.compile, backend="fuseline", dynamic=True)])
def test_several_threads_make_the_first_call_at_once(prepare):
    layers = smooth()
    reference, model = exact(layers), prepare(Function(lambda self, x: self.layers(x), layers=layers))
    inputs, barrier = [torch.randn(2, 3, 8, width) for width in (9, 9, 10)], threading.Barrier(3)

    def step(network, x):
        result = network(x)
        return result, *torch.autograd.grad(result.square().sum(), next(network.parameters()))

    def steps(x):
        barrier.wait()
        return [step(model, x) for _ in range(3)]

    with ThreadPoolExecutor(3) as threads, warnings.catch_warnings():
        warnings.filterwarnings("error", ".*Fuseline")
        outcomes = list(threads.map(steps, inputs))
    for x, outcome in zip(inputs, outcomes, strict=True):
        with recording() as events:
            outcome.append(step(model, x))
        assert Ran(events).kernels(CorrelateGradient)
        for results in outcome:
            for result, wanted in zip(results, step(reference, x.double()), strict=True):
                assert_close(result, wanted)


@needs_fork
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("held", ["LLVM", "the tracer"])
def test_a_loader_worker_compiles_although_it_was_forked_while_another_thread_did(held):
    def collate(images):
        with torch.no_grad(), recording() as events:
            return model(torch.stack(images)), len(Ran(events).kernels(Correlate))

    def hold():
        with jit._lock if held == "LLVM" else torch._dynamo.convert_frame.compile_lock:
            holding.set()
            # A fork that waits for the lock sits this out. One that does not leaves its child with the lock taken.
            forked.wait(0.5)

    model, images = fuseline.compile(smooth()), torch.randn(8, 3, 50, 50)
    earlier = model(images[:4]).detach()
    holding, forked = threading.Event(), threading.Event()
    fuseline.empty_cache()
    threading.Thread(target=hold).start()
    holding.wait()
    batches = iter(DataLoader(images, 4, num_workers=1, collate_fn=collate, multiprocessing_context="fork", timeout=90))
    forked.set()
    results, kernels = zip(*batches, strict=True)
    expected = exact(model)(images.double())
    assert kernels == (2, 2)
    assert_close(torch.cat(results), expected)
    assert_close(earlier, expected[:4])


@pytest.mark.parametrize(
    ("module", "name", "presses", "waits"),
    [
        (torch._dynamo.output_graph.OutputGraph, "compile_subgraph", 1, True),
        (torch._dynamo.output_graph.OutputGraph, "compile_subgraph", 2, False),
        (substitutions, "_has_kernels", 1, True),
        (substitutions, "_has_kernels", 2, False),
        (code, "recalled", 1, False),
        (pool, "lend", 1, False),
    ],
)
def test_ctrl_c_in_the_first_call_waits_only_for_the_tracer(x, module, name, presses, waits):
    def pressing(*arguments, **keywords):
        if not went_on:
            for _ in range(presses):
                signal.raise_signal(signal.SIGINT)
            went_on.append(True)
        return original(*arguments, **keywords)

    model, original, went_on = fuseline.compile(smooth()), getattr(module, name), []
    code.compiled_kernel.cache_clear()
    # Processes that are started in the background ignore the signal.
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt), recording() as events:
        patch.setattr(module, name, pressing)
        model(x)
    assert signal.signal(signal.SIGINT, earlier) is signal.default_int_handler
    assert bool(went_on) == waits and not events
    assert_trains(model, x)


def holds_only_its_loans():
    """Each may begin and end within a page."""
    return pool.lent_bytes <= pool.held_bytes <= pool.lent_bytes + 2 * PAGE_BYTES * len(pool._lent)


def test_ctrl_c_after_any_kernel():
    def interrupt(*_):
        if next(countdown) == 0:
            raise KeyboardInterrupt

    model, x = fuseline.compile(smooth()), torch.randn(4, 3, 64, 64)
    with recording() as events:
        model(x).sum().backward()
    fuseline.empty_cache()
    lent = pool.lent_bytes
    for position in range(len(events)):
        countdown = itertools.count(position, -1)
        with observing(interrupt), pytest.raises(KeyboardInterrupt):
            model(x).sum().backward()
    assert pool.held_bytes > lent
    fuseline.empty_cache()
    assert pool.lent_bytes == lent and holds_only_its_loans()
    assert_trains(model, x)


def test_an_allocation_that_cannot_be_met_raises_eagers_error():
    model = fuseline.compile(Function(lambda _, x, y: x + y))
    column, row = torch.ones(1).expand(1 << 24, 1, 1), torch.ones(1).expand(1, 1, 1 << 24)
    with pytest.raises(RuntimeError, match=f"allocate {4 << 48} bytes"):
        model(column, row)
    with recording() as events:
        assert torch.equal(model(column[:500], row[..., :500]), torch.full((500, 1, 500), 2.0))
    assert Ran(events).kernels()


def test_beyond_the_limit_on_sizes_known_ones_stay_fast_and_there_is_one_warning(monkeypatch, caplog):
    monkeypatch.setattr(torch_internals, "RECOMPILE_LIMIT", 2)
    monkeypatch.setattr(torch._dynamo.convert_frame.log, "handlers", [caplog.handler])
    model, compiled = fuseline.compile(nn.Conv1d(3, 4, 3)), []
    with pytest.warns(UserWarning, match="Conv1d for 2 combinations") as warned:
        for x in (torch.randn(2, 3, width) for width in (8, 9, 10, 11, 8, 9)):
            with recording() as events:
                assert_close(model(x), exact(model)(x.double()))
            compiled.append(bool(events))
    assert compiled == [True, True, False, False, True, True]
    assert len([w for w in warned if w.category is UserWarning]) == 1 and "recompile_limit" not in caplog.text


def test_empty_cache_frees_what_no_model_holds_and_nothing_else(monkeypatch):
    fuseline.empty_cache()
    # The code that starts runs is loaded once, for good.
    pytorch_threads()
    loaded = weakref.WeakSet()
    monkeypatch.setattr(code, "Loaded", lambda image, load=code.Loaded: loaded.add(made := load(image)) or made)
    model, x = fuseline.compile(smooth()), torch.randn(4, 3, 64, 64)
    result = model(x).detach()
    expected, kernels, held = result.clone(), len(loaded), pool.held_bytes
    FusedBatchNorm2d(3)(x)
    assert len(loaded) > kernels > 0
    fuseline.empty_cache()
    assert len(loaded) == kernels and holds_only_its_loans() and pool.held_bytes < held
    assert torch.equal(model(x), expected) and torch.equal(result, expected)
    del model, result
    fuseline.empty_cache()
    assert not loaded
