"""The options that several commands share, and the data that they name."""

from pathlib import Path
from typing import Annotated

import typer

from jaxdrop.data import Dataset, load, load_digits

Data = Annotated[
    Path | None,
    typer.Argument(
        help="A CSV, TSV, .npy, .npz, IDX or CIFAR file, or a folder. Default: the digits data.",
        readable=False,
    ),
]
Target = Annotated[
    list[str] | None,
    typer.Option(
        metavar="COLUMN",
        help="The output column; repeat for several. "
        "Default: one named target, label, class or y, or else the last.",
    ),
]
Ignore = Annotated[
    list[str] | None,
    typer.Option(metavar="COLUMN", help="A column to leave out; repeat for several."),
]
Classes = Annotated[
    bool | None,
    typer.Option(
        "--classes/--numeric", help="How to read the target. Default: judged by its values."
    ),
]
Grey = Annotated[bool, typer.Option("--grey", help="Read CIFAR's images in grey.")]
Center = Annotated[bool, typer.Option(help="Subtract the means before whitening.")]
Rescale = Annotated[bool, typer.Option(help="Divide masks by the keep probability.")]
Seed = Annotated[int, typer.Option(help="The seed of every random draw.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")]
Tolerance = Annotated[
    float, typer.Option(help="The relative difference up to which the rates agree.")
]


def read_data(data: Data, target: Target, ignore: Ignore, classes: Classes, grey: bool) -> Dataset:
    if data is not None:
        return load(data, target=target or (), ignore=ignore or (), classes=classes, grey=grey)
    if target or ignore or grey or classes is not None:
        raise ValueError("--target, --ignore, --grey, --classes and --numeric need a data file")
    return load_digits()
