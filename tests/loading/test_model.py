"""A loaded ONNX model as its users meet it: calls, threads, files and errors."""

import copy
import multiprocessing
import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto
from onnx.helper import make_node as node
from onnx_support import assert_as_onnx_runtime, assert_close, export, model_of, random
from support import Function, Ran, randomized
from torch import nn

import fuseline
from fuseline.ir.kernels import Pack
from fuseline.runtime import threads
from fuseline.runtime.runner import recording


def network():
    layers = nn.Conv3d(3, 17, 3), nn.InstanceNorm3d(17, affine=True), nn.LeakyReLU(), nn.Conv3d(17, 2, 3)
    return randomized(nn.Sequential(*layers))


def exact(module, x):
    return module.double()(torch.from_numpy(x.astype(float))).float().detach().numpy()


@pytest.fixture
def module():
    return network()


@pytest.fixture
def path(module, tmp_path):
    return export(module, (torch.randn(1, 3, 8, 8, 8),), tmp_path / "net.onnx", input_names=["x"], output_names=["y"])


@pytest.fixture
def external(path):
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="net.data", size_threshold=100)
    return path


def test_it_takes_any_size_layout_and_byte_order(module, path):
    model, x = fuseline.load(path), random(2, 3, 7, 11, 9)
    unaligned = numpy.frombuffer(b"\0" + x.tobytes(), "f", offset=1).reshape(x.shape)
    for given in (x, x[:1, :, 1:], numpy.asfortranarray(x), x[:, :, ::-1], x.astype(">f4"), unaligned):
        assert_close(model(given), exact(module, given))
    assert_close(model(x=x.tolist()), exact(module, x))
    assert_close(model(torch.from_numpy(x)).numpy(), exact(module, x))


def test_it_stands_in_for_a_session_with_several_inputs_and_outputs(tmp_path):
    module = Function(lambda self, a, b: ((y := self.layers(a) * b), y.argmax(1), a), layers=network())
    names = {"input_names": ["a", "b"], "output_names": ["scores", "labels", "same"]}
    file = export(
        module,
        (torch.randn(1, 3, 8, 8, 8), torch.randn(1)),
        tmp_path / "m.onnx",
        dynamic_axes={"a": {2: "depth"}},
        **names,
    )
    model, session, feed = (
        fuseline.load(file),
        onnxruntime.InferenceSession(file),
        {"b": random(1), "a": random(1, 3, 11, 8, 8)},
    )
    for ours, theirs in zip(model.get_inputs(), session.get_inputs(), strict=True):
        assert (ours.name, ours.shape, ours.type) == (theirs.name, theirs.shape, theirs.type)
    assert [(p.name, p.type) for p in model.get_outputs()] == [(p.name, p.type) for p in session.get_outputs()]
    assert_as_onnx_runtime(file, feed, ["ArgMax"])
    with warnings.catch_warnings(action="ignore"):
        (same, labels), called = model.run(["same", "labels"], feed), model(feed["a"], b=feed["b"])
    assert (labels == called[1]).all() and (same == feed["a"]).all() and not numpy.shares_memory(same, feed["a"])


def test_results_are_the_callers_own():
    nodes = [node("Relu", ["x"], ["y"]), node("Identity", ["y"], ["again"]), node("Neg", ["w"], ["constant"])]
    x, weights = random(4, 128, 128), {"w": random(3)}
    model = fuseline.load(model_of(nodes, {"x": x}, weights, ["y", "again", "constant", "w"]).SerializeToString())
    first, expected = model(x), [each.copy() for each in model(x)]
    for index, result in enumerate(first):
        assert (result == expected[index]).all()
        result += 1
    model(-x)
    assert all((a == b).all() and (c == b + 1).all() for a, b, c in zip(model(x), expected, first, strict=True))


@pytest.mark.parametrize("own", [False, True])
def test_several_threads_call_it_at_once_and_get_the_same_bits(path, own, monkeypatch):
    if own:
        monkeypatch.setattr("fuseline.process.is_forked", lambda: True)
    model, inputs = fuseline.load(path, threads=2 + 3 * own), [random(1, 3, 20, 20, 20 + n % 2) for n in range(40)]
    with ThreadPoolExecutor(4) as callers:
        results = list(callers.map(model, inputs))
    assert all((result == model(x)).all() for result, x in zip(results, inputs, strict=True))
    assert_close(results[0], model.compute_plainly(inputs[:1], False)[0])


def test_beside_pytorch_it_borrows_pytorchs_threads_if_there_are_enough():
    torch.set_num_threads(2)
    assert threads.best_threads(2) == (2, threads.pytorch_threads())
    assert threads.best_threads(3) == (3, threads.own_threads(os.getpid()))


@pytest.mark.skipif(os.name != "posix", reason="needs fork")
@pytest.mark.parametrize("count", [None, 7])
def test_it_works_after_a_fork(path, count):
    model, x = fuseline.load(path, count), random(1, 3, 20, 20, 20)
    expected = model(x)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: numpy.testing.assert_equal(model(x), expected), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


