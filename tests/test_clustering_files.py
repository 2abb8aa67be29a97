import json

import networkx as nx
import numpy as np
import pytest
from typer.testing import CliRunner

from jaxdrop.cli import app
from jaxdrop.data import load_graph, load_symbols

LINKS = "a b 2\nb c 1\na c 1\nc d 1\nd e 1\ne f 3\nd f 1\n"
PAIRS = "".join(line[:3] + "\n" for line in LINKS.splitlines())
GML = """Creator "a graph [ tool"
graph [ node [ id 1 label "\u00e9" ] node [ id 2 label "b" ] node [ id 7 label "alone" ]
  edge [ source 1 target 2 value 2 ] edge [ source 2 target 1 ] edge [ source 2 target 2 ] ]"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxdrop.cli.keep_compilations", lambda: None)

    def write(text):
        (tmp_path / "file").write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / "file"

    return write


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def links(graph):
    entries = graph.adjacency.todok().items()
    return {tuple(sorted((graph.nodes[i], graph.nodes[j]))): x for (i, j), x in entries}


@pytest.mark.parametrize(
    "text",
    [
        *(LINKS.replace(" ", mark) for mark in (",", ", ", ";", "\t", "|", "   ")),
        "\ufeff" + LINKS.replace("\n", "\r\n\r\n"),
        "# made by hand\n%sym positive\n" + LINKS,
        "My small graph,,\n,,\nSource,TARGET,Weight\n" + LINKS.replace(" ", ",") + ",,\n",
        "who whom times\n" + LINKS,
        "id,weight,to,from\n"
        + "".join(f"{i},{x[4]},{x[2]},{x[0]}\n" for i, x in enumerate(LINKS.splitlines())),
        LINKS.replace(" ", ";").replace("\n", ",0\n"),
        "".join(f"{x[:3]} {{'weight': {x[4]}}}\n" for x in LINKS.splitlines()),
        LINKS + "".join(f"{x[2]} {x[0]} {x[4]}\n" for x in LINKS.splitlines()),
        PAIRS + "b a\ne f\ne f\n",
    ],
)
def test_an_edge_list_as_users_save_it(write, text):
    expected = {(x[0], x[2]): int(x[4]) for x in LINKS.splitlines()}
    assert links(load_graph(write(text))) == expected


def test_names_stay_as_written(write):
    graph = load_graph(write('007,7\n7,NA\n"Smith, J",#tag\n#tag,7\nalone\n007,007\n'))
    assert graph.nodes == ["007", "7", "NA", "Smith, J", "#tag", "alone"]
    assert graph.degrees.tolist() == [3, 3, 1, 1, 2, 0]
    assert load_graph(write("Karate club\nfirst second\n1 2\n2 3\n")).nodes == ["1", "2", "3"]
    assert load_graph(write("node1 node2\nnode2 node3\n")).size == 3
    assert load_graph(write("Anna Bob\nBob ANNA\n"), exact_names=True).size == 3


def test_gml_with_repeats_loops_and_an_isolated_node(write):
    graph = load_graph(write(GML))
    assert graph.nodes == ["\u00e9", "b", "alone"]
    assert links(graph) == {("b", "\u00e9"): 3, ("b", "b"): 2}
    assert links(load_graph(write(GML), weighted=False)) == {("b", "\u00e9"): 1, ("b", "b"): 2}
    assert load_graph(write(GML.replace("alone", "b"))).nodes == ["1", "2", "7"]
    directed = write(GML.replace("graph [ node", "graph [ directed 1 node"))
    assert links(load_graph(directed, undirected=True)) == links(graph)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no links"),
        (LINKS + "a f -1\na f 2\n", "negative"),
        (LINKS + "a f 0.5\n", "'a' and 'f' is not a whole number"),
        (LINKS + "a f 1,000\n", "line 8: the mark"),
        (LINKS + "a f many\n", "line 8: the weight 'many'"),
        (LINKS + "a f\n", "line 8: the weight is missing"),
        ("Anna Bob\nBob ANNA\n", "'Anna' and 'ANNA' may be one node"),
        (LINKS + "a f 1 2020\n", "line 8 has 4 cells"),
        ("a,b\n,c\n", "line 2: a node's name is missing"),
        ("Small graph\n" + PAIRS, "line 1 could be a heading or a link"),
        ("Source,Target,Type\na,b,Directed\n", "directed"),
        (GML.replace("graph [ node", "graph [ directed 1 node"), "--undirected"),
        (GML[:-20], "not valid GML"),
        ("%%MatrixMarket matrix coordinate\n3 3 1\n1 2\n", "not a Matrix Market graph"),
        (LINKS.encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_graph_file_gets_one_line(write, text, message):
    result = run("cut", write(text), "--groups", 2)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert message in result.stderr


def test_the_cut_command(write, optimised):
    club = nx.relabel_nodes(nx.karate_club_graph(), {0: "\x1b[31mHi"})
    path = write("\n".join(nx.generate_edgelist(club, data=False)) + "\nalone\n")
    report = json.loads(run("cut", path, "--groups", 2, "--json").stdout)
    assert set(report["labels"]) == set(report["certainty"]) == {*map(str, club), "alone"}
    assert report["labels"]["\x1b[31mHi"] != report["labels"]["33"] == report["labels"]["8"]
    assert report["certainty"]["33"] > 0.95 > report["certainty"]["2"]
    table = run("cut", path).stdout
    assert "\x1b" not in table
    assert "0.500  alone  (isolated)" in table
    assert "more groups (36) than nodes (35)" in run("cut", path, "--groups", 36).stderr


def test_the_markov_command(write):
    choices = np.random.default_rng(0).integers(2, size=300)
    words = [("a", "b", "\x1b[2J", "y")[2 * (i % 2) + c] for i, c in enumerate(choices)]
    path = write(" ".join(words[:99]) + "\r\n\n" + "\t".join(words[99:]) + " once")
    report = json.loads(run("markov", path, "--clusters", 2, "--json").stdout)
    assert report["labels"] == {"\x1b[2J": 0, "y": 0, "a": 1, "b": 1, "once": 1}
    assert (report["order"], report["steps"], report["seen_once"]) == (1, 300, ["once"])
    table = run("markov", path, "--clusters", 2, "--lines").stdout
    assert "299 steps" in table
    assert "\x1b" not in table
    short = run("markov", write("a b a"), "--clusters", 2)
    assert (short.exit_code, "too short" in short.stderr) == (2, True)


@pytest.mark.parametrize("text", ["a,b,c,a\n", "a, b, c, a", "a;b\nc;a\n"])
def test_another_separator_is_named_and_can_be_given(write, text):
    with pytest.raises(ValueError, match="as the separator"):
        load_symbols(write(text))
    assert load_symbols(write(text), separator=text[1]) == [list("abca")]


def test_prose_keeps_its_commas(write):
    assert load_symbols(write("well, it is, then")) == [["well,", "it", "is,", "then"]]
