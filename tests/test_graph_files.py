"""Graphs and sequences as people have them, against what NetworkX, SciPy and pandas wrote."""

import gzip
import os
import subprocess
import sys
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import scipy.io

from jaxdrop.data import load_graph, load_symbols

FILES = Path(__file__).parent / "files"


@pytest.fixture
def write(tmp_path):
    def write(text, name="file"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return write


def links(graph):
    entries = graph.adjacency.todok().items()
    return {frozenset((graph.nodes[i], graph.nodes[j])): x for (i, j), x in entries}


def size(path, **options):
    graph = load_graph(path, **options)
    return graph.size, graph.links


@pytest.mark.parametrize(
    ("name", "refusal", "options", "expected"),
    [
        ("commented.net", None, {}, (4, 4)),
        ("indexed-edges.csv", None, {}, (4, 4)),
        ("exponent.gml", None, {}, (3, 200_003)),
        ("count-line.txt", "counts of nodes and lines.*--header", {"header": True}, (3, 2)),
        ("count-line.txt", "--no-header", {"header": False}, (5, 5)),
        ("adjacency.csv", "matrix or an edge list.*--layout", {"layout": "matrix"}, (3, 2)),
        ("declared-directed.txt", "--undirected", {"undirected": True}, (3, 3)),
    ],
)
def test_the_sample_graphs(name, refusal, options, expected):
    if refusal:
        with pytest.raises(ValueError, match=refusal):
            load_graph(FILES / name)
    assert size(FILES / name, **options) == expected


def table(graph):
    return nx.to_pandas_edgelist(graph)


WRITERS = {
    "edges": nx.write_edgelist,
    "weighted": nx.write_weighted_edgelist,
    "gml": nx.write_gml,
    "pajek": nx.write_pajek,
    "pandas": lambda g, path: table(g).to_csv(path),
    "renamed": lambda g, path: table(g).set_axis(["p", "q", "n"], axis=1).to_csv(path, sep=";"),
    "default names": lambda g, path: table(g).set_axis(range(3), axis=1).to_csv(path),
    "r": lambda g, path: table(g).rename(lambda i: i + 1).to_csv(path, sep=" ", index_label=False),
    "matrix": lambda g, path: nx.to_pandas_adjacency(g).to_csv(path),
    "bare matrix": lambda g, path: nx.to_pandas_adjacency(g).to_csv(path, index=False),
    "savetxt": lambda g, path: np.savetxt(
        path, table(g).iloc[:, ::-1], "%s", header="weight target source"
    ),
}


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("seed", range(6))
def test_whatever_the_libraries_write_is_read_back(tmp_path, writer, seed):
    rng = np.random.default_rng(seed)
    graph = nx.connected_watts_strogatz_graph(int(rng.choice([8, 150])), 4, 0.3, seed=seed)
    graph = nx.relabel_nodes(graph, ("n{}" if seed % 2 else "{}").format)
    for *_, data in graph.edges(data=True):
        data["weight"] = (int, np.float64, float)[seed % 3](rng.integers(1, 9))
    WRITERS[writer](graph, path := tmp_path / ("graph.gz" if seed < 2 else "graph"))
    expected = {frozenset((a, b)): x for a, b, x in graph.edges(data="weight")}
    assert links(load_graph(path)) == links(load_graph(table(graph))) == expected


def test_matrix_market(tmp_path):
    matrix, path = nx.to_scipy_sparse_array(nx.karate_club_graph()), tmp_path / "a.mtx"
    for given, symmetry in (matrix, "symmetric"), (matrix, "general"), (matrix.toarray(), None):
        scipy.io.mmwrite(path, given, symmetry=symmetry)
        assert (load_graph(path).adjacency != matrix).nnz == 0
    scipy.io.mmwrite(path, scipy.sparse.triu(matrix))
    with pytest.raises(ValueError, match="--undirected"):
        load_graph(path)
    assert (load_graph(path, undirected=True).adjacency != matrix).nnz == 0
    scipy.io.mmwrite(path, matrix[:4])
    with pytest.raises(ValueError, match="--layout bipartite"):
        load_graph(path)
    assert size(path, layout="bipartite") == (38, matrix[:4].sum())


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("*Network x\n*Vertices 5\n*Arcs\n*Edges\n1 2 2\n% c\n\n2 3\n", {}, (5, 3)),
        ('*vertices 3\n1 "a"\n2 "a"\n3 "b"\n*edgeslist\n1 2 3\n', {}, (3, 2)),
        ("*Vertices 3\n*Matrix\n0 1 0\n1 0 2\n0 2 0\n", {}, (3, 3)),
        ("*Vertices 3\n*Arcs\n1 2\n*Edges\n2 3\n", {"undirected": True}, (3, 2)),
        ("% sym positive\n% 3 3 3\n1 2 2 1990\n2 3 1 1991\n1 3 1 1992\n", {}, (3, 4)),
        ("% bip unweighted\n1 1\n1 2\n2 1\n3 2\n", {"layout": "bipartite"}, (5, 4)),
        ("Ties\n,C,B,A\na,1,2,0\nb,0,0,2\nc,0,0,1\n", {}, (3, 3)),
        ("0,1\n1,2\n2,3\n", {}, (4, 3)),
        ("0,1\n0,2\n1,2\n", {}, (3, 3)),
        ("1,\t2,\t3\n2,\t3,\t1\n3,\t4,\t1\n4,\t2,\t5\n", {"layout": "edges"}, (4, 10)),
        ("source target\n0 7 8\n1 8 9\n2 9 7\n", {}, (6, 3)),
        (" source target\n0 7 8\n1 8 9\n2 9 7\n", {}, (3, 3)),
        ("0,1\n0,4\n1,2\n2,3\n3,4\n", {}, (5, 5)),
        ("*Vertices 2\n1 O'Neil\n2 b\n*Edges\n1 2\n", {}, (2, 1)),
        ("# Undirected graph\n1 2\n2 3\n", {}, (3, 2)),
        (
            "# note\n" * 5000 + "graph [ node [ id 1e+05 ] edge [ source 100000 target 1e5 ] ]",
            {},
            (1, 1),
        ),
        ("Some words, at length\n" * 5000 + "a b\n1 2\n2 3\n3 1\n3 4\n", {}, (4, 4)),
        ("a b np.float64(3.0)\nb c np.int64(2)\n", {}, (3, 5)),
        ("0,1\nann,bob\nbob,cy\n", {}, (3, 2)),
        ("protein1 protein2\nx y\ny z\n", {}, (3, 2)),
        ("0,10,11\n1,11,12\n2,12,10\n3,12,13\n", {"layout": "indexed"}, (4, 4)),
        ("0 1 2\n1 2 3\n2 3 1\n3 4 2\n", {}, (5, 8)),
        ("1 2\n" * 3000 + "2 x\n1.0 2\n", {"exact_names": True}, (4, 3002)),
    ],
    ids=range(23),
)
def test_graph_files(write, text, options, expected):
    assert size(write(text), **options) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("*Vertices 3\n*Arcs\n1 2\n", "directed"),
        ("*Vertices 3\n*Edges\n1 4\n", "not among the nodes"),
        ("*Vertices 3\n*Edges\n1 2 2,0\n", "perhaps a number"),
        ("*Vertices 3000000000\n", "limited to"),
        ("% asym unweighted\n1 2\n2 3\n", "directed"),
        ("% bip unweighted\n1 1\n1 2\n2 1\n", "--layout bipartite"),
        ("4 4 3\n1 2\n2 3\n3 4\n", "counts of nodes"),
        ("4\n0 1\n1 2\n2 3\n", "counts of nodes"),
        ("0,1\n0,1\n1,2\n2,0\n", "heading or a link"),
        ("0,1\n1,2\n1,3\n2,3\n", "heading or a link"),
        ("0,1\n5,6\n6,7\n7,5\n", "heading or a link"),
        ("0,1\n0,5\n0,7\n1,5\n3,7\n1,3\n", "heading or a link"),
        ("0,1\n7,3\n0,5\n1,7\n3,0\n", "heading or a link"),
        ("0,1,2\n0,2,7\n1,2,5\n2,3,9\n", "heading or a link"),
        ("0,10,11\n1,11,12\n2,12,10\n3,12,13\n", "--layout indexed"),
        ("0 1 0 0\n0 0 1 0\n0 0 0 1\n1 0 0 0\n", "directed"),
        ("1 2.0\n2 3.0\n", "'2.0' and '2' may be one node"),
        ("ann bob\nbob cy\nbob. di\n", "'bob' and 'bob.' may be one node"),
        ("1 2\n2 3\nNA 3\n", "may be a gap"),
        (",a,b,c\na,0,1,1\nb,1,0,?\nc,1,0,0\n", "row 2, column 3 of the matrix"),
        ("My friends\na,b\nb,c\n", "title or a node"),
        ('"My\nfriends"\na,b\nb,c\n', "title or a node"),
        ("caf\u00e9 b\ncafe\u0301 c\n", "may be one node"),
        ("%%MatrixMarket matrix coordinate real general\n9 9 9000000000\n", "too short"),
    ],
)
def test_unclear_and_faulty_graph_files(write, text, message):
    with pytest.raises(ValueError, match=message):
        load_graph(write(text))


