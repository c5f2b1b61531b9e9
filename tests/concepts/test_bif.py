import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from fuseline.concepts import Categorical, Network, Node, Table, read_bif, write_bif

TEXT = """network garden {
}
variable rain {
  type discrete [ 2 ] { yes, no };
}
variable soil {
  type discrete [ 3 ] { <5, 5-12, wet/mud };
}
probability ( rain ) {
  table 0.25, 0.75;
}
probability ( soil | rain ) {
  (yes) 0.0, 0.5, 0.5;
  (no) 0.7, 0.2, 0.1;
}
"""
ROWS = "(yes) 0.0, 0.5, 0.5;\n  (no) 0.7, 0.2, 0.1;"


def read(folder, content):
    path = folder / "garden.bif"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_bif(path)


def assert_same(network, other, **tolerances):
    assert network.get_extra_state() == other.get_extra_state()
    for name in network.names:
        assert_close(*(one.node(name).conditional.probabilities for one in (network, other)), **tolerances)


SPELLINGS = {
    "plain": TEXT,
    "Windows": "\ufeff" + TEXT.replace("\n", "\r\n"),
    "old Mac": "// garden\r" + TEXT.replace("\n", "\r"),
    "one line": re.sub(r"\s*([^\w\s])\s*", r"\1", TEXT),
    "comments": "/* a {\n */" + TEXT.replace(";", "; // it's \"odd; }").replace("rain )", "rain/**/)"),
    "capitals": re.sub("network|variable|type|discrete|probability|table", lambda word: word[0].upper(), TEXT),
    "properties": TEXT.replace("{\n", '{\n property position = (1, 2) "a;b" https://example.org;\n'),
    "quotes and spaces": re.sub(r"rain|soil|yes|no|<5|5-12|wet/mud", r'"\g<0>"', TEXT)
    .replace(",", "")
    .replace("|", ""),
    "whole table": TEXT.replace(ROWS, "table 0 .7 5e-1 0.2 +0.5 1E-1;"),
    "default": TEXT.replace("(yes)", "default").replace("table", "default"),
    "tables first": TEXT[TEXT.index("probability") :] + TEXT[TEXT.index("variable") : TEXT.index("probability")],
    "rounded": TEXT.replace("0.25, 0.75", "0.24975, 0.74925"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings_read_alike(tmp_path, spelling):
    network = read(tmp_path, SPELLINGS[spelling])
    assert network.names == ("rain", "soil") and network.states("soil") == ("<5", "5-12", "wet/mud")
    assert network.node("rain").conditional.probabilities.tolist() == pytest.approx([0.25, 0.75], abs=1e-15)
    soil = network.node("soil").conditional.probabilities
    assert soil.flatten().tolist() == pytest.approx([0, 0.5, 0.5, 0.7, 0.2, 0.1], abs=1e-15)


@pytest.mark.parametrize(
    "state", ["very heavy", ">=7.5", "12+", "[0-5]", "rain(mm)", "Ärger", "table", "property", "0.5"]
)
def test_odd_states_need_no_quotes(tmp_path, state):
    assert read(tmp_path, TEXT.replace("yes", state)).states("rain") == (state, "no")


def test_the_last_parent_changes_fastest_in_a_whole_table(tmp_path):
    child = "variable c { type discrete[2] {a, b}; } probability (c | rain, soil) { table %s; }"
    numbers = ".1 .2 .3 .4 .5 .6 .9 .8 .7 .6 .5 .4"
    table = read(tmp_path, TEXT + child % numbers).node("c").conditional.probabilities
    assert table[1, 0].tolist() == pytest.approx([0.4, 0.6])


@pytest.mark.parametrize(
    ("old", "new", "line", "message"),
    [
        ("variable soil", "varaible soil", 6, "found 'varaible'"),
        ("variable soil", "variable rain", 6, "declared twice"),
        ("[ 3 ]", "[ 4 ]", 7, "should have 4 different states"),
        ("discrete [ 3 ]", "continuous", 7, "discrete"),
        ("yes, no }", "yes, no", 4, "expected '}'"),
        ("| rain", "| rian", 12, "did you mean 'rain'"),
        ("| rain", "| rain, rain", 12, "each named once"),
        ("(no)", "(No)", 14, "did you mean 'no'"),
        ("(no)", "(yes)", 14, "given twice"),
        ("(no)", "(no, yes)", 14, "a state for each of 1 parents"),
        ("  (no) 0.7, 0.2, 0.1;\n", "", 12, r"no probabilities for \(no\)"),
        ("0.7, 0.2, 0.1", "0,7, 0,2, 0,1", 14, "needs 3 probabilities here, but has 6"),
        ("0.7, 0.2, 0.1", "0.7, 0.2, 0.3", 14, r"'soil' given \(no\) add up to 1.2"),
        ("0.7, 0.2, 0.1", "1.1, -0.2, 0.1", 14, "found '-0.2'"),
        ("0.7, 0.2, 0.1", "nan, 0.2, 0.1", 14, "found 'nan'"),
        ("0.75;", "0.75", 11, "';' after the last"),
        ("0.1;\n}\n", "0.1;\n", 14, "the end of the file"),
        ("variable soil", "/* variable soil", 6, "never closed"),
        ("probability ( rain ) {\n  table 0.25, 0.75;\n}", "", 3, "'rain' has no probability block"),
        ("( rain ) {\n  table", "( rain | soil ) {\n  default", 9, "cycle"),
        (TEXT, "", 1, "the end of the file"),
    ],
)
def test_a_malformed_file_gets_its_line(tmp_path, old, new, line, message):
    with pytest.raises(ValueError, match=rf"garden.bif, line {line}: .*{message}"):
        read(tmp_path, TEXT.replace(old, new))


def test_another_encoding_is_refused_with_its_line(tmp_path):
    with pytest.raises(ValueError, match=r"line 4: .*save it as UTF-8"):
        read(tmp_path, TEXT.replace("yes", "sí").encode("cp1252"))


NAMES = st.lists(st.text("ab é,;(){}|/*[]", min_size=1, max_size=5), min_size=3, max_size=3, unique=True)


@pytest.mark.filterwarnings("ignore:pgmpy or pyAgrum cannot read")
@given(NAMES, NAMES)
def test_any_names_survive_writing(tmp_path_factory, names, states):
    tables = [Table(torch.rand((3,) * (count + 1), dtype=torch.float64).mul(30).softmax(-1)) for count in range(3)]
    network = Network(Node(Categorical(name, states), names[:i], tables[i]) for i, name in enumerate(names))
    path = tmp_path_factory.mktemp("bif") / "written.bif"
    write_bif(network, path)
    assert_same(read_bif(path), network, rtol=1e-13, atol=0)


@pytest.mark.filterwarnings("ignore:pgmpy or pyAgrum cannot read")
def test_a_real_network_is_written_as_it_was_read(networks, tmp_path):
    network = read_bif(networks / "child.bif")
    write_bif(network, tmp_path / "child.bif")
    assert_same(read_bif(tmp_path / "child.bif"), network, rtol=1e-13, atol=0)
    assert "table 0.1, 0.9;" in (tmp_path / "child.bif").read_text()


def test_a_network_of_modules_is_refused_and_the_old_file_kept(neural, tmp_path):
    (tmp_path / "old.bif").write_text(TEXT)
    with pytest.raises(ValueError, match=r"only tables.*fuseline.record"):
        write_bif(neural, tmp_path / "old.bif")
    assert (tmp_path / "old.bif").read_text() == TEXT
