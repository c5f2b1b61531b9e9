from fuseline.ir.terms import Window
from fuseline.perf.delegation import Layer, library_seconds
from fuseline.perf.machine import current_machine


def test_pytorch_pays_for_the_weights_of_taps_that_meet_only_padding():
    def price(taps):
        window = Window((taps,) * 3, (1, 1, 1), (taps // 2 * 4,) * 3, (4, 4, 4))
        layer = Layer((2, 512, 3, 3, 3), (2, 64, 3, 3, 3), window, transposed=False, gradient=False)
        return library_seconds(layer, current_machine(2), has_onednn=True)

    assert price(7) > 3 * price(1)
