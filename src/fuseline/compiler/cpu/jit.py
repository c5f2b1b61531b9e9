"""LLVM: what the host CPU can do, text to object code, and object code to a callable address."""

import threading
from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm

from fuseline.compiler.cpu.task import ENTRY

# All modules live in LLVM's one global context.
_lock = threading.Lock()


@dataclass(frozen=True)
class Host:
    triple: str
    cpu: str
    features: str
    """Spelled out, because a hypervisor can switch off features that the CPU's name implies."""
    llvm_version: tuple[int, ...]

    @property
    def architecture(self) -> str:
        return self.triple.split("-")[0]


@cache
def host() -> Host:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every system; the CPU's name then has to do.
        features = ""
    return Host(llvm.get_process_triple(), llvm.get_host_cpu_name(), features, tuple(llvm.llvm_version_info))


def _target_machine(cpu: Host) -> llvm.TargetMachine:
    target = llvm.Target.from_triple(cpu.triple)
    return target.create_target_machine(cpu=cpu.cpu, features=cpu.features, opt=2, jit=True)


def compile_object(text: str, cpu: Host) -> bytes:
    with _lock:
        machine = _target_machine(cpu)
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
        return bytes(machine.emit_object(module))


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
