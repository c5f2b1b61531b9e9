"""Every use of PyTorch's private interfaces, so that a new release can only break this file.

Dynamo takes seconds to import, and the fused layers do without it, so it is imported where it is used.
"""

import ast
import logging
import os
import pkgutil
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from types import CodeType, FunctionType
from typing import TYPE_CHECKING, Any

import torch
from torch import fx
from torch.autograd import forward_ad

from fuseline.process import collecting_seldom

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

Compiler = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]
Partitioner = Callable[..., tuple[fx.GraphModule, fx.GraphModule]]

# Each input shape, mode and thread count is a recompilation. Past this many, Dynamo runs the model as it is.
RECOMPILE_LIMIT = 64

COMPILED = "_orig_mod"
"""What `torch.compile` puts into the keys of a module that it wraps."""
EXTRA_STATE = "_extra_state"
VERSIONS = "_metadata"
"""The attribute of a state dict in which PyTorch passes each module's version to its loader."""
LAST_RATES = "_last_lr"
"""In a scheduler's state."""
COLLECTIVES = "_c10d_functional."
"""How the operators behind DTensor's conversions begin."""
NO_REDUCTION, MEAN, SUM = range(3)
"""A loss's `reduction`, as its operator takes it."""

_LAYERS_NEED = """
    _C._are_functorch_transforms_active _C._len_torch_dispatch_stack autograd._profiler_enabled
    autograd.forward_ad._current_level utils._pytree.tree_leaves
"""
_TRACER_NEEDS = """
    _C.DisableTorchFunction _C._EnableTorchFunction _C._current_graph_task_id _C._has_storage _C._nn.pad
    _C._functorch.is_legacy_batchedtensor _C._dynamo.eval_frame.reset_code _guards.TracingContext.try_get
    _guards.tracing _dynamo.optimize _dynamo.run _dynamo.eval_frame.skip_code _dynamo.exc.TorchRuntimeError
    _dynamo.config.recompile_limit _dynamo.config.skip_nnmodule_hook_guards _dynamo.config.optimize_ddp
    _dynamo.config.use_recursive_dict_tags_for_guards _dynamo.config.skip_tensor_guards_with_matching_dict_tags
    _dynamo.convert_frame.compile_lock _dynamo.trace_rules.get_torch_obj_rule_map
    _dynamo.exc.unimplemented _dynamo.variables.TensorVariable._method_register_hook
    _dynamo.variables.UserFunctionVariable _jit_internal _ops.OpOverload _unpack_dual _C._set_grad_enabled
    _functorch.aot_autograd.aot_function _functorch._aot_autograd.functional_utils.has_data_mutation
    _library.fake_class_registry.FakeScriptObject nn.modules.module._has_any_global_hook
    utils._pytree.tree_map_only _C._DisableAutocast _C._pop_torch_function_stack _C._len_torch_function_stack
    _C._push_on_torch_function_stack Tensor._is_view autograd.function.BackwardCFunction.maybe_clear_saved_tensors
    Tensor._version Tensor._backward_hooks UntypedStorage._cdata autograd.function.BackwardCFunction._input_metadata
    _C._dynamo.eval_frame.get_eval_frame_callback _dynamo.eval_frame._stance _dynamo.config.record_runtime_overhead
    _dynamo.types.ConvertFrameReturn _C._dynamo.eval_frame._FrameAction _C._dynamo.eval_frame._FrameExecStrategy
    _C._dynamo.eval_frame._debug_get_cache_entry_list
"""


@cache
def missing_interface(*, tracer: bool) -> str | None:
    """The first that this PyTorch lacks, of those that the fused layers need and, if asked, the compiler."""
    for name in (_LAYERS_NEED + _TRACER_NEEDS * tracer).split():
        try:
            pkgutil.resolve_name(f"torch.{name}")
        except (AttributeError, ImportError):
            return f"torch.{name}"
    return None


def tree_leaves(tree: Any) -> list[Any]:
    return torch.utils._pytree.tree_leaves(tree)


def tree_map_only(kind: Any, function: Callable[[Any], Any], tree: Any) -> Any:
    return torch.utils._pytree.tree_map_only(kind, function, tree)


def tree_leaves_with_paths(tree: Any) -> list[tuple[str, Any]]:
    pytree = torch.utils._pytree
    return [(pytree.keystr(path), leaf) for path, leaf in pytree.tree_leaves_with_path(tree)]


