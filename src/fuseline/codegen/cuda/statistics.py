"""Sums and moments, in a fixed order and without atomics, so that every run gives the same bits.

Each element of a tile sums its own few numbers in float32. From there on everything is float64, which is too slow
on most cards to be used for each number.
"""

from collections.abc import Callable

from fuseline.codegen.cuda.code import Code, dot, where
from fuseline.ir.kernels import Merge
from fuseline.ir.layout import next_power_of_two
from fuseline.ir.terms import Statistic

LARGEST_MERGE_BLOCK = 2048


class Accumulator:
    def __init__(self, code: Code, statistic: Statistic, shape: list[int], axis: int) -> None:
        """`axis` is the one of the tile that is summed over."""
        self.code, self.axis, self.centred = code, axis, statistic is Statistic.MOMENTS
        zeros = f"tl.full({shape}, 0, tl.float32)"
        self.sum = code.assign(zeros)
        if self.centred:
            self.pivot, self.squares = code.assign(zeros), code.assign(zeros)
            self.count = code.assign(
                f"tl.full({[size if a == axis else 1 for a, size in enumerate(shape)]}, 0, tl.int32)"
            )

    def add(self, value: str, valid: str | None) -> None:
        code = self.code
        if not self.centred:
            code.emit(f"{self.sum} += {where(valid, value)}")
            return
        # Moments are taken about each element's first number, so a large mean cannot cancel the variance.
        code.emit(f"{self.pivot} = tl.where({self.count} == 0, {where(valid, value)}, {self.pivot})")
        difference = code.assign(where(valid, f"{value} - {self.pivot}"))
        code.emit(f"{self.sum} += {difference}")
        code.emit(f"{self.squares} = tl.fma({difference}, {difference}, {self.squares})")
        code.emit(f"{self.count} += {where(valid, '1', '0')}")

    def results(self, first: str) -> list[str]:
        """The statistic's partial numbers for each channel. Moments need the channel's `first` value in the box."""
        code = self.code

        def total(terms: str) -> str:
            return code.assign(f"tl.sum({terms}, {self.axis}, keep_dims=True)")

        sums = code.assign(f"{self.sum}.to(tl.float64)")
        if not self.centred:
            return [total(sums)]
        # Centring on the mean would feed one reduction into the next, which Triton 3.6 fails to compile.
        first, counts = code.assign(f"{first}.to(tl.float64)"), code.assign(f"{self.count}.to(tl.float64)")
        shifts = code.assign(f"{self.pivot}.to(tl.float64) - {first}")
        size, whole = total(counts), total(f"{sums} + {counts} * {shifts}")
        squares = total(f"{self.squares}.to(tl.float64) + {shifts} * (2 * {sums} + {counts} * {shifts})")
        return [size, f"{first} + {whole} / {size}", f"{squares} - {whole} * {whole} / {size}"]


def generate_merge(code: Code, kernel: Merge) -> None:
    channels, numbers, group = kernel.channels, kernel.statistic.partials, kernel.group
    sample, first_group = code.unravel(code.task, [channels // group])
    first_channel = dot([first_group], [group])
    samples = code.batch if kernel.over_batch else code.assign("tl.full([], 1, tl.int64)")
    rows = f"({samples} + {kernel.samples_per_part - 1}) // {kernel.samples_per_part}"
    terms = code.assign(f"{rows} * {kernel.boxes_per_sample * group}")
    source = code.assign(
        f"{code.arguments[0]} + {sample} * {kernel.boxes_per_sample * numbers * channels} + {first_channel}"
    )
    usual_rows = 8 if kernel.over_batch else 1
    block = min(LARGEST_MERGE_BLOCK, next_power_of_two(usual_rows * kernel.boxes_per_sample * group))

    def total(term: Callable[..., str]) -> str:
        sums, start = code.assign(f"tl.full([{block}], 0, tl.float64)"), code.assign("tl.full([], 0, tl.int64)")
        with code.block(f"while {start} < {terms}"):
            index = code.assign(f"{start} + tl.arange(0, {block})")
            address = code.assign(f"{source} + {dot(code.unravel(index, [group]), [numbers * channels, 1])}")
            loaded = [code.assign(f"tl.load({address} + {n * channels}, {index} < {terms}, 0)") for n in range(numbers)]
            code.emit(f"{sums} += {term(*loaded)}")
            code.emit(f"{start} += {block}")
        return code.assign(f"tl.sum({sums}, 0)")

    count = code.assign(f"({samples} * {kernel.voxels * group}).to(tl.float64)")
    if kernel.statistic is Statistic.TOTAL:
        whole = total(lambda part: part)
        results = [whole, f"{whole} / {count}"]
    else:
        mean = code.assign(f"{total(lambda size, centre, _: f'{size} * {centre}')} / {count}")
        squares = total(lambda size, centre, spread: f"{spread} + {size} * ({centre} - {mean}) * ({centre} - {mean})")
        results = [mean, f"{squares} / {count}", f"{squares} / ({count} - 1)"]
    members = code.assign(f"tl.arange(0, {next_power_of_two(group)})")
    for argument, result, (along_batch, along_channels) in zip(
        code.arguments[1:], results, kernel.result_strides, strict=True
    ):
        address = f"{argument} + {sample} * {along_batch} + ({first_channel} + {members}) * {along_channels}"
        code.emit(f"tl.store({address}, ({result}).to(tl.float32), {members} < {group})")
