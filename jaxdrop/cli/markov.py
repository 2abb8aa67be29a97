"""`jaxdrop markov`: the clusters of a sequence of symbols, and its order."""

__lazy_modules__ = ["jaxdrop.clustering.markov"]

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxdrop.cli import options
from jaxdrop.cli.terminal import one_line_errors, printable, progress_line, two_columns
from jaxdrop.clustering.markov import cluster, select_order
from jaxdrop.data import load_symbols
from jaxdrop.numerics.checks import as_count, as_scalar


def _table(report: dict[str, Any]) -> str:
    criteria = ", ".join(f"{value:,.0f} at {r}" for r, value in enumerate(report["caic"]))
    rows = [
        ("sequence", f"{report['steps']:,} steps between {len(report['labels']):,} symbols"),
        ("order", f"{report['order']} (CAIC of the clusters: {criteria})"),
    ]
    for i, (members, row) in enumerate(zip(report["members"], report["transitions"], strict=True)):
        rows += [
            ("", ""),
            (f"cluster {i}", printable(" ".join(members))),
            ("  next cluster", " ".join(f"{chance:.3f}" for chance in row)),
        ]
    if report["seen_once"]:
        rows += [("", ""), ("seen once", f"{len(report['seen_once']):,} symbols; labels unsure")]
    if report["emptied"]:
        rows += [("", ""), ("emptied", f"{report['emptied']} of the clusters ended with no symbol")]
    return two_columns(rows)


def markov(
    file: Annotated[Path, typer.Argument(help="Symbols between white space.", readable=False)],
    clusters: Annotated[int, typer.Option(metavar="K", help="The number of clusters.")],
    lines: Annotated[bool, typer.Option("--lines", help="Each line is a sequence.")] = False,
    separator: Annotated[
        str | None, typer.Option(help="A mark that also separates symbols, such as a comma.")
    ] = None,
    robust: Annotated[
        bool, typer.Option(help="Allow for frequent symbols, or use the published method.")
    ] = True,
    max_order: Annotated[
        int | None, typer.Option(help="The highest order to try. Default: 4, if lengths allow.")
    ] = None,
    seed: options.Seed = 0,
    as_json: options.Json = False,
) -> None:
    """Cluster the symbols of a sequence as a block Markov chain, and select the chain's order.

    Exit status: 0, or 2 for bad input.
    """

    with one_line_errors(), progress_line() as progress:
        as_count("--clusters", clusters)
        as_scalar("--seed", seed, 0, 2**32, "[)")
        progress("reading and clustering")
        sequences = load_symbols(file, separator=separator, lines=lines)
        found = cluster(sequences, clusters, robust=robust, seed=seed)
        selection = select_order(found.paths, max_order=max_order)
    report = {
        "steps": int(found.counts.sum()),
        "clusters": found.chain.clusters,
        "emptied": found.emptied,
        "order": selection.order,
        "caic": selection.criteria.tolist(),
        "transitions": found.chain.transitions.tolist(),
        "labels": found.labels,
        "members": found.members,
        "seen_once": found.seen_once,
    }
    print(json.dumps(report, indent=2) if as_json else _table(report))