@dataclass(frozen=True)
class Compilers:
    inference: Compiler
    partition: Partitioner
    half: Compiler
    """Compiles each of the two graphs that `partition` returns."""


def trace_on_first_call(function: Callable[..., Any], compilers: Compilers) -> Callable[..., Any]:
    """Runs AOTAutograd, with the shapes of the first call. That call belongs within `tracing`."""
    from torch._functorch.aot_autograd import aot_function

    half: Any = compilers.half
    return aot_function(function, half, half, compilers.partition, inference_compiler=compilers.inference)  # type: ignore[arg-type]


@contextmanager
def tracing() -> Iterator[None]:
    """Tracing changes global state, so threads take turns at it."""
    from torch._dynamo.convert_frame import compile_lock

    # `keep_saved_tensors_intact` finds the trace through the context.
    with compile_lock, collecting_seldom(), torch._guards.tracing(torch._guards.TracingContext(None)):
        # Where threads share this flag, another's compiled call would take the trace for its own without it.
        shared = "_is_compiling_flag" in vars(torch.compiler)
        with _set(vars(torch.compiler), {"_is_compiling_flag": True} if shared else {}):
            yield


@contextmanager
def _set(table: dict[Any, Any], entries: dict[Any, Any]) -> Iterator[None]:
    before = {key: table[key] for key in entries if key in table}
    try:
        table.update(entries)
        yield
    finally:
        for key in entries.keys() - before.keys():
            table.pop(key, None)
        table.update(before)


def trace_without_data(function: Callable[..., Any], examples: Sequence[torch.Tensor]) -> fx.GraphModule:
    """Its ATen operators, as they are before any is broken up. The tensors that it closes over become attributes."""
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(function, tracing_mode="fake", _allow_non_fake_inputs=True, pre_dispatch=True)(*examples)


def was_written(traced: torch.Tensor) -> bool:
    """Of an argument of the function that AOTAutograd is tracing."""
    from torch._functorch._aot_autograd.functional_utils import has_data_mutation

    return has_data_mutation(traced)


def keep_saved_tensors_intact() -> None:
    """Our backward never overwrites what forward saved. Saying so while compiling keeps `retain_graph` working."""
    context = torch._guards.TracingContext.try_get()
    if context is not None and context.fw_metadata is not None:
        context.fw_metadata.bw_donated_idxs = []


