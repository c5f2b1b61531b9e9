"""Networks and files that pass between Fuseline and pgmpy."""

import sys

import pandas
import pytest
import torch
from pgmpy.factors.discrete import DiscreteFactor, TabularCPD
from pgmpy.inference import VariableElimination
from pgmpy.models import DiscreteBayesianNetwork, DiscreteMarkovNetwork
from pgmpy.readwrite import BIFReader, BIFWriter, XMLBIFReader, XMLBIFWriter
from torch import nn
from torch.testing import assert_close

from fuseline.concepts import (
    Binary,
    Categorical,
    ExactInference,
    Lazy,
    Network,
    Node,
    Plate,
    Potential,
    Table,
    from_pgmpy,
    read_bif,
    to_pgmpy,
    write_bif,
)


def joint(network, names=None):
    return ExactInference(network).joint(names or network.names)[0].detach()


def chain(names, states):
    """Each of the variables is the parent of the next."""
    nodes = []
    for place, name in enumerate(names):
        table = torch.randn(*[len(states)] * (1 + bool(place)), dtype=torch.float64).softmax(-1)
        nodes.append(Node(Categorical(name, states), names[:place][-1:], Table(table)))
    return Network(nodes)


def test_pgmpy_answers_as_we_do_and_gives_the_network_back(lawn):
    model = to_pgmpy(lawn)
    assert model.check_model()
    for name in ("sky", "rain", "sprinkler"):
        theirs = VariableElimination(model).query([name], {"wet": "yes"}, show_progress=False)
        assert_close(torch.tensor(theirs.values), ExactInference(lawn)(name, {"wet": "yes"})[name][0])
    back = from_pgmpy(model)
    assert [(back.parents(n), back.states(n)) for n in back.names] == [
        (lawn.parents(n), lawn.states(n)) for n in lawn.names
    ]
    assert_close(joint(back), joint(lawn))
    assert from_pgmpy(model, dtype=torch.float32).empty.dtype == torch.float32


def test_parents_of_different_sizes_keep_their_axes():
    model = DiscreteBayesianNetwork([("a", "c"), ("b", "c")])
    yes = [0.1, 0.2, 0.3, 0.4, 0.5, 0.6]
    child = TabularCPD("c", 2, [[1 - p for p in yes], yes], ["b", "a"], [3, 2])
    model.add_cpds(child, TabularCPD("a", 2, [[0.5], [0.5]]), TabularCPD("b", 3, [[0.33], [0.33], [0.335]]))
    network = from_pgmpy(model)
    assert ExactInference(network)("c", {"a": "0", "b": "2"}).probability("c", "1").item() == pytest.approx(0.5)
    assert to_pgmpy(network).get_cpds("c").values == pytest.approx(child.values)


def test_pgmpys_other_formats_come_along(lawn, tmp_path):
    XMLBIFWriter(to_pgmpy(lawn)).write(tmp_path / "lawn.xml")
    assert_close(joint(from_pgmpy(XMLBIFReader(tmp_path / "lawn.xml").get_model()), lawn.names), joint(lawn))


def test_states_that_were_numbers_are_named_by_numbers():
    model = DiscreteBayesianNetwork()
    model.add_node(7)
    model.add_cpds(TabularCPD(7, 3, [[0.2], [0.3], [0.5]], state_names={7: [1, 2, 3]}))
    answer = ExactInference(from_pgmpy(model))([], {"7": pandas.Series([1, 2])})
    assert answer.log_evidence.exp().tolist() == pytest.approx([0.2, 0.3])


def test_potentials_become_a_markov_network_and_back(lawn):
    potentials = [Potential(["wet", "sky", "loose"], torch.rand(2, 3, 2, dtype=torch.float64))]
    network = Network([*map(lawn.node, lawn.names), Node(Binary("loose"))], potentials=potentials)
    model = to_pgmpy(network)
    theirs = VariableElimination(model).query(["loose"], {"wet": "yes"}, show_progress=False).normalize(inplace=False)
    assert_close(torch.tensor(theirs.values), ExactInference(network)("loose", {"wet": "yes"})["loose"][0])
    assert_close(joint(from_pgmpy(model), network.names), joint(network))


def test_factors_may_list_states_in_different_orders():
    model = DiscreteMarkovNetwork([("a", "b")])
    model.add_factors(
        DiscreteFactor(["a", "b"], [2, 2], [1, 1, 1, 1], {"a": ["p", "q"], "b": ["p", "q"]}),
        DiscreteFactor(["a"], [2], [3, 1], {"a": ["q", "p"]}),
    )
    assert ExactInference(from_pgmpy(model))("a").probability("a", "q").item() == pytest.approx(0.75)