WARM = """
import sys, numpy, fuseline
x = numpy.linspace(0, 1, 3 * 729, dtype="f").reshape(1, 3, 9, 9, 9)
print(fuseline.load(sys.argv[1])(x).tobytes().hex())
print(*sorted({"torch", "onnx", "llvmlite.binding", "fuseline.plan.planner"} & set(sys.modules)))
"""


def test_a_warm_start_imports_nothing_large_and_outlives_a_damaged_cache_and_new_weights(external, tmp_path):
    def start():
        environment = os.environ | {"FUSELINE_CACHE": str(tmp_path / "cache")}
        return subprocess.check_output([sys.executable, "-c", WARM, external], env=environment, text=True).split()

    (result, *imported), warm = start(), start()
    assert "onnx" in imported and "torch" not in imported
    assert warm[0] == result and set(warm[1:]) <= {"llvmlite.binding"}
    assert warm[1:] == [] or (sys.platform, os.uname().machine) != ("linux", "x86_64")
    for entry in (tmp_path / "cache").rglob("*.kernel"):
        entry.write_bytes(entry.read_bytes()[:-9] + b"\xff" * 9)
    assert start()[0] == result
    data = external.with_name("net.data")
    data.write_bytes((2 * numpy.fromfile(data, "f")).tobytes())
    assert start()[0] != result


@pytest.mark.cached_plans
def test_a_plan_is_not_shared_between_thread_counts_settings_or_folded_weights(monkeypatch, tmp_path):
    x, calls = random(1, 4, 5), []
    from fuseline.frontends.onnx import planning

    monkeypatch.setattr(planning, "plan", lambda *given, plan=planning.plan: calls.append(1) or plan(*given))
    monkeypatch.setenv("FUSELINE_CACHE", str(tmp_path))
    for factor, count, direct in ((2, 1, "0"), (2, 1, "0"), (3, 1, "0"), (2, 2, "0"), (2, 1, "1")):
        monkeypatch.setenv("FUSELINE_DIRECT", direct)
        model = model_of([node("Mul", ["x", "w"], ["y"])], {"x": x}, {"w": numpy.float32(factor)})
        assert_close(fuseline.load(model.SerializeToString(), count)(x), factor * x)
    assert len(calls) == 4


def test_the_model_stays_as_it_was_loaded_when_its_files_go(module, external):
    model, x = fuseline.load(external), random(1, 3, 9, 9, 9)
    external.unlink(), external.with_name("net.data").write_bytes(b"")
    assert_close(model(x), exact(module, x))


def test_slow_fallbacks_get_one_warning():
    x = random(2, 3, 50, 50)
    model = fuseline.load(
        model_of([node("Relu", ["x"], ["r"]), node("LRN", ["r"], ["y"], size=3)], {"x": x}).SerializeToString()
    )
    with pytest.warns(UserWarning, match="above all LRN") as caught:
        model(x), model(x), model(x[:1])
    assert len(caught) == 1


def test_fuseline_off_leaves_it_all_to_the_reference(module, path, monkeypatch):
    monkeypatch.setenv("FUSELINE_OFF", "1")
    with pytest.warns(UserWarning, match="reference implementation"):
        report = fuseline.explain(model := fuseline.load(path), x := random(1, 3, 8, 8, 8))
    assert not report.kernels and report.convolutions == 2
    assert_close(model(x), exact(module, x))


def test_explain_and_verify_take_a_model_or_its_file(path, tmp_path):
    for subject, inputs in ((path, ()), (fuseline.load(path), (torch.randn(2, 3, 9, 9, 9),))):
        report, result = fuseline.explain(subject, *inputs), fuseline.verify(subject, *inputs)
        assert (report.convolutions_in_kernels, report.convolutions, report.fallbacks) == (2, 2, [])
        assert result.passed and 0 < result.comparisons[0].error < 2e-5 and result.convolutions_in_kernels == 2
        assert "Left to onnx" in repr(report) and report.kernels[0].layers[0] == "/0/Conv"
    report.to_html(tmp_path / "report.html")


def test_verify_notices_a_wrong_rule(path, monkeypatch):
    monkeypatch.setattr("fuseline.ir.activations.leaky", lambda builder, x, *_: builder.multiply(x, 0.5))
    assert not fuseline.verify(path)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m, x: m.run(None, {"image": x}), ValueError, "has no input 'image'; its inputs are 'x'"),
        (lambda m, x: m.run(["logits"], {"x": x}), ValueError, "has no output 'logits'; its outputs are 'y'"),
        (lambda m, x: m.run("y", {"x": x}), TypeError, "a list of output names"),
        (lambda m, x: m(), ValueError, "no value for 'x'"),
        (lambda m, x: m(x, x), ValueError, "got 2 inputs"),
        (lambda m, x: m("scan.nii"), TypeError, "is a str"),
        (lambda m, x: m(x.astype(float)), TypeError, "is float64, and the model takes float32"),
        (lambda m, x: m(x[0]), ValueError, r"\(3, 8, 8, 8\), and the model takes 5 axes"),
        (lambda m, x: m(x[:, :2]), ValueError, "takes 3 channels, and gets 2"),
        (lambda m, x: m(x[:, :1]), ValueError, "has 1 channel, and the model takes 3"),
        (lambda m, x: m(x[..., :4]), ValueError, "too small for its window"),
        (lambda m, x: m(torch.tensor(x, requires_grad=True)), ValueError, "requires a gradient"),
        (lambda m, x: m(numpy.broadcast_to(x[..., :1, :1, :1], (1, 3, *[9000] * 3))), MemoryError, "9000.* GiB"),
    ],
)
def test_bad_inputs(path, call, error, message):
    model, x = fuseline.load(path), random(1, 3, 8, 8, 8)
    with pytest.raises(error, match=message):
        call(model, x)
    assert model(x).shape == (1, 2, 4, 4, 4)