def boxed(function: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """Tells AOTAutograd to pass the arguments as one list, which the function may empty."""

    def call(arguments: list[Any]) -> Any:
        return function(arguments)

    call._boxed_call = True  # type: ignore[attr-defined]
    return call


def without_function_modes() -> AbstractContextManager[Any]:
    """The modes had their say while Dynamo traced, and must not be applied to its graph a second time."""
    return torch._C.DisableTorchFunction()


@contextmanager
def only_function_mode(mode: AbstractContextManager[Any]) -> Iterator[None]:
    """Within `without_function_modes` too."""
    others = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
    try:
        with torch._C._EnableTorchFunction(), mode:
            yield
    finally:
        for other in reversed(others):
            torch._C._push_on_torch_function_stack(other)


def without_autocast() -> AbstractContextManager[Any]:
    return torch._C._DisableAutocast()


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def take_saved_tensors(context: Any) -> list[Any]:
    """Unless the graph is retained, the list is then all that holds them, so backward can free each in turn."""
    saved = list(context.saved_tensors)
    context.maybe_clear_saved_tensors()
    return saved


@cache
def load_tracer() -> None:
    """Takes the import out of the first step."""
    from torch._dynamo.convert_frame import compile_lock as lock

    if hasattr(os, "register_at_fork"):
        # A child that is forked while another thread traces could never trace. Hooks run last to first, so this
        # lock is taken before LLVM's, in the same order as a compiling thread takes them.
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


class WholeTrace:
    """What Dynamo made of a function that is one graph, to be called without Dynamo."""

    def __init__(self, guarded: Any, original: CodeType, names: dict[str, Any]) -> None:
        self._guards, self._frames = guarded.guard_manager, torch._dynamo.eval_frame
        self._entries = partial(torch._C._dynamo.eval_frame._debug_get_cache_entry_list, original)
        used = {name: names[name] for name in guarded.code.co_names if name in names}
        # Dynamo has wrapped the graph's function so as not to watch it.
        graphs = {name: used[name] for name in used if name.startswith("__compiled_fn")}
        used |= {name: getattr(graph, "_torchdynamo_orig_callable", graph) for name, graph in graphs.items()}
        self.function = FunctionType(guarded.code, used)

    def is_alive(self) -> bool:
        """False after a reset, or once an object has died whose address a guard compares."""
        return self._guards in [entry.guard_manager for entry in self._entries()]

    def holds_for(self, arguments: dict[str, Any]) -> bool:
        stance = self._frames._stance
        is_usual = stance.stance == "default" and stance.backend is None
        return is_usual and self.is_alive() and self._guards.root.check(arguments)


@dataclass
class Attempt:
    """One of Dynamo's, to trace a function."""

    code: CodeType
    traced: bool = False
    reached_limit: bool = False
    whole: WholeTrace | None = None
    rejection: str | None = None
    """Why an operator refused the tracer's stand-ins. The function then runs as it is, this once, with all it calls."""


def tracer(backend: Compiler, around: Callable[[Attempt], AbstractContextManager[Any]]) -> Callable[..., Any]:
    """A decorator like `torch.compile`. Its settings hold, and `around` is entered, only while Dynamo traces."""
    from torch._dynamo.convert_frame import compile_lock
    from torch._dynamo.exc import TorchRuntimeError
    from torch._dynamo.types import ConvertFrameReturn

    frames = torch._C._dynamo.eval_frame
    as_it_is = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    breaks: list[bool] = []

    def noting_breaks(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        breaks.append(getattr(getattr(module, "compile_subgraph_reason", None), "graph_break", True))
        return backend(module, inputs)

    decorator: Any = torch._dynamo.optimize(noting_breaks, dynamic=False)
    # TORCHDYNAMO_DISABLE leaves none.
    if convert := getattr(decorator, "callback", None):

        def callback(frame: Any, *arguments: Any) -> Any:
            with (
                compile_lock,
                around(attempt := Attempt(frame.f_code)),
                _tracer_settings(attempt),
                collecting_seldom(),
            ):
                breaks.clear()
                try:
                    result = convert(frame, *arguments)
                except TorchRuntimeError as error:
                    attempt.rejection = str(error).strip().partition("\n")[0]
                    result = ConvertFrameReturn(as_it_is, apply_to_code=False)
                attempt.traced = result.guarded_code is not None
                if attempt.traced and breaks == [False] and not frame.f_code.co_freevars:
                    attempt.whole = WholeTrace(result.guarded_code, frame.f_code, frame.f_globals)
            return result

        # Dynamo follows this chain to the backend, by which it tells its traces apart.
        callback._torchdynamo_orig_backend = convert  # type: ignore[attr-defined]
        decorator.callback = callback
    return decorator  # type: ignore[no-any-return]


@contextmanager
def _tracer_settings(attempt: Attempt) -> Iterator[None]:
    from unittest import mock

    from torch._dynamo import config
    from torch._dynamo.exc import unimplemented
    from torch._dynamo.trace_rules import get_torch_obj_rule_map
    from torch._dynamo.variables import TensorVariable, UserFunctionVariable

    def note_limit(record: logging.LogRecord) -> bool:
        """Dynamo only says so in its log. Its advice there, as on `item`, is for settings that would not help."""
        reached = str(record.msg).startswith("torch._dynamo hit config.")
        attempt.reached_limit |= reached
        return not reached and "Graph break from `Tensor.item()`" not in str(record.msg)

    def break_graph(*_: Any, **__: Any) -> None:
        """Dynamo would put an operator in the hook's place, and the tensor itself would get the unhooked gradient."""
        unimplemented(gb_type="register_hook", context="", explanation="PyTorch registers this hook itself.", hints=[])

    real_hooks = mock.patch.object(TensorVariable, "_method_register_hook", break_graph)
    # MONAI calls `torch.jit.isinstance` between layers, where Dynamo would break the graph.
    helpers = [getattr(torch._jit_internal, name, None) for name in ("_isinstance", "get_origin", "check_args_exist")]
    rules = {f: UserFunctionVariable for f in (torch.jit.isinstance, *helpers) if isinstance(f, FunctionType)}
    settings = config.patch(
        recompile_limit=RECOMPILE_LIMIT,
        # Without guards on hooks, one that is registered after the first call would never fire.
        skip_nnmodule_hook_guards=False,
        # PyTorch 2.11 would not notice a frozen layer thawing.
        use_recursive_dict_tags_for_guards=False,
        skip_tensor_guards_with_matching_dict_tags=False,
        # Dynamo would cut the graph at each of DistributedDataParallel's buckets, and with it our fusions.
        optimize_ddp=False,
        # Its marks for the profiler take as long as a small kernel.
        record_runtime_overhead=False,
    )
    logs = [logging.getLogger(f"torch._dynamo.{name}") for name in ("convert_frame", "variables.tensor")]
    for log in logs:
        log.addFilter(note_limit)
    try:
        with settings, _set(get_torch_obj_rule_map(), rules), real_hooks:
            yield
    finally:
        for log in logs:
            log.removeFilter(note_limit)


def with_known_traces(function: Callable[..., Any]) -> Callable[..., Any]:
    """It uses the traces that there are, and makes no more."""
    return torch._dynamo.run(function)  # type: ignore[no-any-return]


def never_trace_alone(code: CodeType) -> None:
    """Dynamo still follows a call of it from a function that it traces."""
    torch._dynamo.eval_frame.skip_code(code)


def never_trace_alone_without_import(code: CodeType) -> None:
    """The same, for processes that may never need Dynamo."""
    frames = torch._C._dynamo.eval_frame
    frames.set_code_exec_strategy(
        code, frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    )


def frame_watcher() -> Callable[[], object]:
    """A function that gives None unless Dynamo is watching this thread. Being C, it is never traced itself."""
    return torch._C._dynamo.eval_frame.get_eval_frame_callback


def is_compiled_by_pytorch(module: torch.nn.Module) -> bool:
    """By `torch.compile(module)` or `module.compile()`."""
    return COMPILED in module._modules or module._compiled_call_impl is not None


def forget_traces(code: CodeType) -> None:
    """Dynamo's tables and a traced code object keep each other alive, and with them all that was compiled."""
    torch._C._dynamo.eval_frame.reset_code(code)


def subclass_handlers_on() -> AbstractContextManager[Any]:
    return torch._C._EnableTorchFunction()


def has_global_hooks() -> bool:
    return bool(torch.nn.modules.module._has_any_global_hook())


def own_entries(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """Its submodules, parameters and buffers by name. Reading one as an attribute takes ten times as long."""
    return module._modules, module._parameters, module._buffers


def child_names(module: torch.nn.Module) -> tuple[str, ...]:
    """`named_children` would list a shared one only once."""
    return tuple(module._modules)


def traced_pad() -> Callable[..., torch.Tensor]:
    """What Dynamo's graph calls for `functional.pad`."""
    return torch._C._nn.pad


def is_checkpoint(node: fx.Node) -> bool:
    """Its arguments are the region's graph, and then that graph's own."""
    return node.op == "call_function" and getattr(node.target, "__name__", "") == "tag_activation_checkpoint"


def is_custom_function(node: fx.Node) -> bool:
    """A user's `autograd.Function`. Its arguments are forward's graph, backward's, and then its own."""
    return node.op == "call_function" and getattr(node.target, "__name__", "") == "autograd_function_apply"


def sets_grad_mode(node: fx.Node) -> bool:
    return node.target is torch._C._set_grad_enabled


def is_wrapped_number(placeholder: fx.Node) -> bool:
    """Dynamo passes a float that may vary as a tensor, and calls `item` on it. NumPy's numbers stay tensors."""
    argument = placeholder.meta.get("grapharg")
    is_numpys = type(getattr(argument, "source", None)).__name__ == "NumpyTensorSource"
    return bool(getattr(argument, "pass_arg_as_tensor", False)) and not is_numpys


def is_tagged_backward(node: fx.Node) -> bool:
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def layer_name(node: fx.Node | None = None) -> str:
    """The innermost module that the node, or its forward counterpart, was traced in, as `named_modules` spells it.

    Without a node, it is for the one that is being traced again.
    """
    meta = fx.traceback.get_current_meta() if node is None else node.meta
    stack = meta.get("nn_module_stack") or meta.get("fwd_nn_module_stack")
    if not stack:
        return ""
    path = list(stack.values())[-1][0]
    # Dynamo writes L['model'].body.0, with _modules['a name'] or getattr(..., 'a name') for some names.
    # A layer that is called through one of its parent's bound methods has that on its path.
    inner = re.sub(r"\.\w+\.__self__\b", "", str(path).partition("]")[2])
    quoted = r"""(?:(?:\._modules)?\[|, )('(?:\\.|[^'])*'|"(?:\\.|[^"])*"|\d+)[])]"""
    return re.sub(quoted, lambda found: f".{ast.literal_eval(found[1])}", inner).removeprefix(".")


def flops(node: fx.Node) -> int:
    """By the operator's definition; zero for those that PyTorch has no formula for."""
    from torch.utils.flop_counter import flop_registry

    aten, packet = torch.ops.aten, getattr(node.target, "overloadpacket", None)
    # Attention's arithmetic is the same on every device, but the formulas are listed only under the GPU's names.
    namesakes: dict[Any, Any] = {
        aten._scaled_dot_product_flash_attention_for_cpu: aten._scaled_dot_product_flash_attention,
        aten._scaled_dot_product_flash_attention_for_cpu_backward: aten._scaled_dot_product_flash_attention_backward,
    }
    formula = flop_registry.get(namesakes.get(packet, packet))
    if formula is None:
        return 0
    arguments, keywords = fx.map_arg((node.args, node.kwargs), lambda source: source.meta.get("val"))
    return int(formula(*arguments, **keywords, out_val=node.meta["val"]))


def plain_operators(seen: Callable[[Any], object] = lambda _: None) -> AbstractContextManager[Any]:
    """Within it, `needs_plain_operators` is true, and `seen` is told of each operator."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class PassOn(TorchDispatchMode):
        def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            seen(function)
            return function(*args, **(kwargs or {}))

    return PassOn()  # type: ignore[no-untyped-call]


def without_data() -> AbstractContextManager[Any]:
    """Tensors made within it have shapes and no memory."""
    from torch._subclasses import FakeTensorMode

    return FakeTensorMode(allow_non_fake_inputs=True)


def operator_path(target: Any) -> str | None:
    """Where it is found in `torch.ops`, as in `aten.add.Tensor`."""
    return str(target) if isinstance(target, torch._ops.OpOverload) else None


def mutates(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload) and target._schema.is_mutable


def memory_identity(tensor: torch.Tensor) -> int:
    """Equal for tensors that share a storage, traced ones included."""
    if is_global(tensor):
        return memory_identity(piece_of(tensor))  # type: ignore[arg-type]
    return int(tensor.untyped_storage()._cdata) if torch._C._has_storage(tensor) else id(tensor)


def version_of(tensor: torch.Tensor) -> int:
    """Counts changes in place, but not those through `.data`, or by collectives and fused optimizers."""
    return tensor._version


def needs_plain_operators() -> bool:
    """Whether a tracer, `vmap`, forward-mode differentiation or a dispatch mode has to see each operator."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
        return True
    return bool(missing_interface(tracer=False)) or torch._C._len_torch_dispatch_stack() > 0 or is_transforming()


def is_transforming() -> bool:
    """Whether `torch.func` or forward-mode differentiation is under way."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_batched(gradient: torch.Tensor) -> bool:
    """As `is_grads_batched=True` makes them."""
    return torch._C._functorch.is_legacy_batchedtensor(gradient)


def is_profiling() -> bool:
    return torch.autograd._profiler_enabled()  # type: ignore[attr-defined]


def first_inputs(profiler: Any) -> list[tuple[str, list[int], str]]:
    """Each event's name, with its first input's shape and dtype. PyTorch 2.11's own list of events has no dtypes."""
    events = profiler.kineto_results.events()
    return [(event.name(), event.shapes()[0], event.dtypes()[0]) for event in events if event.shapes()]


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def gradient_hooks(tensor: torch.Tensor) -> list[Callable[..., Any]]:
    return list((tensor._backward_hooks or {}).values())


def gradient_count(node: Any) -> int:
    """How many gradients a node of the autograd graph takes."""
    return len(node._input_metadata)


def run_backward(node: Any, gradients: list[torch.Tensor | None]) -> Sequence[torch.Tensor | None]:
    """Runs a node by itself. Since PyTorch 2.13, AOTAutograd's empties the list, to free each gradient early."""
    takes_list = getattr(node._forward_cls, "boxed_grads_call", False)
    return node.apply_boxed(gradients) if takes_list else node.apply(*gradients)  # type: ignore[no-any-return]


def is_transformed(tensor: torch.Tensor) -> bool:
    """Whether `torch.func` or forward-mode differentiation follows it, which they cannot through a custom operator."""
    if torch._C._are_functorch_transforms_active():
        return True
    # Dynamo traces this for global tensors, and would break its graph at the next line.
    if forward_ad._current_level < 0:
        return False
    return not torch.is_inference_mode_enabled() and torch._unpack_dual(tensor, 0)[1] is not None


def is_global(value: object) -> bool:
    """Without importing DTensor, of which there can be none until somebody has."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def is_opaque(example: object) -> bool:
    """Whether it stands for an object that a traced graph only hands on."""
    from torch._library.fake_class_registry import FakeScriptObject

    return isinstance(example, FakeScriptObject)


def piece_of(tensor: "DTensor") -> torch.Tensor:
    return tensor._local_tensor


def set_piece(tensor: "DTensor", piece: torch.Tensor) -> None:
    tensor._local_tensor = piece


def global_tensor(piece: torch.Tensor, mesh: Any, sbp: Any, shape: Sequence[int], strides: Sequence[int]) -> "DTensor":
    """`DTensor.from_local` without autograd, which is out of reach inside an operator."""
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    spec = DTensorSpec(mesh, sbp, TensorMeta(torch.Size(shape), tuple(strides), piece.dtype))
    return DTensor(piece, spec, requires_grad=False)


def operator_names() -> list[str]:
    """Of all that are registered, as in `aten.add.Tensor`."""
    names = (name.replace("::", ".") for name in torch._C._dispatch_get_all_op_names())
    return [name if name.count(".") == 2 else f"{name}.default" for name in names]


def named_arguments(operator: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> dict[str, Any]:
    """With the defaults of those that were left out."""
    defaults = {each.name: each.default_value for each in operator._schema.arguments}
    return defaults | dict(zip(defaults, arguments, strict=False)) | keywords


def written_arguments(operator: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> list[Any]:
    if not operator._schema.is_mutable:
        return []
    given = named_arguments(operator, arguments, keywords)
    return [given[each.name] for each in operator._schema.arguments if each.alias_info and each.alias_info.is_write]


def in_parts(operator: Any) -> Callable[..., Any] | None:
    """If it is made of other operators, a function that calls those. `decompose` may take another way, in Python."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return (
        partial(operator._op_dk, key) if torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key) else None
    )


def is_traced(tensor: torch.Tensor) -> bool:
    """Whether it is Dynamo's or AOTAutograd's stand-in."""
    return torch._subclasses.fake_tensor.is_fake(tensor)


def is_functional(tensor: torch.Tensor) -> bool:
    """Whether it is AOTAutograd's."""
    return isinstance(tensor, torch._subclasses.functional_tensor.FunctionalTensor)


def group_named(name: str) -> Any:
    return torch.distributed.distributed_c10d._resolve_process_group(name)  # type: ignore[attr-defined,arg-type]


def start_sum(term: torch.Tensor, group: Any) -> torch.Tensor:
    """The sum over the ranks, which travels until an operator or `arrived` needs it."""
    from torch.distributed import _functional_collectives

    return _functional_collectives.all_reduce(term, "sum", group)  # type: ignore[no-any-return]


def arrived(tensor: torch.Tensor) -> torch.Tensor:
    """A plain tensor in place of one from `start_sum`."""
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    return tensor.trigger_wait() if isinstance(tensor, AsyncCollectiveTensor) else tensor


def wait_operator() -> Any:
    """What a trace has in place of `arrived`. None where PyTorch was built without collectives."""
    return getattr(getattr(torch.ops._c10d_functional, "wait_tensor", None), "default", None)


def after_backward(callback: Callable[[], None]) -> None:
    """Runs it at the end of the backward pass that is under way."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def with_state(module: torch.nn.Module, state: dict[str, torch.Tensor]) -> AbstractContextManager[Any]:
    """What `functional_call` does, without the call, which would fire the module's hooks a second time."""
    return torch.nn.utils.stateless._reparametrize_module(module, state)
