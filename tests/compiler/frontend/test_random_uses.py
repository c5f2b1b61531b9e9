"""Random models, used in random ways, give all that eager gives. A case follows from its seed alone."""

import copy
import os
from random import Random

import pytest
import torch
from support import randomized
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import fuseline

FEW, ALL = 8, 1000
SHAPE = 2, 8, 6, 6


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x**3 / 9

    @staticmethod
    def backward(context, gradient):
        return gradient * context.saved_tensors[0] ** 2 / 3


def convolution():
    return nn.Conv2d(8, 8, 3, padding=1)


# All are smooth, so that no sign can flip on rounding.
LAYERS = [
    convolution,
    lambda: nn.Sequential(convolution(), nn.ELU(inplace=True)),
    lambda: nn.Sequential(convolution(), nn.GroupNorm(2, 8), nn.Tanh()),
    lambda: nn.Sequential(nn.Conv2d(8, 8, 1), nn.Dropout(0.2)),
    lambda: nn.Sequential(nn.AvgPool2d(2), nn.Conv2d(8, 8, 1), nn.Upsample(scale_factor=2, mode="bilinear")),
]
# Eager updates their statistics again when it recomputes them, so these are never checkpointed.
STATEFUL = [
    lambda: nn.Sequential(convolution(), nn.BatchNorm2d(8), nn.SiLU(inplace=True)),
    lambda: nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8, momentum=None), convolution()),
]


def assigning(layer, x, other):
    result = layer(x).clone()
    result[:, :3] = other[:, 3:6]
    return result


def without_gradient(layer, x, other):
    with torch.no_grad():
        fixed = layer(x)
    return fixed * other


def breaking(layer, x, _):
    result = layer(x)
    torch._dynamo.graph_break()
    return result


def checkpointed(layer, x, other):
    return checkpoint(lambda a, b: layer(a) + b, x, other, use_reentrant=False)


STEPS = [
    lambda layer, x, _: layer(x),
    lambda layer, x, _: layer(x),
    lambda layer, x, other: layer(x) + other,
    lambda layer, x, other: layer(x) * other.sigmoid(),
    lambda layer, x, other: layer(x).clone().add_(other),
    lambda layer, x, other: torch.cat([layer(x).chunk(2, 1)[0], other[:, 4:]], 1),
    lambda layer, x, _: layer(x.transpose(2, 3)).transpose(2, 3),
    lambda layer, x, other: layer(x) + other.detach(),
    lambda layer, x, _: Cube.apply(layer(x)),
    assigning,
    without_gradient,
    breaking,
    checkpointed,
    checkpointed,
]
RESULTS = [lambda y: y, lambda y: y, lambda y: y[:, 1:3], lambda y: y.flatten(2), lambda y: y.mean((2, 3))]
# Their derivatives are infinite, and no loss uses them.
FOR_LOGGING = [lambda y: (y * 0).log(), lambda y: (y - y).square().sum(1).sqrt()]
LAYOUTS = [
    lambda x: x.clone(),
    lambda x: x.contiguous(memory_format=torch.channels_last),
    lambda x: functional.pad(x, (1, 2, 0, 3))[..., :6, 1:7],
    lambda x: x.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0),
]


class Model(nn.Module):
    def __init__(self, random):
        super().__init__()
        self.layers, self.steps = nn.ModuleList(), []
        for known in range(2, 2 + random.randint(2, 4)):
            step = random.choice(STEPS)
            layer = random.choice(LAYERS if step is checkpointed else LAYERS + STATEFUL)()
            self.layers.append(layer.requires_grad_(random.random() < 0.85))
            self.steps.append((step, known - 1 if random.random() < 0.7 else 0, random.randrange(known)))
        values = range(2, 2 + len(self.steps))
        self.results = [
            (random.choice(RESULTS), v) for v in (values[-1], *random.choices(values, k=random.randint(0, 2)))
        ]
        self.logged = [(random.choice(FOR_LOGGING), v) for v in random.choices(values, k=random.randint(0, 1))]
        self.writes_to_input = random.random() < 0.2

    def forward(self, first, second):
        values = [first.mul_(0.5) if self.writes_to_input else first, second]
        for layer, (step, operand, other) in zip(self.layers, self.steps, strict=True):
            values.append(step(layer, values[operand], values[other]))
        return [[function(values[index]) for function, index in wanted] for wanted in (self.results, self.logged)]


