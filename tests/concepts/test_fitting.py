import itertools
import math

import numpy
import pandas
import polars
import pytest
import torch
from pgmpy.parameter_estimator import DiscreteEM
from torch.testing import assert_close

from fuseline.concepts import (
    AncestralInference,
    Binary,
    Categorical,
    ExactInference,
    ImpossibleEvidenceError,
    Lazy,
    Network,
    Node,
    Ordinal,
    Plate,
    Potential,
    Table,
    fit_tables,
    read_bif,
    to_pgmpy,
)

pytestmark = pytest.mark.filterwarnings("error:EM has not converged")


def draw(network, rows, gaps=0.0):
    drawn = AncestralInference(network, rows).sample()
    frame = pandas.DataFrame(
        {name: numpy.array(network.states(name))[drawn[name][:, 0].numpy()] for name in network.names}
    )
    return frame.mask(torch.rand(frame.shape).numpy() < gaps)


def with_tables(network, make=lambda name: Lazy(Table, dtype=torch.float64)):
    return Network(Node(network.variables[name], network.parents(name), make(name)) for name in network.names)


def shaken(network):
    return with_tables(network, lambda name: Table(torch.randn_like(tables(network)[name]).softmax(-1)))


def tables(network):
    return {name: network.node(name).conditional.probabilities.detach() for name in network.names}


def log_likelihood(network, rows):
    return ExactInference(network)([], rows).log_evidence.sum().item()


def pair(first=None, second=None):
    lazy = Lazy(Table, dtype=torch.float64)
    return Network([Node(Binary("a"), (), first or lazy), Node(Binary("b"), "a", second or lazy)])


def step_by_enumeration(network, frame, prior):
    """One iteration, with the posterior of each row over all joint states."""
    given = tables(network)
    counts = {name: torch.full_like(table, prior) for name, table in given.items()}
    sizes = [range(len(network.states(name))) for name in network.names]
    worlds = [dict(zip(network.names, states, strict=True)) for states in itertools.product(*sizes)]

    def cell(name, world):
        return tuple(world[member] for member in (*network.parents(name), name))

    for _, row in frame.iterrows():
        agreeing = [w for w in worlds if all(network.states(n)[w[n]] == state for n, state in row.dropna().items())]
        weights = [math.prod(given[name][cell(name, world)].item() for name in given) for world in agreeing]
        for (world, weight), name in itertools.product(zip(agreeing, weights, strict=True), given):
            counts[name][cell(name, world)] += weight / sum(weights)
    return {name: each / each.sum(-1, keepdim=True) for name, each in counts.items()}


@pytest.mark.parametrize(("rows", "gaps", "memory_limit"), [(1, 0, 2**28), (5, 0.3, 2**28), (80, 0.3, 2e4)])
def test_an_iteration_matches_enumeration(lawn, rows, gaps, memory_limit):
    network, frame = shaken(lawn), draw(lawn, rows, gaps)
    expected, before = step_by_enumeration(network, frame, 0.5), log_likelihood(network, frame)
    fit = fit_tables(network, frame, prior=0.5, iterations=1, tolerance=0, memory_limit=memory_limit)
    assert_close(tables(network), expected, rtol=1e-12, atol=0)
    assert fit.log_likelihoods == pytest.approx([before, log_likelihood(network, frame)], rel=1e-12)


def test_asia_with_gaps_is_at_least_as_likely_as_under_pgmpys_tables_and_the_true_ones(networks):
    truth = read_bif(networks / "asia.bif")
    frame, network = draw(truth, 20_000, 0.3), with_tables(truth)
    fit = fit_tables(network, frame, prior=0)
    model = to_pgmpy(truth)
    fitted = DiscreteEM(state_names=model.states, show_progress=False).fit(model, frame).parameters_
    theirs = {}
    for table in fitted:
        family = [*truth.parents(table.variable), table.variable]
        assert all(tuple(table.state_names[name]) == truth.states(name) for name in family)
        # Its zeros, from the few rows without a gap, would make other rows impossible.
        theirs[table.variable] = torch.tensor(table.values).permute(*map(table.variables.index, family)).clamp(1e-10)
    assert fit.converged and fit.log_likelihood == pytest.approx(log_likelihood(network, frame), rel=1e-12)
    assert fit.log_likelihood >= log_likelihood(with_tables(truth, lambda name: Table(theirs[name])), frame)
    assert fit.log_likelihood >= log_likelihood(truth, frame)
    assert (numpy.diff(fit.log_likelihoods) > 0).all()


def test_a_hidden_variable_is_found_from_equal_probabilities_and_the_seed_decides_how():
    def sign(name):
        return Node(Binary(name), "cause", Table([[0.9, 0.1], [0.2, 0.8]], torch.float64))

    truth = Network([Node(Binary("cause"), (), Table([0.6, 0.4], torch.float64)), *map(sign, "abc")])
    frame, fitted = draw(truth, 1000).drop(columns="cause"), [with_tables(truth) for _ in range(3)]
    fit = fit_tables(fitted[0], frame, prior=0, tolerance=1e-6)
    assert fit.unseen == ("cause",) and fit.log_likelihood > log_likelihood(truth, frame)
    fit_tables(fitted[1], frame, prior=0, tolerance=1e-6)
    fit_tables(fitted[2], frame, prior=0, tolerance=1e-6, seed=1)
    assert tables(fitted[0])["a"].equal(tables(fitted[1])["a"])
    assert not tables(fitted[0])["a"].equal(tables(fitted[2])["a"])


