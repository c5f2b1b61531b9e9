"""`verify` for a PyTorch module: gradients and buffers too, and the first kernel that differs."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fuseline.frontends.pytorch import torch_internals
from fuseline.frontends.pytorch.in_place import compile, is_frozen, uncompile
from fuseline.ir.printer import describe
from fuseline.ir.program import Launch
from fuseline.ir.terms import Value
from fuseline.runtime.runner import Event, observing
from fuseline.tools.reference import FollowKinks, InFloat64, RecordKinks
from fuseline.tools.replay import Replay
from fuseline.tools.running import device_of, fresh, keeping_random_state, options_on, plain_copy, results_of
from fuseline.tools.stepping import count_convolutions
from fuseline.tools.verify import TOLERANCE, Comparison, Verification, relative_error, require_reference


def verify_module(model: nn.Module, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> Verification:
    def run(prepare: Callable[[nn.Module], nn.Module], context: AbstractContextManager[Any]) -> dict[str, Tensor]:
        twin, wide = prepare(plain_copy(model, "verify")), prepare is nn.Module.double
        arguments, named = fresh((inputs, keywords), torch.float64 if wide else None)
        with keeping_random_state(device_of(model, (inputs, keywords))), torch.set_grad_enabled(model.training):
            return _step(twin, arguments, named, context, wide)

    compiled = partial(compile, freeze=is_frozen(model))
    eager = run(uncompile, nullcontext())
    if "output 0" not in eager:
        raise ValueError(
            f"verify: this {type(model).__name__} returns no floating-point tensor; verify a part that does"
        )
    exact = run(nn.Module.double, nullcontext())
    errors, twin = [], compiled(plain_copy(model, "verify"))
    ours = run(lambda _: twin, nullcontext())
    with keeping_random_state(device_of(model, (inputs, keywords))), torch.set_grad_enabled(model.training):
        ours = {name: tensor.detach().clone() for name, tensor in ours.items()}
        counts = count_convolutions(twin, inputs, keywords)
    for prepare, results in ((compiled, ours), (uncompile, eager)):
        wanted = exact
        if any(name.startswith("gradient") for name in exact):
            with torch_internals.plain_operators() if prepare is uncompile else nullcontext():
                run(prepare, kinks := RecordKinks())
            aligned = run(nn.Module.double, FollowKinks(kinks.inputs))
            wanted = exact | {name: tensor for name, tensor in aligned.items() if name.startswith("gradient")}
        errors.append(_errors(results, wanted))
    comparisons = [Comparison(name, errors[0][name], errors[1][name]) for name in exact]
    require_reference(comparisons)
    if all(comparison.passed for comparison in comparisons):
        return Verification(comparisons, None, *counts)

    replay, suspects = Replay(options_on(device_of(model, (inputs, keywords))).machine.target.lanes), list[str]()

    def check(event: Event, tensors: Mapping[Value, Tensor]) -> None:
        if isinstance(launch := event.instruction, Launch) and not suspects:
            error = max((relative_error(*pair) for pair in replay.pairs(launch, tensors)), default=0.0)
            if error > TOLERANCE:
                layers = ", ".join(dict.fromkeys(origin.layer for origin in launch.origins if origin.layer))
                suspects.append(f"{describe(launch)}, of layers [{layers}], is off by {error:.1e}")

    with observing(check):
        run(compiled, nullcontext())
    return Verification(comparisons, suspects[0] if suspects else None, *counts)


def _errors(results: dict[str, Tensor], wanted: dict[str, Tensor]) -> dict[str, float]:
    sizes = {name: float(t.nan_to_num(0, 0, 0).norm()) for name, t in wanted.items() if name.startswith("gradient")}
    largest = max(sizes.values(), default=0.0)
    errors = {}
    for name, reference in wanted.items():
        result = results.get(name, torch.zeros_like(reference))
        # A true gradient of zero, as of a bias before a norm, is only rounding error in float64 too.
        vanishes = name in sizes and sizes[name] < 1e-11 * largest
        errors[name] = float(result.norm()) / largest if vanishes else relative_error(result, reference)
    return errors


def _step(
    model: nn.Module,
    inputs: tuple[Any, ...],
    keywords: dict[str, Any],
    context: AbstractContextManager[Any],
    wide: bool,
) -> dict[str, Tensor]:
    with context, InFloat64() if wide else nullcontext():
        outputs = results_of(model(*inputs, **keywords))
    results = {f"output {index}": output for index, output in enumerate(outputs)}
    if not isinstance(context, RecordKinks) and (roots := [output for output in outputs if output.requires_grad]):
        generator = torch.Generator().manual_seed(0)
        model.zero_grad()
        torch.autograd.backward(
            roots, [torch.randn(r.shape, generator=generator, dtype=torch.float32, device="cpu").to(r) for r in roots]
        )
        leaves = [*model.named_parameters(), *((f"input {i}", x) for i, x in enumerate(results_of((inputs, keywords))))]
        results |= {
            f"gradient of {name}": leaf.grad.to_dense()
            for name, leaf in leaves
            if leaf.is_leaf and leaf.grad is not None
        }
    return results | {f"buffer {name}": buffer for name, buffer in model.named_buffers()}