def random_like(tensor):
    return torch.randn(tensor.shape).to(tensor.dtype)


def inputs_from(source, random):
    kind = random.choice(["apart", "apart", "same", "overlapping", "halves"])
    if kind == "apart":
        return random.choice(LAYOUTS)(source[:2] * 1), random.choice(LAYOUTS)(source[2:] * 1)
    whole = source * 1
    return (whole[:2],) * 2 if kind == "same" else (whole[:2], whole[1:3] if kind == "overlapping" else whole[2:])


def add_hook(model, random, kept, penalizes):
    plain = [layer for layer, (step, *_) in zip(model.layers, model.steps, strict=True) if step is not checkpointed]
    layers = [module for layer in plain for module in layer.modules()]
    hooks = [
        lambda _, __, output: kept.append(output),
        lambda _, __, output: kept.append(output),
        lambda _, inputs, __: kept.append(inputs[0]),
        lambda _, __, output: output * 2,
        lambda _, __, output: (output.register_hook(torch.neg) if output.requires_grad else None) and None,
    ][: 4 if penalizes else 5]
    if layers:
        random.choice(layers).register_forward_hook(random.choice(hooks))


def use(model, seed, dtype):
    """All that a program sees, by name."""
    random, seen, kept = Random(seed), {}, []
    torch.manual_seed(seed)
    source_learns = random.random() < 0.6
    # What a second derivative leaves at a feature map depends on which formulas autograd has, so that is not looked at.
    penalizes = source_learns and random.random() < 0.3
    model.train(random.random() < 0.8)
    for call in range(random.randint(1, 3)):
        if random.random() < 0.4:
            add_hook(model, random, kept, penalizes)
        kept.clear()
        source = torch.randn(2 * SHAPE[0], *SHAPE[1:]).to(dtype).requires_grad_(source_learns)
        with torch.set_grad_enabled(random.random() < 0.9):
            inputs = inputs_from(source, random)
            results, logged = model(*inputs)
        tensors = {"result": results, "kept": list(kept), "input": inputs}
        learning = [tensor for tensor in (*results, *kept) if tensor.requires_grad]
        for tensor in learning:
            tensor.retain_grad()
        for remaining in range(random.choice([1, 1, 2]) if learning else 0)[::-1]:
            loss = sum(
                (t * random_like(t)).tanh().sum() for t in random.sample(learning, random.randint(1, len(learning)))
            )
            if penalizes and random.random() < 0.7:
                (slope,) = torch.autograd.grad(loss, source, create_graph=True, materialize_grads=True)
                loss = loss + slope.square().mean()
            loss.backward(retain_graph=bool(remaining))
        tensors |= {
            "logged": logged,
            "gradient of a result": [] if penalizes else [tensor.grad for tensor in learning],
            "gradient of a leaf": [leaf.grad for leaf in (source, *model.parameters())],
            "buffer": list(model.buffers()),
            "next random number": [torch.rand(1)],
        }
        for name, group in tensors.items():
            seen |= {f"call {call}, {name} {i}": None if t is None else t.detach().clone() for i, t in enumerate(group)}
        if random.random() < 0.7:
            model.zero_grad()
    return seen


def distance(result, reference):
    assert result.shape == reference.shape
    return float(torch.where(result == reference, 0, result.double() - reference).norm())


def seeds():
    chosen = os.environ.get("USES_SEEDS")
    every = range(*map(int, chosen.split(":"))) if chosen else range(ALL)
    return [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= FEW)) for seed in every]


@pytest.mark.filterwarnings("error:.*Fuseline")
@pytest.mark.parametrize("seed", seeds())
def test_a_random_use(seed, request):
    if seed % 4 == 0:
        request.getfixturevalue("unforced")
    torch.manual_seed(seed)
    model = randomized(Model(Random(-seed)))
    exact, eager = (
        use(copy.deepcopy(model).double(), seed, torch.float64),
        use(copy.deepcopy(model), seed, torch.float32),
    )
    ours = use(fuseline.compile(model), seed, torch.float32)
    assert ours.keys() == exact.keys()
    for name, wanted in exact.items():
        assert (ours[name] is None) == (wanted is None), name
        if wanted is not None:
            # The numbers are of order one, and some gradients cancel to nothing.
            size = max(1.0, float(wanted.double().nan_to_num(0, 0, 0).norm()))
            assert distance(ours[name], wanted) <= max(2e-5 * size, 10 * distance(eager[name], wanted)), name