ROWS = {"a": ["no", "no", "no"], "b": ["yes", "yes", "no"]}


@pytest.mark.parametrize(
    ("options", "a", "b"),
    [
        ({}, [4 / 5, 1 / 5], [[2 / 5, 3 / 5], [0.5, 0.5]]),
        ({"prior": 0}, [1, 0], [[1 / 3, 2 / 3], [0.5, 0.5]]),
        ({"prior": {"b": [[1, 0], [1, 3]]}}, [4 / 5, 1 / 5], [[0.5, 0.5], [0.25, 0.75]]),
    ],
)
@pytest.mark.parametrize("form", [dict, pandas.DataFrame, polars.DataFrame])
def test_whole_rows_are_counted_with_the_prior(form, options, a, b):
    network = pair()
    fit_tables(network, form(ROWS), **options)
    assert_close(tables(network), {"a": torch.tensor(a).double(), "b": torch.tensor(b).double()}, check_dtype=False)
    assert all(weight.isfinite().all() and weight.grad is None for weight in network.parameters())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_zeros_and_frozen_tables_stay_also_without_gradients(mode):
    network = pair(Table([0.3, 0.7]).requires_grad_(False), Table([[0.5, 0.5], [1, 0]]))
    with mode():
        fit_tables(network, ROWS)
    assert_close(tables(network), {"a": torch.tensor([0.3, 0.7]), "b": torch.tensor([[0.4, 0.6], [1, 0]])})


def test_a_shared_table_pools_its_counts_among_inputs_and_plates():
    shared, plate = Table([[0.5, 0.5], [0.5, 0.5]]), Plate("signs", ["b", "c"])
    network = Network([Node(Binary("a")), *(Node(member, "a", shared) for member in plate.members), Node(plate)])
    fit_tables(network, {"a": ["no", "yes"], "signs": [["yes", "yes"], ["no", None]]}, tolerance=1e-14)
    assert_close(shared.probabilities, torch.tensor([[1 / 4, 3 / 4], [2 / 3, 1 / 3]]))


def test_rows_that_differ_only_in_the_first_of_many_columns_stay_apart():
    names = [f"v{number}" for number in range(40)]
    network = Network(Node(Categorical(name, list("pqr")), (), Lazy(Table)) for name in names)
    fit_tables(network, dict.fromkeys(names, "r") | {"v0": list("ppqr")}, prior=0)
    assert_close(tables(network)["v0"], torch.tensor([0.5, 0.25, 0.25]))


def test_a_frames_ratings_are_names():
    network = Network([Node(Ordinal("grade", list("123")), (), Lazy(Table))])
    fit_tables(network, pandas.DataFrame({"grade": [1, 1, 1, 2], "id": range(4)}), prior=0)
    assert_close(tables(network)["grade"], torch.tensor([0.75, 0.25, 0]))


def test_too_few_iterations_warn(lawn):
    with pytest.warns(UserWarning, match="not converged after 2 iterations"):
        assert not fit_tables(shaken(lawn), draw(lawn, 50, 0.5), iterations=2).converged


def test_impossible_rows_are_named_and_leave_the_network_as_it_was():
    network = pair(second=Table([[1, 0], [0.5, 0.5]], torch.float64))
    before = tables(network)
    with pytest.raises(ImpossibleEvidenceError, match="rows 0, 1: the tables' zeros"):
        fit_tables(network, ROWS)
    assert_close(tables(network), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ({"a": [None]}, {}, "nothing to fit"),
        ({"a": []}, {}, "nothing to fit"),
        ({"a": [0.5]}, {}, "row 0 of 'a' is uncertain"),
        ({"a": ["no"] * 2, "b": ["no"] * 3}, {}, "'b' has 3 rows but 'a' has 2"),
        (ROWS, {"prior": -1}, "count from zero up"),
        (ROWS, {"prior": {"b": [1, 2, 3]}}, r"shape \[2, 2\]"),
        (ROWS, {"prior": {"c": 1}}, "'c' is not a variable"),
        (ROWS, {"iterations": 0}, "iterations must be"),
        (ROWS, {"tolerance": -1}, "tolerance is"),
    ],
)
def test_bad_arguments(rows, options, message):
    with pytest.raises(ValueError, match=message):
        fit_tables(pair(), rows, **options)


def test_networks_that_em_cannot_fit(neural):
    with pytest.raises(ValueError, match="EM fits only tables"):
        fit_tables(neural, {"a": ["no"]})
    with pytest.raises(ValueError, match="EM needs a directed network"):
        fit_tables(Network([Node(Binary("a"))], potentials=[Potential("a", [1, 2])]), {"a": ["no"]})
    with pytest.raises(ValueError, match="requires_grad_"):
        fit_tables(pair().requires_grad_(False), ROWS)
