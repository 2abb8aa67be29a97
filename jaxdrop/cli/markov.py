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

_SHOWN_MEMBERS, _SHOWN_CHARACTERS = 20, 40


def _members(symbols: list[str]) -> str:
    """The commonest, quoted where a space would hide their ends."""
    cut = (
        x[:_SHOWN_CHARACTERS] + "..." * (len(x) > _SHOWN_CHARACTERS)
        for x in symbols[:_SHOWN_MEMBERS]
    )
    shown = printable(" ".join(repr(x) if x.split() != [x] else x for x in cut))
    rest = len(symbols) - _SHOWN_MEMBERS
    return shown + f" and {rest:,} more (see --json)" * (rest > 0)


def _table(report: dict[str, Any]) -> str:
    criteria = ", ".join(f"{value:,.0f} at {r}" for r, value in enumerate(report["caic"]))
    rows = [
        ("sequence", f"{report['steps']:,} steps between {len(report['labels']):,} symbols"),
        ("order", f"{report['order']} (CAIC of the clusters: {criteria})"),
    ]
    for i, (members, row) in enumerate(zip(report["members"], report["transitions"], strict=True)):
        rows += [
            ("", ""),
            (f"cluster {i}", _members(members)),
            ("  next cluster", " ".join(f"{chance:.3f}" for chance in row)),
        ]
    if report["seen_once"]:
        rows += [("", ""), ("seen once", f"{len(report['seen_once']):,} symbols; labels unsure")]
    if report["emptied"]:
        rows += [("", ""), ("emptied", f"{report['emptied']} of the clusters ended with no symbol")]
    return two_columns(rows)


def markov(
    file: Annotated[Path, typer.Argument(help="A text of symbols, or FASTA.", readable=False)],
    clusters: Annotated[int, typer.Option(metavar="K", help="The number of clusters.")],
    lines: Annotated[bool, typer.Option("--lines", help="Each line is a sequence.")] = False,
    separator: Annotated[
        str | None, typer.Option(help="What separates symbols in a line. Default: white space.")
    ] = None,
    characters: Annotated[
        bool, typer.Option("--characters", help="Each character is a symbol.")
    ] = False,
    header: options.Header = None,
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
        sequences = load_symbols(
            file, separator=separator, characters=characters, lines=lines, header=header
        )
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
