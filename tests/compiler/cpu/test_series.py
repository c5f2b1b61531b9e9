import pytest
import torch
from support import Function, assert_matches_float64, on_target, randomized
from torch import nn

from fuseline.codegen.cpu.series import series_of
from fuseline.ir.kernels import Correlate

pytestmark = pytest.mark.usefixtures("guarded_buffers")


@pytest.mark.parametrize(("growth", "target", "taps"), [(16, "avx512", 1), (12, "avx2", 3), (3, "neon", 1)])
def test_the_equal_pieces_of_a_dense_block_share_one_loop(growth, target, taps):
    def forward(self, x):
        for layer in self.layers:
            x = torch.cat([x, layer(x)], 1)
        return x

    layers = nn.ModuleList(
        nn.Sequential(nn.BatchNorm2d(width), nn.ReLU(), nn.Conv2d(width, growth, taps, padding=taps // 2, bias=False))
        for width in range(8, 8 + 5 * growth, growth)
    )
    with on_target(target):
        ran = assert_matches_float64(randomized(Function(forward, layers=layers)), torch.randn(2, 8, 21, 27))
    bodies = [body for kernel in ran.kernels(Correlate) for body in (kernel.prologue, kernel.epilogue)]
    assert max(len(series) for body in bodies for series in series_of(body)) >= 3
