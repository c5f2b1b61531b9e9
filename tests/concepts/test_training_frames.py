import pandas
import polars
import pytest
import torch
from torch import nn

from fuseline import concepts
from fuseline.concepts.table_variables import variables_from_table


@pytest.mark.parametrize("library", [pandas, polars])
def test_a_frame_gives_the_same_graph_axes_and_selection_as_lists(library):
    x = torch.randn(300, 4)
    lists = {
        "rain": ["yes" if row > 0 else "no" for row in x[:, 0]],
        "wet": [None if gap > 1 else "yes" if row > 0 else "no" for row, gap in x[:, [0, 1]] + x[:, 2:] / 2],
    }
    frame = library.DataFrame(lists | {"file": [f"{row}.png" for row in range(300)]})
    variables = variables_from_table(frame, list(lists))
    answer = concepts.ConceptBottleneck(nn.Identity(), 4, "rain", "wet")(x)

    def results(labels):
        layer = concepts.ConceptWhitening(4, variables)
        layer.measure(x)
        layer.align(x, labels)
        parents = concepts.learn_graph(variables, labels, priorities={"wet": 1})
        assert parents == {"rain": [], "wet": ["rain"]}
        return layer.rotation.tolist(), concepts.abstain(answer, "wet", labels, coverage=0.5).score.accuracy

    assert results(frame) == results(lists)