@pytest.mark.parametrize("source", ["x", "w"])
def test_a_small_input_that_needs_more_memory_than_there_is(source):
    nodes = [node("Expand", [source, "shape"], ["large"]), node("Add", ["large", "x"], ["y"])]
    model = model_of(nodes, {"x": random(1)}, {"shape": [10**5] * 3, "w": random(1)})
    with pytest.raises(MemoryError, match=r"Expand 'large' needs [\d,.]+ GiB"):
        fuseline.load(model.SerializeToString())(random(1))


@pytest.mark.parametrize(
    "damage",
    [lambda b: b[: len(b) // 2], lambda b: b[:-4], lambda _: b"", lambda _: b"version https://git-lfs", bytes.hex],
)
def test_a_truncated_or_foreign_file(path, damage):
    content = damage(path.read_bytes())
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(ValueError, match=r"net\.onnx is not a whole ONNX model"):
        fuseline.load(path)


def test_a_checkpoint_is_refused_and_an_archive_under_the_name_of_onnx_is_not_opened(tmp_path):
    for name, message in (("weights.pt", "no model's graph in it"), ("weights.onnx", "is a zip archive")):
        torch.save(network().state_dict(), tmp_path / name)
        with pytest.raises(ValueError, match=message):
            fuseline.load(tmp_path / name)
    with pytest.raises(FileNotFoundError, match="there is no file"):
        fuseline.load(tmp_path / "absent.onnx")


def test_an_operator_outside_the_standard_is_named():
    model = model_of([node("FusedConv", ["x"], ["y"], domain="com.microsoft")], {"x": random(1)})
    with pytest.raises(ValueError, match=r"'com\.microsoft\.FusedConv'"):
        fuseline.load(model.SerializeToString())


def test_external_data_that_is_missing_or_short(external):
    data = external.with_name("net.data")
    with pytest.raises(ValueError, match="by its path"):
        fuseline.load(external.read_bytes())
    data.write_bytes(data.read_bytes()[:-1])
    with pytest.raises(ValueError, match=r"net\.data is truncated"):
        fuseline.load(external)
    data.unlink()
    with pytest.raises(FileNotFoundError, match=r"'net\.data', which is missing"):
        fuseline.load(external)


@pytest.mark.parametrize("where", ["weight", "constant"])
@pytest.mark.parametrize("location", ["../outside", "{folder}/outside", "link"])
def test_data_outside_the_models_folder_is_not_read(tmp_path, location, where):
    (tmp_path / "outside").write_bytes(bytes(4))
    (folder := tmp_path / "model").mkdir()
    (folder / "link").symlink_to(tmp_path / "outside")
    tensor = TensorProto(name="w", dims=[1], data_type=TensorProto.FLOAT, data_location=TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value=location.format(folder=tmp_path))
    nodes = [node("Constant", [], ["w"], value=tensor)] * (where == "constant") + [node("Add", ["x", "w"], ["y"])]
    model = model_of(nodes, {"x": random(1)})
    model.graph.initializer.extend([tensor] * (where == "weight"))
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(ValueError, match="outside its own folder"):
        fuseline.load(folder / "m.onnx")


def test_a_download_cache_of_links_loads(module, external, tmp_path):
    (folder := tmp_path / "snapshot").mkdir()
    for name in ("net.onnx", "net.data"):
        (folder / name).symlink_to(tmp_path / name)
    assert_close(fuseline.load(folder / "net.onnx")(x := random(1, 3, 8, 8, 8)), exact(module, x))


def test_sizes_share_one_budget_for_packed_weights(tmp_path, monkeypatch):
    def packed(width):
        with recording() as events:
            result = model(x := random(1, 160, 1, width))
        assert_close(result, exact(copy.deepcopy(layers), x))
        return len(Ran(events).kernels(Pack))

    # Each layer takes more than half a MiB.
    layers = nn.Sequential(nn.Conv2d(160, 1024, 1), nn.Conv2d(1024, 160, 1))
    monkeypatch.setenv("FUSELINE_PACKED_MIB", "1")
    model = fuseline.load(export(layers, torch.randn(1, 160, 1, 3), tmp_path / "wide.onnx"))
    assert [packed(width) for width in (3, 3, 5, 3)] == [2, 1, 2, 2]
