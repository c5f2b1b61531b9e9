import copy
import json
import re
import time
from html.parser import HTMLParser

import pytest
import torch
from rich.cells import cell_len
from support import Function
from torch import nn

import fuseline
from fuseline.tools.report import FallbackReport, KernelReport, Report
from fuseline.tools.workloads import UNet3d

ODD_NAME = "<script>alert(1)<\\script> [bold]"


def network():
    body = nn.Sequential(nn.Conv3d(2, 16, 3), nn.BatchNorm3d(16), nn.ReLU(), nn.Conv3d(16, 16, 3), nn.Dropout())
    return Function(lambda self, x: self.last(self.body(x)), body=body, last=nn.Softplus())


def test_it_names_kernels_and_fallbacks_and_leaves_the_model_alone():
    model, x = network(), torch.randn(2, 2, 20, 20, 20, requires_grad=True)
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    report = fuseline.explain(model, x)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(leaf.grad is None for leaf in (x, *model.parameters())) and "forward" not in vars(model)

    kernels = {kernel.name: kernel for kernel in report.kernels}
    assert {
        f"body.{layer} {kind}" for layer in (0, 3) for kind in ("convolution", "input gradient", "weight gradient")
    } <= set(kernels)
    assert kernels["body.0 convolution"].layers == ["body.0", "body.1"]
    second = kernels["body.3 convolution"]
    assert second.algorithm.startswith("Winograd") and second.runner_up != second.algorithm
    # The plan is for a typical batch, so on this one the runner-up may be a little ahead.
    assert 0.8 < second.runner_up_seconds / second.predicted_seconds < 3
    assert second.flops < 2 * 2 * 16**3 * 16 * 16 * 27 / 2
    assert second.compute_utilization == pytest.approx(
        second.flops / second.measured_seconds / report.peak_flops_per_second
    )
    softplus = next(fallback for fallback in report.fallbacks if fallback.op == "aten.softplus")
    assert (softplus.layers, softplus.reason) == (["last"], "there is no kernel for this operator")
    assert json.loads(json.dumps(report.to_dict()))["kernels"][0]["name"] == report.kernels[0].name
    assert "aten.softplus" in str(report) and "<table>" in report._repr_html_()
    assert not any(kernel.backward for kernel in fuseline.explain(model.eval(), x).kernels)


def test_people_read_plain_words_where_programs_read_the_planners(monkeypatch):
    monkeypatch.setattr("fuseline.tools.report.SMALLEST_SHARE_SHOWN", 0)
    report = fuseline.explain(nn.Sequential(nn.BatchNorm1d(4), nn.ReLU()), torch.randn(2, 4, 30))
    kernels = {(kernel["name"], kernel["algorithm"]) for kernel in report.to_dict()["kernels"]}
    assert {("0 sweep", "sweep"), ("0 merge", "merge")} <= kernels
    for text in (str(report), Page(report._repr_html_()).text):
        assert "0 pointwise pass" in text and "0 statistics" in text and not re.search("sweep|merge", text)


def test_at_80_columns_no_name_is_cut_and_the_numbers_line_up():
    def kernel(layers, seconds):
        choice = "depthwise Winograd 4x4x1", "depthwise Winograd 2x2x1", 1.0
        name = f"{layers[0]} input and weight gradient" if layers[1:] else f"{layers[0]} convolution"
        return KernelReport(name, True, layers, [], *choice, 0.5, seconds, 1.25, 0.5, "arithmetic", 1e9, 1e6)

    deep = [f"model.1.submodule.1.submodule.2.conv.unit0.{part}" for part in ("conv", "adn.N", "adn.A")]
    kernels = [kernel(["stem"], 0.25), kernel(deep, 12.5), kernel(["層\x1b[2J"], 0.75)]
    reason = "there is no kernel for this operator on tensors of this many axes, or for this mode of it"
    fallback = FallbackReport("aten._scaled_dot_product_flash_attention_for_cpu_backward", reason, 0.001, [])
    lines = str(Report("UNet", True, "avx2", 2, False, 1e11, 1e10, kernels, [fallback], 0.0, 10**6)).splitlines()

    assert max(map(cell_len, lines)) <= 80
    whole = [kernels[0].name, kernels[1].name, *deep, "層\\x1b[2J convolution", kernels[0].runner_up, fallback.op]
    assert [name for name in whole if not any(name in line for line in lines)] == []
    assert reason in " ".join(map(str.strip, lines))
    numbers = [line for line in lines if re.search(r"500\.00 ms +\d+\.00 ms +125% +50% +arithmetic$", line)]
    assert len(numbers) == 3 and set(map(cell_len, numbers)) == {cell_len(lines[0])}
    assert lines[1].startswith("stem convolution") and lines[1] in numbers