def test_a_data_frame_of_an_adjacency_matrix():
    frame = nx.to_pandas_adjacency(nx.path_graph("abc"))
    assert links(load_graph(frame)) == {frozenset("ab"): 1, frozenset("bc"): 1}
    with pytest.raises(ValueError, match="row 2: a node's name is missing"):
        load_graph(pd.DataFrame({"from": ["a", None], "to": ["b", "c"]}))


@pytest.mark.parametrize("reader", [load_graph, load_symbols])
def test_the_limit_holds_after_unpacking(write, reader):
    with pytest.raises(ValueError, match="over the limit"):
        reader(write(gzip.compress(b"1 2\n" * 2**18) * 2**10, "a.gz"))


def test_a_given_separator_is_the_only_one(write):
    tea, bread, milk = "green tea", "rye bread", "oat milk"
    found = load_symbols(FILES / "baskets.txt", separator=",", lines=True)
    assert found == [[tea, bread, tea], [bread, milk, tea]]
    assert load_symbols(write('a b,"c, d",,\n'), separator=",") == [["a b", "c, d"]]
    with pytest.raises(ValueError, match="as the separator"):
        load_symbols(FILES / "baskets.txt")
    with pytest.raises(ValueError, match="--characters"):
        load_symbols(FILES / "baskets.txt", separator="")


