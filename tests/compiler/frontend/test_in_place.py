import copy
import gc
import inspect
import io
import pickle
import weakref

import pytest
import torch
from support import Function, Ran, assert_close, needs_torchscript
from torch import nn

import fuseline
from fuseline.ir.kernels import Correlate
from fuseline.runtime.runner import recording


def small():
    return nn.Sequential(nn.Conv2d(3, 5, 3), nn.BatchNorm2d(5), nn.ReLU())


@pytest.fixture
def x():
    return torch.randn(2, 3, 8, 9)


def uses_kernels(model, x):
    """Also checks the result, against the weights that the model has now."""
    expected = fuseline.uncompile(copy.deepcopy(model)).double()(x.double())
    with recording() as events:
        assert_close(model(x), expected)
    return bool(Ran(events).kernels(Correlate))


def test_compile_and_uncompile_change_nothing_but_speed(x):
    model = small()
    keys, signature = list(model.state_dict()), inspect.signature(model.forward)
    assert fuseline.compile(fuseline.compile(model)) is model
    assert (type(model), list(model.state_dict()), inspect.signature(model.forward)) == (nn.Sequential, keys, signature)
    assert uses_kernels(model, x)
    assert fuseline.uncompile(fuseline.uncompile(model)) is model
    assert not uses_kernels(model, x)


def test_modes_sizes_and_new_weights_are_all_seen(x):
    model = fuseline.compile(small())
    assert uses_kernels(model, x)
    model.eval()
    for batch in range(1, 11):
        assert uses_kernels(model, torch.randn(batch, 3, 8, 9))
    with torch.inference_mode():
        assert uses_kernels(model, x)
        model[0].weight.data.mul_(-2)
        assert uses_kernels(model, x)
    model.load_state_dict(small().state_dict())
    assert uses_kernels(model, x)


def test_many_models_are_all_compiled():
    for channels in range(1, 11):
        assert uses_kernels(fuseline.compile(nn.Conv1d(channels, 2, 1)), torch.randn(1, channels, 9))


def test_a_deep_copy_is_compiled_and_runs_its_own_weights(x):
    model = fuseline.compile(small())
    model(x)
    twin = copy.deepcopy(model)
    nn.init.normal_(twin[0].weight)
    assert uses_kernels(twin, x)
    assert not torch.allclose(twin(x), model(x))


def test_an_unpickled_model_comes_back_uncompiled_and_compiles_again(x):
    model = fuseline.compile(small())
    model(x)
    restored = pickle.loads(pickle.dumps(model))
    assert not uses_kernels(restored, x)
    assert uses_kernels(fuseline.compile(restored), x)


def test_a_compiled_model_can_be_freed(x):
    model = fuseline.compile(small())
    model(x).sum().backward()
    reference = weakref.ref(model[0].weight)
    del model
    gc.collect()
    assert reference() is None


def test_a_hook_registered_after_the_first_call_fires(x):
    model, seen = fuseline.compile(small()), []
    model(x)
    model[0].register_forward_hook(lambda module, inputs, output: seen.append(output))
    model(x)
    assert_close(seen[0], model[0](x).double())


@pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")
@needs_torchscript
def test_export_tracing_and_scripting_see_the_plain_model(x):
    model = fuseline.compile(small().eval())
    expected = model(x).double()
    traced, file = torch.jit.trace(model, x), io.BytesIO()
    torch.jit.save(traced, file)
    for plain in (torch.export.export(model, (x,)).module(), traced, torch.jit.script(model)):
        assert_close(plain(x), expected)
    assert_close(torch.vmap(model)(x[None])[0], expected)


class Tagged(torch.Tensor):
    pass


def test_a_tensor_subclass_goes_in_and_comes_out(x):
    model = fuseline.compile(small())
    expected = model(x)
    with recording() as events:
        result = model(x.as_subclass(Tagged))
    assert type(result) is Tagged and Ran(events).kernels(Correlate)
    gradients = [torch.autograd.grad(y.square().sum(), model[0].weight) for y in (result, expected)]
    assert torch.equal(gradients[0][0], gradients[1][0])


