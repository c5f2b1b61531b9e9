import io

import numpy
import pandas
import polars
import pytest
import torch
from torch import nn

from fuseline.concepts import Binary, Categorical, ConceptBottleneck, Continuous, Ordinal, variables_from_table

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

CSV = """smoker,grade,colour,weight,sick,sign,side
yes,1,red,1.5,True,-1,right
no,,green,2.5,False,1,left
,10,blue,,,1,
yes,2,,0.5,True,-1,left
"""
VARIABLES = [
    Binary("smoker"),
    Ordinal("grade", ["1", "2", "10"]),
    Categorical("colour", ["blue", "green", "red"]),
    Continuous("weight"),
    Binary("sick", ["False", "True"]),
    Binary("sign", ["-1", "1"]),
    Binary("side", ["left", "right"]),
]
TABLES = {
    "pandas": lambda text: pandas.read_csv(io.StringIO(text)),
    "nullable": lambda text: pandas.read_csv(io.StringIO(text), dtype_backend="numpy_nullable"),
    "spaces": lambda text: pandas.read_csv(io.StringIO(text.replace(",", ", "))),
    "Polars": lambda text: polars.read_csv(text.encode()),
    "Polars with spaces": lambda text: polars.read_csv(text.replace(",", ", ").encode()),
    "dict of columns": lambda text: dict(pandas.read_csv(io.StringIO(text))),
    "dict of lists": lambda text: polars.read_csv(text.encode()).to_dict(as_series=False),
}


@pytest.mark.parametrize("kind", TABLES)
def test_a_table_makes_the_variables_that_it_then_labels(kind):
    table = TABLES[kind](CSV)
    *found, task = variables_from_table(table)
    assert [*found, task] == VARIABLES
    model, x = ConceptBottleneck(nn.Identity(), 3, found, task), torch.randn(4, 3)
    assert model.loss(x, table) == model.loss(x, polars.read_csv(CSV.encode(), infer_schema=False).to_dict())


def test_the_order_of_the_rows_does_not_matter_and_that_of_the_columns_is_kept():
    table = TABLES["pandas"](CSV)
    assert variables_from_table(table[::-1]) == VARIABLES
    assert variables_from_table(table, ["weight", "smoker"]) == [VARIABLES[3], VARIABLES[0]]


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (pandas.Categorical(["low"], ["low", "mid", "high"], ordered=True), Ordinal("a", ["low", "mid", "high"])),
        (polars.Series(["low"], dtype=polars.Enum(["low", "mid", "high"])), Ordinal("a", ["low", "mid", "high"])),
        (pandas.Categorical([3, 1, 2]), Categorical("a", list("123"))),
        (polars.Series(["q", "r", "p"], dtype=polars.Categorical), Categorical("a", list("pqr"))),
        (pandas.cut([1, 7, 12], [0, 5, 10, 15]), Ordinal("a", ["(0, 5]", "(5, 10]", "(10, 15]"])),
        (["abnormal", "none"], Binary("a", ["none", "abnormal"])),
        ([True, True], Binary("a", ["False", "True"])),
        (numpy.arange(21) * 2, Continuous("a")),
        (torch.tensor([0, 2, -1, 1]), Ordinal("a", list("012"))),
    ],
)
def test_kinds_of_column(column, expected):
    assert variables_from_table({"a": column}) == [expected]
    model = ConceptBottleneck(nn.Identity(), 1, variables_from_table({"a": column}), "y")
    assert model.loss(torch.zeros(len(column), 1), {"a": column}) > 0


def test_most_states_parts_ratings_from_measurements():
    assert variables_from_table({"a": [1, 2, 3]}, most_states=2) == [Continuous("a")]


@pytest.mark.parametrize(
    ("name", "cells", "reason"),
    [
        ("patient_id", [1, 2, 2] * 10, "is named like an identifier"),
        ("Unnamed: 0", range(30), "is named like an identifier"),
        ("case", range(30), "numbers the rows"),
        ("file", [f"{row}.png" for row in range(30)], "has another text in each row"),
        ("site", ["Oslo"] * 30, "holds only 'Oslo'"),
        ("note", [None] * 30, "is empty"),
        ("day", pandas.date_range("2020", periods=30), "holds .*neither text nor a number"),
        ("age", [*map(str, range(28)), "?", "?"], r"holds numbers, but also '\?'.*na_values="),
        ("town", [f"town {row % 25}" for row in range(30)], "has 25 different values"),
    ],
)
def test_a_column_that_makes_no_variable_is_left_out_with_the_reason(name, cells, reason):
    with pytest.warns(UserWarning, match=f"left out: '{name}' {reason}"):
        found = variables_from_table(pandas.DataFrame({name: cells, "body mass index": [20.5, 31.0] * 15}))
    assert found == [Continuous("body mass index")]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["yes", "no", "NA"], "'NA' becomes a state.*null_values="),
        (["1.5", "2.5", "#DIV/0!"], "holds numbers, but also '#DIV/0!'"),
        (["caf\u00e9", "cafe\u0301", "tea"], "become different states"),
        ([0, 1, -1], "-1 becomes a state"),
        (["yes", "Yes", "no"], "'Yes', 'yes' become different states"),
    ],
)
def test_doubtful_states_warn(cells, message):
    with pytest.warns(UserWarning, match=message):
        assert len(variables_from_table({"a": cells})[0].states) == 3


@pytest.mark.parametrize(
    ("table", "columns", "message"),
    [
        (TABLES["pandas"](CSV), ["smokr"], "did you mean 'smoker'"),
        (TABLES["pandas"](CSV), {"smoker", "sick"}, "a set has none"),
        (TABLES["pandas"](CSV)[["sick", "sick"]], "sick", "stand twice: 'sick'"),
        (TABLES["pandas"](CSV.replace(",", ";")), None, "give read_csv the file's separator"),
        (TABLES["pandas"](CSV)[:0], None, "'smoker' is empty"),
        (pandas.DataFrame([[1, 2]]), None, "read the file with its header"),
        ({"a": ["x", "x"], "b": ["x", "y"]}, ["a", "b"], "'a' holds only 'x'"),
        ({"a": torch.tensor([1, 2, 3])}, None, "give it as an array"),
    ],
)
def test_refusals(table, columns, message):
    with pytest.raises((TypeError, ValueError), match=message):
        variables_from_table(table, columns)
