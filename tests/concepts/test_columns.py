"""Columns and frames of pandas and Polars as labels, evidence and `do`."""

import io
import math
import subprocess
import sys

import numpy
import pandas
import polars
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fuseline import concepts
from fuseline.concepts import (
    Binary,
    Categorical,
    ConceptBottleneck,
    Continuous,
    Embedding,
    ExactInference,
    Lazy,
    MultivariateNormal,
    Network,
    Node,
    Ordinal,
    Plate,
    Potential,
    Question,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SMOKER, GRADE = Binary("smoker"), Ordinal("grade", list("12345"))
COLOUR, WEIGHT = Categorical("colour", ["red", "green", "blue"]), Continuous("weight")
LABELS = {
    "smoker": ["yes", "no", None, "yes"],
    "grade": ["1", None, "3", "4"],
    "colour": ["red", "green", "blue", None],
    "weight": [1.5, 2.5, None, 0.5],
    "sick": ["yes", "no", None, "yes"],
}
CSV = """id,smoker,grade,colour,weight,sick,file
7,yes,1,red,1.5,True,a.png
8,no,,green,2.5,False,b.png
9,,3,blue,,,c.png
10,yes,4,,0.5,True,d.png
"""
X = torch.arange(12.0).view(4, 3).sin()
FRAMES = pytest.mark.parametrize("frame", [pandas.DataFrame, polars.DataFrame])
SERIES = pytest.mark.parametrize("series", [pandas.Series, polars.Series, numpy.array])


@pytest.fixture
def model():
    return ConceptBottleneck(nn.Identity(), 3, [SMOKER, GRADE, COLOUR, WEIGHT], "sick").eval()


def read(variable, value=None, *, frame=None):
    """The name of the state that each row is taken for."""
    network = Network([Node(variable, (), Lazy(nn.Linear))])
    given = Question(network, [], do={variable.name: value} if frame is None else frame).do[variable.name]
    assert (given.certain == given.present).all()
    rows = zip(given.value.argmax(1).tolist(), given.present.tolist(), strict=True)
    return [variable.states[position] if present else None for position, present in rows]


COLUMNS = {
    "pandas": pandas.Series,
    "object": lambda cells: pandas.Series(cells, dtype=object),
    "NaN": lambda cells: [math.nan if cell is None else cell for cell in cells],
    "NA": lambda cells: pandas.Series([pandas.NA if cell is None else cell for cell in cells], dtype=object),
    "category": lambda cells: pandas.Series(cells, dtype="category"),
    "nullable": lambda cells: pandas.Series(cells).convert_dtypes(),
    "extension array": pandas.array,
    "shuffled": lambda cells: pandas.Series(cells, index=[2, 0, 3, 1]),
    "sliced": lambda cells: pandas.Series(cells, index=range(40, 44)),
    "reversed": lambda cells: pandas.Series(cells[::-1])[::-1],
    "named rows": lambda cells: pandas.Series(cells, index=list("wxyz")),
    "Polars": polars.Series,
    "Polars categorical": lambda cells: polars.Series(cells).cast(polars.String).cast(polars.Categorical),
    "Polars enum": lambda cells: (text := polars.Series(cells).cast(polars.String)).cast(
        polars.Enum(text.drop_nulls().unique().sort())
    ),
}


@pytest.mark.parametrize("kind", COLUMNS)
def test_named_labels_give_the_same_loss_in_every_kind_of_column(model, kind):
    columns = {name: COLUMNS[kind](cells) for name, cells in LABELS.items()}
    frame = (polars if "Polars" in kind else pandas).DataFrame(columns)
    assert model.loss(X, columns) == model.loss(X, frame) == model.loss(X, LABELS)


READERS = {
    "pandas": lambda text: pandas.read_csv(io.StringIO(text)),
    "nullable": lambda text: pandas.read_csv(io.StringIO(text), dtype_backend="numpy_nullable"),
    "category": lambda text: pandas.read_csv(io.StringIO(text), dtype="category"),
    "text": lambda text: pandas.read_csv(io.StringIO(text), dtype=str, keep_default_na=False),
    "Polars": lambda text: polars.read_csv(text.encode()),
    "Polars text": lambda text: polars.read_csv(text.encode(), infer_schema=False),
}
FILES = {
    "plain": CSV,
    "spaces": CSV.replace(",", " , "),
    "Excel": "\ufeff" + CSV.replace("\n", ",,\r\n").replace("True", "TRUE").replace("False", "FALSE"),
    "saved by pandas": READERS["pandas"](CSV).to_csv(),
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("file", FILES)
def test_a_file_gives_the_same_loss_however_it_was_saved_and_read(model, reader, file):
    assert model.loss(X, READERS[reader](FILES[file])) == model.loss(X, LABELS)


def test_a_row_of_a_frame_is_one_row(model):
    first = {name: cells[:1] for name, cells in LABELS.items()}
    assert model.loss(X[:1], READERS["pandas"](CSV).iloc[0]) == model.loss(X[:1], first)


@SERIES
def test_integer_columns_stay_positions_and_warn_where_they_look_like_names(series):
    with pytest.warns(UserWarning, match="'grade' are read as positions.*numbered=True") as caught:
        assert read(GRADE, series([1, 2, 3, 4])) == list("2345")
    assert caught[0].filename == __file__
    assert read(GRADE, series([0, 4, -1])) == ["1", "5", None]
    assert read(COLOUR, series([1, 2])) == ["green", "blue"]
    assert read(Ordinal("count", list("012")), series([1, 2])) == ["1", "2"]
    with pytest.raises(ValueError, match=r"no state at position 5.*the state of that name"):
        read(GRADE, series([1, 5]))
    with pytest.raises(ValueError, match="count from 1, subtract 1"):
        read(COLOUR, series([1, 3]))


@pytest.mark.parametrize("dtype", ["category", "Int64", "uint8"])
def test_integers_of_other_types_warn_too(dtype):
    with pytest.warns(UserWarning, match="read as positions"):
        assert read(GRADE, pandas.Series([1, 4], dtype=dtype)) == ["2", "5"]


def test_each_way_that_the_warning_names_works():
    column, numbered = pandas.Series([1, 2, 3, 4]), Ordinal("grade", list("12345"), numbered=True)
    assert read(GRADE, frame=column.to_frame("grade")) == read(GRADE, column.astype(str)) == list("1234")
    assert read(numbered, column) == read(numbered, [1, 2, 3, 4]) == list("1234")
    assert read(GRADE, torch.tensor([1, 2, 3, 4])) == read(numbered, torch.tensor([1, 2, 3, 4])) == list("2345")
    with pytest.raises(TypeError, match=r"cannot take 1\..*numbered=True"):
        read(GRADE, [1, 2, 3, 4])


@pytest.mark.parametrize(
    "column",
    [
        pandas.Series([1, None, 5]),
        pandas.Series([1, None, 5], dtype="Int64"),
        pandas.Series([1, None, 5], dtype="category"),
        pandas.Series([1, None, 5], dtype=object),
        pandas.Series([1, None, 5]).astype(str),
        polars.Series([1, None, 5], dtype=polars.UInt8),
        polars.Series([1, None, 5]).cast(polars.Decimal(3, 1)),
    ],
    ids=lambda column: str(column.dtype),
)
def test_a_rating_with_a_gap_names_its_states(column):
    assert read(GRADE, column) == ["1", None, "5"]


@FRAMES
def test_numbers_in_a_frame_name_states_or_else_are_positions(frame):
    assert read(COLOUR, frame=frame({"colour": [2, None, 0]})) == ["blue", None, "red"]
    assert read(SMOKER, frame=frame({"smoker": [1, None, 0]})) == ["yes", None, "no"]
    assert read(Binary("sex", ["1", "2"]), frame=frame({"sex": [1, None, 1]})) == ["1", None, "1"]
    assert read(Binary("sign", ["-1", "+1"]), frame=frame({"sign": [-1, 1]})) == ["-1", "+1"]
    dose = numpy.array([0.1, 0.3], numpy.float32)
    assert read(Ordinal("dose", ["0.1", "0.2", "0.3"]), frame=frame({"dose": dose})) == ["0.1", "0.3"]
    with pytest.raises(ValueError, match="0 is none of them"):
        read(GRADE, frame=frame({"grade": [0, 1]}))
    with pytest.raises(ValueError, match=r"no state at position 1\.5"):
        read(COLOUR, frame=frame({"colour": [1.5]}))


@SERIES
@pytest.mark.parametrize("signs", [[-1, 1], [1] * 31 + [-1]])
def test_signs_stay_gaps_and_warn(series, signs):
    with pytest.warns(UserWarning, match=r"only -1 and \+1.*replace it by 0"):
        assert read(SMOKER, series(signs)) == [None if sign < 0 else "yes" for sign in signs]
    with pytest.warns(UserWarning, match=r"only -1 and \+1"):
        read(SMOKER, frame=pandas.DataFrame({"smoker": signs}))
    with pytest.raises(ValueError, match="never logits or signs"):
        read(SMOKER, series([*map(float, signs), math.nan]))
    assert read(SMOKER, series([-1, 0, 1])) == [None, "no", "yes"]
    assert read(SMOKER, torch.tensor([-1, 1])) == [None, "yes"]


@pytest.mark.parametrize(
    "states", [["yes", "no"], ["True", "False"], ["Y", "N"], ["present", "absent"], ["smoker", "non-smoker"]]
)
@pytest.mark.parametrize(
    "true", [True, [True], numpy.True_, torch.tensor([True]), pandas.array([True]), polars.Series([True])]
)
def test_true_stays_the_second_state_and_warns_where_the_names_say_otherwise(states, true):
    with pytest.warns(UserWarning, match=f"True means the second state of 'a', which is '{states[1]}'"):
        assert read(Binary("a", states), true) == [states[1]]
    assert read(Binary("a", states[::-1]), true) == read(Categorical("a", states), true) == [states[0]]


@pytest.mark.parametrize("states", [["F", "M"], ["M", "F"], ["left", "right"]])
def test_names_that_tell_nothing_take_true_only_as_binary(states):
    assert read(Binary("a", states), [True, None, False]) == [states[1], None, states[0]]
    with pytest.raises(TypeError, match="not Binary"):
        read(Categorical("a", states), True)


@SERIES
@pytest.mark.parametrize("kind", [Binary, Categorical])
def test_a_one_that_means_no_warns(series, kind):
    with pytest.warns(UserWarning, match="for 'a' 1 means 'no'"):
        assert read(kind("a", ["yes", "no"]), series([1, 0])) == ["no", "yes"]
    assert read(kind("a", ["yes", "no"]), torch.tensor([1, 0])) == ["no", "yes"]


def test_a_state_that_pandas_takes_for_a_gap_warns():
    pain, text = Ordinal("pain", ["None", "Mild", "Severe"]), "pain\nNone\nMild\n"
    with pytest.warns(UserWarning, match="never the state 'None'.*keep_default_na=False"):
        assert read(pain, frame=READERS["pandas"](text)) == [None, "Mild"]
    assert read(pain, frame=READERS["text"](text)) == read(pain, frame=READERS["Polars"](text)) == ["None", "Mild"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text.replace(",", ";"), "no column of labels.*separator"),
        (lambda text: text.replace("smoker", "Smoker"), "column 'Smoker', but the variable is 'smoker'"),
        (lambda text: text.replace("green", "Green"), "'Green' is not a state of 'colour'; did you mean 'green'"),
        (lambda text: text.replace(",no,,", ",no,?,"), r"If '\?' marks a gap.*na_values="),
        (lambda text: text.replace("2.5", '"2,5"'), "'weight' is continuous.*not '2,5'"),
        (lambda text: text.replace("2.5", "inf"), "'weight' is infinite in row 1"),
        (lambda text: text.replace("file", " grade"), "stand twice: 'grade'"),
        (lambda text: text[: text.index("10,")], "has 4 rows but 'smoker' has 3"),
    ],
)
@pytest.mark.parametrize("reader", ["pandas", "Polars"])
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(model, reader, change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        model.loss(X, READERS[reader](change(CSV)))


@pytest.mark.parametrize("reader", ["pandas", "Polars"])
def test_a_column_that_was_meant_for_a_variable_is_not_lost_in_silence(model, reader):
    with pytest.warns(UserWarning, match="no column 'colour', and its column 'color' is not read"):
        model.loss(X, READERS[reader](CSV.replace("colour", "color")))
    with pytest.warns(UserWarning, match="columns 'grade' and 'grade.+', and only the first is read"):
        assert model.loss(X, READERS[reader](CSV.replace("file", "grade"))) == model.loss(X, LABELS)


def test_an_index_and_repeated_names_matter_only_for_variables(model):
    frame = READERS["pandas"](CSV)
    assert model.loss(X, frame[["file", *frame.columns]].set_index("id")) == model.loss(X, LABELS)
    with pytest.raises(ValueError, match="stand twice: 'grade'"):
        model.loss(X, frame[["grade", *frame.columns]])
    with pytest.warns(UserWarning, match="'colour' as its index.*reset_index"):
        model.loss(X, frame.set_index("colour"))


def test_what_is_no_frame_or_in_the_wrong_place_is_refused(model, lawn):
    with pytest.raises(TypeError, match="collect"):
        model.loss(X, polars.LazyFrame(LABELS))
    with pytest.raises(TypeError, match="or a frame, not a Series"):
        model.loss(X, pandas.Series(LABELS["sick"]))
    with pytest.raises(TypeError, match=r"not a frame.*evidence="):
        ExactInference(lawn)(pandas.DataFrame({"rain": ["yes"]}))


@FRAMES
def test_a_column_is_read_for_an_input_only_if_it_holds_numbers(model, frame):
    assert model(X, frame({"input": list("abcd"), "smoker": ["yes"] * 4}))["smoker"].tolist() == [[0, 1]] * 4
    engine = ExactInference(Network([Node(Embedding("age", 1)), Node(SMOKER, "age", Lazy(nn.Linear))]))
    expected = engine("smoker", {"age": torch.tensor([3.0, 4.0])})["smoker"]
    assert_close(engine("smoker", frame({"age": [3, 4]}))["smoker"], expected)


@FRAMES
def test_every_call_on_a_model_takes_a_frame(model, frame):
    table, wanted = frame(LABELS), {name: LABELS[name] for name in ("smoker", "weight")}
    assert_close(model(X, frame(wanted))["sick"], model(X, wanted)["sick"])
    assert repr(concepts.score(model(X), table)) == repr(concepts.score(model(X), LABELS))
    corrected = [concepts.intervene(model, X, each, budget=2, policy="gradient") for each in (table, LABELS)]
    assert corrected[0].corrected == corrected[1].corrected
    curves = [concepts.intervention_curve(model, X, each, policies="gradient", values=each) for each in (table, LABELS)]
    assert curves[0] == curves[1]


QUESTIONS = {
    "exact": lambda network, seen, do: ExactInference(network)("sky", seen, do)["sky"],
    "belief": lambda network, seen, do: concepts.BeliefPropagationInference(network)("sky", seen, do)["sky"],
    "importance": lambda network, seen, do: concepts.ImportanceInference(network, 500)("sky", seen, do)["sky"],
    "labels": lambda network, seen, do: concepts.ForwardInference(network)([], do=do, labels=seen).log_likelihoods,
    "joint": lambda network, seen, do: ExactInference(network).joint(["sky", "rain"], seen, do),
    "most probable": lambda network, seen, do: ExactInference(network).most_probable(seen, do).log_probability,
    "counterfactual": lambda network, seen, do: concepts.counterfactual(network, "wet", seen, do, noise="gumbel")[
        "wet"
    ],
    "effect": lambda network, seen, do: concepts.causal_effect(ExactInference(network), "sprinkler", "rain", seen),
    "gain": lambda network, seen, do: concepts.expected_information(ExactInference(network), "sky", None, seen, do),
    "potentials": lambda network, seen, do: ExactInference(
        Network(map(network.node, network.names), potentials=[Potential(["rain", "wet"], [[1, 2], [3, 1]])])
    )("sky", seen, do)["sky"],
}


@FRAMES
@pytest.mark.parametrize("question", QUESTIONS)
def test_every_question_takes_frames(lawn, frame, question):
    def ask(make):
        torch.manual_seed(0)
        return QUESTIONS[question](lawn, make({"wet": ["yes", None, "no"]}), make({"sprinkler": [None, "on", "off"]}))

    assert_close(ask(frame), ask(dict))


@FRAMES
def test_plates_and_vectors_take_frames(frame):
    grades = Plate("grades", [Ordinal(name, list("123")) for name in "ab"])
    sizes = Plate("sizes", [Continuous("u"), Continuous("v")])
    model = ConceptBottleneck(nn.Identity(), 3, [grades, sizes, MultivariateNormal("place", 2)], "y").eval()
    rest = {"u": [1.0, 2.0, None, 3.0], "v": [0.0, 1.0, 2.0, 3.0], "place": [[1.0, 2.0], None, [3.0, 4.0], [0.0, 1.0]]}
    named = {"a": ["1", "2", None, "1"], "b": ["2", "2", "1", "1"]}
    expected = model.loss(X, named | rest)
    assert_close(model.loss(X, frame({"a": [1, 2, None, 1], "b": [2, 2, 1, 1]} | rest)), expected)
    assert_close(model.loss(X, frame({"grades": list(map(list, zip(*named.values(), strict=True)))} | rest)), expected)
    place = frame({"across": [1, None, 3, 0], "down": [2, None, 4, 1]})
    assert_close(model.loss(X, named | rest | {"place": place}), expected)


def test_several_batch_axes_take_arrays_of_columns_but_no_frame(model):
    frame = pandas.DataFrame(LABELS)
    arrays = {name: frame[name].to_numpy().reshape(2, 2) for name in frame}
    assert_close(model.loss(X.view(2, 2, 3), arrays, batch_axes=2), model.loss(X, LABELS))
    with pytest.raises(ValueError, match=r"has the shape \[4\].*batch_axes=2"):
        model.loss(X.view(2, 2, 3), frame, batch_axes=2)


@FRAMES
def test_an_answer_as_a_frame_has_gaps_for_impossible_rows_and_serves_as_evidence(lawn, frame):
    engine = ExactInference(lawn, impossible="nan")
    table = frame(engine("rain", {"sky": ["clear", "stormy"], "rain": ["yes", None]}).to_columns())
    assert read(lawn.variables["rain"], frame=table) == [None, "yes"]
    assert list(table["rain=yes"]) == pytest.approx([math.nan, 0.9], nan_ok=True)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_each_answer_for_a_named_state_has_its_own_numbers_in_the_networks_dtype(lawn, dtype):
    engine = ExactInference(lawn.to(dtype))
    engine("sky", {"sky": "cloudy"})["sky"].zero_()
    assert_close(engine("sky", {"sky": "cloudy"})["sky"], torch.tensor([[0, 1, 0]], dtype=dtype))


def test_no_library_of_tables_is_imported():
    program = "import sys, fuseline.concepts; print(*{'pandas', 'polars', 'pgmpy'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == []


@pytest.mark.parametrize("origin", ["refilled", "inference mode"])
def test_labels_need_not_be_fit_for_autograd(origin):
    model, x = ConceptBottleneck(nn.Linear(2, 3), 3, Plate("marks", ["a", "b"]), "y"), torch.randn(2, 2)
    labels = {"marks": torch.tensor([[1, 0], [1, 1]]), "y": torch.tensor([1, 0])}
    expected = torch.autograd.grad(model.loss(x, labels), list(model.parameters()))
    with torch.inference_mode(origin == "inference mode"):
        labels = {name: label.clone() for name, label in labels.items()}
    loss = model.loss(x, labels)
    if origin == "refilled":
        labels["y"].zero_()
    assert_close(torch.autograd.grad(loss, list(model.parameters())), expected)


@pytest.mark.parametrize("library", [pandas, polars])
def test_a_plates_column_of_lists_is_read_as_its_members_columns_are(library):
    plate = Plate("grades", [Ordinal(name, ["1", "2", "3"]) for name in "ab"])
    model, x = ConceptBottleneck(nn.Linear(2, 3), 3, plate, "y"), torch.randn(3, 2)
    expected = model.loss(x, {"a": ["1", None, "2"], "b": ["2", None, None]})
    assert_close(model.loss(x, library.DataFrame({"grades": [[1, 2], None, [2, None]]})), expected)
    with pytest.raises(ValueError, match="'a' has a value of its own and one through the plate"):
        model.loss(x, library.DataFrame({"grades": [[1, 2]] * 3, "a": [1] * 3}))
    with pytest.raises(ValueError, match=r"shape \[rows, 2\], not \[3, 3\]"):
        model.loss(x, library.DataFrame({"grades": [[1, 2, 3]] * 3}))


def test_a_number_means_one_state_throughout_a_plate():
    with pytest.raises(ValueError, match="'a' has numbered=True and 'b' has not"):
        Plate("grades", [Binary("a", ["1", "2"], numbered=True), Binary("b", ["1", "2"])])
    assert Plate("marks", [Binary("a", numbered=True), "b"]).names == ("a", "b")


def test_labels_too_short_for_a_plate_of_vectors_name_the_member():
    model = ConceptBottleneck(nn.Linear(2, 3), 3, Plate("places", [MultivariateNormal(name, 2) for name in "ab"]), "y")
    with pytest.raises(ValueError, match="'a' takes 2 numbers a row"):
        model.loss(torch.randn(1, 2), {"places": torch.ones(1, 2)})