def test_code_that_is_never_captured_is_counted():
    wait = torch.compiler.disable(lambda: time.sleep(0.05))
    model = Function(lambda self, x: wait() or self.layer(x), layer=nn.Conv1d(2, 2, 1))
    assert fuseline.explain(model, torch.randn(1, 2, 9)).uncaptured_seconds >= 0.05


def test_a_model_with_no_kernels_still_gets_a_report(tmp_path):
    report = fuseline.explain(nn.Softplus(), torch.randn(3))
    report.to_html(tmp_path / "report.html")
    assert report.kernels == [] and "aten.softplus" in (tmp_path / "report.html").read_text()


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def test_the_page_stands_alone_and_layer_names_stay_text(tmp_path):
    model = nn.Sequential()
    model.add_module(ODD_NAME, nn.Conv2d(8, 8, 3))
    report = fuseline.explain(model, torch.randn(1, 8, 30, 30))
    report.to_html(tmp_path / "report.html")
    page = Page((tmp_path / "report.html").read_text())
    assert {"svg", "circle", "polyline"} <= page.tags and "script" not in page.tags
    assert not page.attributes & {"src", "href"}
    assert f"{ODD_NAME} convolution" in page.text and f"{ODD_NAME} convolution" in str(report)


@pytest.mark.parametrize("mode", ["training", "inference", "frozen"])
def test_a_prediction_agrees_with_the_plan_that_runs_and_compiles_nothing(mode, monkeypatch):
    model, shape = UNet3d((16, 32)).train(mode == "training"), (1, 1, 24, 24, 24)
    if mode == "frozen":
        # Packing is most of the work of a wide layer on a small input.
        model, shape = fuseline.compile(nn.Conv3d(64, 64, 3).eval(), freeze=True), (1, 64, 6, 6, 6)
    report = fuseline.explain(model, torch.randn(shape))
    monkeypatch.setattr("fuseline.codegen.cpu.generate.generate", None)
    prediction = fuseline.predict(model, shape)
    assert prediction.step_seconds == pytest.approx(
        sum(kernel.predicted_seconds for kernel in report.kernels), rel=0.02
    )
    assert prediction.peak_bytes == pytest.approx(report.peak_bytes, rel=0.02)


def test_a_prediction_for_a_volume_that_no_memory_holds():
    model = nn.Sequential(nn.Conv3d(1, 32, 3, padding=1), nn.BatchNorm3d(32), nn.ReLU()).eval()
    few, many = (fuseline.predict(model, (8, 1, 1024, 1024, 1024), threads=threads) for threads in (2, 16))
    assert few.peak_bytes == pytest.approx(8 * 32 * 1024**3 * 4, rel=1e-3)
    assert few.step_seconds / many.step_seconds == pytest.approx(8, rel=0.1)


def test_a_model_that_cannot_be_predicted_says_why():
    with pytest.raises(ValueError, match=r"cannot be traced whole on an input of shape \(1, 3, 9, 9, 9\)"):
        fuseline.predict(network(), (1, 3, 9, 9, 9))
    with pytest.raises(TypeError, match=r"predict: expected a torch\.nn\.Module, got str"):
        fuseline.predict("resnet", (1,))


def test_predictions_see_through_views_and_price_attention():
    shape, layer = (2, 4, 256, 256), nn.Conv2d(4, 4, 1)
    viewed = Function(lambda self, x: self.layer(x).flatten(1).softmax(1), layer=layer).eval()
    assert fuseline.predict(viewed, shape).peak_bytes == pytest.approx(2 * 4 * 2 * 4 * 256 * 256, rel=0.01)
    attention = Function(lambda _, x: nn.functional.scaled_dot_product_attention(x, x, x))
    product = fuseline.perf.model_of("matrix_product").execution_time_fn((4096, 4096), (4096, 64))
    assert fuseline.predict(attention, (1, 1, 4096, 64)).step_seconds > product


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.dilated = nn.Conv2d(32, 32, 3, padding=6, dilation=6)
        self.step = self._step

    def _step(self, x):
        return self.dilated(x)

    def forward(self, x):
        return self.step(x)


def test_a_layer_behind_a_bound_method_keeps_its_name_and_its_dead_taps_count_as_no_arithmetic(monkeypatch):
    monkeypatch.setenv("FUSELINE_FORCE", "1")
    report = fuseline.explain(nn.Sequential(Block()).eval(), torch.randn(1, 32, 8, 8))
    (kernel,) = (each for each in report.kernels if each.name == "0.dilated convolution")
    # Along each axis, 8 + 2 + 2 pairs of an output and a tap meet the input.
    assert kernel.flops == pytest.approx(2 * 32 * 32 * 12**2)
