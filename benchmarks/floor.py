"""How far each workload's kernels are from the least time that their arithmetic and their bytes allow.

A kernel's floor is its arithmetic at the rate of a large matrix product, or its operands and results at the rate of a
stream, whichever is longer. The arithmetic is what its algorithm really does, Winograd's transforms included.
"""

import fuseline
from fuseline.tools.subjects import Subject
from fuseline.tools.workloads import WORKLOADS


def main():
    for name in WORKLOADS:
        for training in (True, False):
            instance = Subject(name).build()
            model = fuseline.compile(instance.model.train(training), freeze=not training)
            report = fuseline.explain(model, instance.x)
            arithmetic = [kernel.flops / report.peak_flops_per_second for kernel in report.kernels]
            memory = [kernel.moved_bytes / report.peak_bytes_per_second for kernel in report.kernels]
            floor = sum(map(max, arithmetic, memory))
            print(
                f"{name}, {'training' if training else 'inference'}: arithmetic {sum(arithmetic) * 1e3:.0f} ms, "
                f"memory {sum(memory) * 1e3:.0f} ms, floor {floor * 1e3:.0f} ms, "
                f"measured {report.measured_seconds * 1e3:.0f} ms, {report.measured_seconds / floor:.1f}× the floor",
                flush=True,
            )


if __name__ == "__main__":
    main()