@pytest.mark.without_kernels
def test_what_cannot_be_compiled_in_place_is_refused():
    with pytest.raises(TypeError, match=r"got builtin_function_or_method.*torch\.compile"):
        fuseline.compile(torch.relu)
    model = small()
    model.forward = replacement = lambda x: x
    with pytest.raises(ValueError, match="forward replaced"):
        fuseline.compile(model)
    assert model.forward is replacement


@pytest.mark.parametrize("shape", [(2, 4, 8, 9), (2, 3, 2, 2), (1, 3, 3, 3), (3, 8)])
@pytest.mark.without_kernels
def test_bad_input_fails_as_in_eager(shape):
    with pytest.raises((RuntimeError, ValueError)) as eager:
        small()(torch.randn(shape))
    with pytest.raises(eager.type) as ours:
        fuseline.compile(small())(torch.randn(shape))
    assert (ours.type, str(ours.value)) == (eager.type, str(eager.value))


@pytest.mark.without_kernels
def test_a_model_that_only_the_tracer_rejects_runs_eagerly_once_with_a_warning():
    model = Function(lambda self, x: self.norm(x.transpose(1, 2)).view(2, -1), norm=nn.BatchNorm1d(3))
    x = torch.randn(2, 5, 3)
    expected = copy.deepcopy(model)(x)
    with pytest.warns(UserWarning, match="runs without Fuseline"):
        assert torch.equal(fuseline.compile(model)(x), expected)
    assert model.norm.num_batches_tracked == 1


def around_a_graph_break(rest, **layers):
    def forward(self, x):
        x = self.first(x)
        torch._dynamo.graph_break()
        return rest(self, x)

    return Function(forward, first=nn.BatchNorm1d(5), **layers)


@pytest.mark.without_kernels
def test_what_the_tracer_rejects_after_a_graph_break_runs_once_too():
    model = around_a_graph_break(lambda self, x: self.norm(x.transpose(1, 2)).view(2, -1), norm=nn.BatchNorm1d(3))
    x, reference = torch.randn(2, 5, 3), copy.deepcopy(model).double()
    with pytest.warns(UserWarning, match="runs without Fuseline") as caught:
        results = [fuseline.compile(model)(x), model(x)]
    for result in results:
        assert_close(result, reference(x.double()))
    assert [each.filename for each in caught] == [__file__]
    assert model.first.num_batches_tracked == model.norm.num_batches_tracked == 2


@pytest.mark.parametrize("step", [1, 2], ids=["contiguous", "a window"])
def test_bad_input_after_a_graph_break_fails_as_in_eager_and_good_input_is_still_compiled(step):
    model = around_a_graph_break(lambda self, x: self.layer(x), layer=nn.Conv1d(5, 4, 3))
    reference, short = copy.deepcopy(model), torch.randn(2, 5, 2 * step)[..., ::step]
    with pytest.raises(RuntimeError) as eager:
        reference(short)
    with pytest.raises(RuntimeError) as ours:
        fuseline.compile(model)(short)
    assert (ours.type, str(ours.value)) == (eager.type, str(eager.value))
    assert model.first.num_batches_tracked == reference.first.num_batches_tracked
    x = torch.randn(2, 5, 9)
    with recording() as events:
        assert_close(model(x), reference.double()(x.double()))
    assert Ran(events).kernels(Correlate)


def test_torchscripts_isinstance_breaks_no_graph():
    def forward(_, x):
        return (x + 1) * (2 if torch.jit.isinstance(x * 2, torch.Tensor) else 3) * (1 + torch.jit.isinstance(x, int))

    with recording() as events:
        assert fuseline.compile(Function(forward))(torch.ones(2, 3)).unique().tolist() == [4]
    assert len(Ran(events).kernels()) == 1


class Doubling(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **(keywords or {}))
        return 2 * result if function in (torch.cumsum, torch.ops.aten.cumsum.default) else result


@pytest.mark.parametrize("freeze", [False, True])
def test_a_function_mode_applies_once_to_what_falls_back(freeze):
    model = Function(lambda self, x: torch.cumsum(self.layer(x), 2), layer=nn.Conv1d(3, 4, 3)).eval()
    x = torch.randn(2, 3, 9)
    expected = 2 * model(x).double()
    with Doubling(), recording() as events:
        assert_close(fuseline.compile(model, freeze=freeze)(x), expected)
    assert "aten.cumsum" in Ran(events).fallbacks