def test_a_title_or_another_separator_above_symbols(write):
    path = write("Baskets\n# of May\ntea,rye\nrye,oat\n")
    with pytest.raises(ValueError, match=r"title or a symbol.*--header"):
        load_symbols(path, separator=",")
    assert load_symbols(path, separator=",", header=True) == [["tea", "rye", "rye", "oat"]]
    assert len(load_symbols(path, separator=",", header=False)[0]) == 6
    with pytest.raises(ValueError, match="but many ';'"):
        load_symbols(write("a;b;c\nb;c;a\n"), separator=",")


@pytest.mark.parametrize("title", ["state", "Weather in May, by day"])
@pytest.mark.parametrize("between", [" ", "\n"])
def test_a_title_above_few_symbols_is_noticed(write, title, between):
    days = np.random.default_rng(0).choice(["sun", "rain", "fog"], 90).tolist()
    path = write(f"{title}\n{between.join(days)}\n")
    with pytest.raises(ValueError, match=r"title or a symbol.*--header"):
        load_symbols(path)
    assert load_symbols(path, header=True) == [days]
    assert load_symbols(path, header=False) == [title.split() + days]


def test_a_header_takes_one_line_and_no_rare_symbol_below_it(write):
    path = write("event\nlogin\n" + "view\nclick\nbuy\n" * 10)
    with pytest.raises(ValueError, match="if the title has 2 lines, delete them"):
        load_symbols(path)
    assert load_symbols(path, header=True) == [["login", *["view", "click", "buy"] * 10]]


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", "\r\r\n"])
@pytest.mark.parametrize(
    "above", ['# sep=","', "# links\n", "source,target\n", '"source","target"']
)
def test_no_link_is_skipped_with_the_lines_above(write, above, ending):
    text = f'{above}\n"a","b"\nb,c\nc,a\n"c",d\nd,a\n'
    assert size(write(text.replace("\n", ending).encode())) == (4, 5)


def test_a_rare_first_symbol_among_many_rare_ones_is_no_title(write):
    words = ["once", *map(str, np.random.default_rng(0).zipf(1.5, 3000))]
    assert load_symbols(write("\n".join(words))) == [words]


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
@pytest.mark.parametrize("separator", [" ", "  ", ",", ", ", "\t"])
def test_a_list_that_pandas_reads_in_parts(write, separator, ending):
    ends = np.random.default_rng(0).integers(10**8, 10**8 + 500, size=(300_000, 2))
    rows = [f"{a}{separator}{b}" for a, b in ends.tolist()]
    graph = load_graph(write(ending.join(['# the "big" one', "", *rows, ""]).encode()))
    degrees = dict(zip(map(int, graph.nodes), graph.degrees, strict=True))
    assert degrees == dict(zip(*np.unique(ends, return_counts=True), strict=True))


def test_characters_and_unicode_forms(write):
    assert load_symbols(write("a e\u0301\r\nb\n"), characters=True) == [list("a \u00e9b")]
    assert load_symbols(write("ab \uff41\uff42 e\u0301 \u00e9")) == [["ab"] * 2 + ["\u00e9"] * 2]


def test_fasta(write, monkeypatch):
    text = (FILES / "bases.fa").read_text()
    expected = [list("".join(record.split()[1:])) for record in text.split(">")[1:]]
    assert load_symbols(FILES / "bases.fa") == load_symbols(write(text.lower())) == expected
    monkeypatch.setattr("importlib.util.find_spec", lambda module: None)
    with pytest.raises(ValueError, match=r"jaxdrop\[fasta\]"):
        load_symbols(FILES / "bases.fa")


def command(*arguments):
    ascii_only = {"PYTHONIOENCODING": "ascii", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    words = [sys.executable, "-m", "jaxdrop", *map(str, arguments)]
    return subprocess.check_output(words, env=os.environ | ascii_only, text=True)


def test_cut_in_an_ascii_locale(write):
    path = write("\u00e9 b\nb c\nc \u00e9\nc d\n")
    assert r"\xe9" in command("cut", path, "--chains", 2, "--sweeps", 5)


def test_markov_shows_the_commonest_members(write):
    choices = np.random.default_rng(0).integers(100, size=20_000)
    text = command(
        "markov",
        write(" ".join(f"{'ab'[i % 2]}{x}" for i, x in enumerate(choices))),
        "--clusters",
        2,
    )
    assert (text.count("and 80 more"), len(text) < 1000) == (2, True)
