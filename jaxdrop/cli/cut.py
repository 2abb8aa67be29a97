"""`jaxdrop cut`: the groups of a graph, and how certain each node's is."""

__lazy_modules__ = ["jaxdrop.clustering.cut"]

import json
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import jax
import typer

from jaxdrop.cli import options
from jaxdrop.cli.terminal import one_line_errors, printable, progress_line, two_columns
from jaxdrop.clustering.cut import Model, modularity, partition
from jaxdrop.data import load_graph
from jaxdrop.data.edges import GraphLayout
from jaxdrop.numerics.checks import as_count, as_scalar


def _table(report: dict[str, Any]) -> str:
    sizes, isolated = Counter(report["labels"].values()), set(report["isolated"])
    summary = [
        ("graph", f"{len(report['labels']):,} nodes, {report['links']:,} links"),
        ("group sizes", ", ".join(f"{sizes[group]:,}" for group in sorted(sizes))),
        ("score", f"{report['score']:.2f} at concentration {report['concentration']:.3g}"),
        ("modularity", f"{report['modularity']:.3f}"),
        ("chains that agree", f"{report['agreeing_chains']} of {report['chains']}"),
    ]
    nodes = [
        f"{group:>5}  {report['certainty'][node]:>9.3f}  {printable(node)}"
        + "  (isolated)" * (node in isolated)
        for node, group in report["labels"].items()
    ]
    return "\n".join([two_columns(summary), "", "group  certainty  node", *nodes])


def cut(
    file: Annotated[
        Path,
        typer.Argument(help="An edge list, a matrix, GML, Pajek or Matrix Market.", readable=False),
    ],
    groups: Annotated[int, typer.Option(metavar="C", help="The number of groups.")] = 2,
    undirected: Annotated[
        bool, typer.Option("--undirected", help="Drop the directions of a directed graph.")
    ] = False,
    weighted: Annotated[
        bool, typer.Option("--weighted/--unweighted", help="Unweighted, a pair counts once.")
    ] = True,
    exact_names: Annotated[
        bool, typer.Option("--exact-names", help="Names that look alike are two nodes.")
    ] = False,
    header: options.Header = None,
    layout: Annotated[
        GraphLayout | None,
        typer.Option(help="What a table's rows are, if that is unclear.", case_sensitive=False),
    ] = None,
    constrained: Annotated[
        bool, typer.Option("--constrained/--unconstrained", help="Keep groups denser inside.")
    ] = True,
    density_ratio: Annotated[
        float, typer.Option(help="The most density between groups, over that inside one.")
    ] = 1.0,
    concentration: Annotated[
        float | None, typer.Option(help="Large: no degree correction. Default: inferred.")
    ] = None,
    chains: Annotated[int, typer.Option(help="The number of chains.")] = 100,
    sweeps: Annotated[int, typer.Option(help="The sweeps of each chain.")] = 1000,
    seed: options.Seed = 0,
    as_json: options.Json = False,
) -> None:
    """Split an undirected graph into groups by the Bayesian Cut, with each node's certainty.

    Exit status: 0, or 2 for bad input.
    """

    with one_line_errors(), progress_line() as progress:
        as_count("--groups", groups, 2)
        as_scalar("--seed", seed, 0, 2**63, "[)")
        model = Model(
            concentration=concentration, density_ratio=density_ratio, constrained=constrained
        )
        progress("reading the graph")
        graph = load_graph(
            file,
            undirected=undirected,
            weighted=weighted,
            exact_names=exact_names,
            header=header,
            layout=layout,
        )
        progress(f"sampling: {graph.size:,} nodes, {graph.links:,} links")
        key = jax.random.key(seed)
        found = partition(
            key, graph, groups, model=model, chains=chains, sweeps=sweeps, progress=progress
        )
    report = {
        "links": graph.links,
        "groups": groups,
        "score": found.score,
        "concentration": found.model.concentration,
        "modularity": modularity(graph, found.labels),
        "chains": chains,
        "agreeing_chains": len(found.agreeing),
        "labels": found.labels,
        "certainty": found.certainty,
        "isolated": found.isolated,
    }
    print(json.dumps(report, indent=2) if as_json else _table(report))
