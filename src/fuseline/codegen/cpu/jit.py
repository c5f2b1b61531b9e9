"""LLVM: what the host CPU can do, text to object code, and object code to a callable address.

Helper processes run this file by itself. It imports nothing of Fuseline, so that they start quickly.
"""

import os
import threading
from contextlib import ExitStack
from functools import cache
from typing import Any, NamedTuple

ENTRY = "worker"

# A missing or broken llvmlite must cost only the kernels, so its error waits for `start`.
_import_error: Exception | None = None
try:
    import llvmlite.binding as llvm
except Exception as error:
    _import_error = error

# All modules live in LLVM's one global context.
_lock = threading.RLock()


class Host(NamedTuple):
    triple: str
    cpu: str
    features: str
    """Spelled out, because a hypervisor can switch off features that the CPU's name implies."""
    llvm_version: tuple[int, ...]

    @property
    def architecture(self) -> str:
        return self.triple.split("-")[0]


def start() -> None:
    """Raises whatever keeps this process from generating and loading code."""
    if _import_error:
        raise RuntimeError(f"llvmlite cannot be imported ({_import_error})") from _import_error
    # LLVM would abort the process if it first found out while loading a kernel.
    llvm.check_jit_execution()


@cache
def host() -> Host:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    triple, version = llvm.get_process_triple(), tuple(llvm.llvm_version_info)
    if triple.startswith(("aarch64", "arm64")):
        # All that kernels use. A CPU's name or its list may promise more than it runs: Linux in a virtual machine on
        # an Apple M4 lists sve2, from which LLVM infers sve, and masked loads then are illegal instructions.
        return Host(triple, "generic", "+neon", version)
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every system; the CPU's name then has to do.
        features = ""
    return Host(triple, llvm.get_host_cpu_name(), features, version)


def _target_machine(cpu: Host) -> Any:
    host()  # It starts LLVM, which a caller who has the answer from the cache has not.
    target = llvm.Target.from_triple(cpu.triple)
    # There our own linker takes the code, which must then refer to its constants by their distance.
    model = {"reloc": "pic", "codemodel": "small"} if cpu.architecture == "x86_64" and "linux" in cpu.triple else {}
    return target.create_target_machine(cpu=cpu.cpu, features=cpu.features, opt=2, jit=True, **model)


# Setting one up is a seventh of a kernel's time. An `Executable` cannot share it, as it takes its own with it.
_shared_machine = cache(_target_machine)


def compile_object(text: str, cpu: Host) -> bytes:
    with _lock:
        machine = _shared_machine(cpu)
        return bytes(machine.emit_object(_optimized(text, cpu, machine)))


def try_passes(cpu: Host) -> bool:
    """Raises if this llvmlite lacks a part of what we use. It reads next to none of LLVM's code into memory."""
    with _lock:
        return _optimized("", cpu, _shared_machine(cpu)) is not None


def compile_assembly(text: str, cpu: Host) -> str:
    """The same code for reading, with LLVM's comments. The CPU may be of any architecture."""
    with _lock:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        machine = _target_machine(cpu)
        machine.set_asm_verbosity(True)
        return str(machine.emit_assembly(_optimized(text, cpu, machine)))


def _optimized(text: str, cpu: Host, machine: Any) -> Any:
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = cpu.triple, str(machine.target_data)
    module.verify()
    # The generators have vectorised and unrolled already. LLVM's standard pipelines take three times as
    # long as these passes and give no faster code.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.add_aggressive_dce_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


class Executable:
    """Object code in executable memory, which is released with this object."""

    def __init__(self, object_code: bytes) -> None:
        with _lock:
            self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine(host()))
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(object_code))
            self._engine.finalize_object()
            self.address: int = self._engine.get_function_address(ENTRY)
        if not self.address:
            raise RuntimeError("LLVM could not link a generated kernel")


def _wait_for_llvm() -> None:
    """A child that is forked while another thread is inside LLVM would inherit held locks and half-made state."""
    _lock.acquire()
    _held_across_fork.callback(_lock.release)
    # llvmlite takes a lock of its own, also when the garbage collector frees one of its objects.
    if not _import_error and (inner := getattr(llvm.ffi.lib, "_lock", None)):
        _held_across_fork.enter_context(inner)


def _let_go() -> None:
    _held_across_fork.pop_all().close()


_held_across_fork = ExitStack()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_wait_for_llvm, after_in_parent=_let_go, after_in_child=_let_go)