def test_a_plate_that_only_names_tables_is_left_out(lawn, tmp_path):
    network = Network([*map(lawn.node, lawn.names), Node(Plate("weather", ["rain", "wet"]))])
    write_bif(network, tmp_path / "lawn.bif")
    assert tuple(to_pgmpy(network).nodes) == read_bif(tmp_path / "lawn.bif").names == lawn.names


def test_what_cannot_be_converted(neural, lawn, monkeypatch):
    with pytest.raises(ValueError, match="only tables, and 'x' has none"):
        to_pgmpy(neural)
    with pytest.raises(ValueError, match="over 'a' is a module"):
        to_pgmpy(Network([Node(Binary("a"))], potentials=[Potential("a", Lazy(nn.Linear))]))
    with pytest.raises(ValueError, match="no table for 'a', 'b'"):
        from_pgmpy(DiscreteBayesianNetwork([("a", "b")]))
    with pytest.raises(TypeError, match="not a Network"):
        from_pgmpy(lawn)
    monkeypatch.setitem(sys.modules, "pgmpy.models", None)
    with pytest.raises(ModuleNotFoundError, match="pip install pgmpy"):
        to_pgmpy(lawn)


@pytest.mark.parametrize("decimals", [2, 3, 4])
@pytest.mark.parametrize("count", [3, 7, 40])
def test_rows_that_pgmpy_has_rounded_are_scaled(tmp_path, decimals, count):
    network = chain(["a", "b"], [f"s{number}" for number in range(count)])
    model = to_pgmpy(network)
    BIFWriter(model, round_values=decimals).write(tmp_path / "rounded.bif")
    rounded = torch.tensor(model.get_cpds("b").values.round(decimals)).T
    found = read_bif(tmp_path / "rounded.bif").node("b").conditional.probabilities
    assert_close(found, rounded / rounded.sum(1, keepdim=True))


@pytest.mark.parametrize(
    ("row", "total"),
    [("0.34, 0.34, 0.34", 1.02), ("0.7, 0.2, 0.2", 1.1), ("0.336, 0.337, 0.337", 1.01), ("0, 0, 1.01", 1.01)],
)
def test_rows_that_rounding_cannot_explain_are_refused(tmp_path, row, total):
    path = tmp_path / "wrong.bif"
    path.write_text(f"variable a {{ type discrete [ 3 ] {{ p, q, r }}; }} probability ( a ) {{ table {row}; }}")
    with pytest.raises(ValueError, match=f"add up to {total}, not 1"):
        read_bif(path)


def assert_pgmpy_reads(network, path):
    renaming = write_bif(network, path, portable=True)
    theirs = from_pgmpy(BIFReader(path).get_model())
    names = [renaming.variables.get(name, name) for name in network.names]
    for old, new in zip(network.names, names, strict=True):
        assert theirs.states(new) == tuple(renaming.states.get(old, {}).get(each, each) for each in network.states(old))
    assert_close(joint(theirs, names), joint(network))
    assert_close(joint(read_bif(path)), joint(network))
    return renaming


def test_names_that_others_cannot_read_warn_and_can_be_replaced(tmp_path):
    network = chain(["age group", "age_group", "Größe"], ["<5", "5-6", ">5", "7", "plain", "5%"])
    with pytest.warns(UserWarning, match="cannot read the names 'age group', 'Größe', '<5', '5-6'.*portable=True"):
        assert not write_bif(network, tmp_path / "own.bif")
    assert read_bif(tmp_path / "own.bif").names == network.names
    renaming = assert_pgmpy_reads(network, tmp_path / "portable.bif")
    assert renaming.variables == {"age group": "age_group_2", "Größe": "Gro_e"}
    assert renaming.states["age group"] == {"<5": "lt_5", "5-6": "5_6", ">5": "gt_5", "5%": "_5"}


@pytest.mark.filterwarnings("error::UserWarning")
def test_plain_names_are_written_alike_and_without_a_warning(lawn, tmp_path):
    write_bif(lawn, tmp_path / "own.bif")
    assert not assert_pgmpy_reads(lawn, tmp_path / "portable.bif")
    assert (tmp_path / "own.bif").read_bytes() == (tmp_path / "portable.bif").read_bytes()


ODD_NAMES = [
    "table",
    "table1",
    "default.",
    "Age",
    "age",
    "1e5",
    "-1",
    "0.5",
    'a"b',
    "a\nb",
    "a//b",
    "(a|b)",
    "肺",
    "心",
    " ",
]


def test_pgmpy_reads_any_variables_once_they_are_portable(tmp_path):
    assert_pgmpy_reads(chain(ODD_NAMES, ["p", "q"]), tmp_path / "portable.bif")


def test_pgmpy_reads_any_states_once_they_are_portable(tmp_path):
    assert_pgmpy_reads(chain(["a", "b"], [*ODD_NAMES, ""]), tmp_path / "portable.bif")
