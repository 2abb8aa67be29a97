"""The options that several commands share, and the data that they name."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from jaxdrop.data import Dataset, load, load_digits
from jaxdrop.rates.runs import Inputs

STDS = "Default: 0.1, or 0.001 if near. If uniform, a factor on the range: 1."

Data = Annotated[
    Path | None,
    typer.Argument(
        help="A table (CSV, LIBSVM, ARFF, .xlsx, Parquet), a .npy, .npz, IDX or CIFAR file, or a "
        "folder. Default: the digits data.",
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
DropIncomplete = Annotated[
    bool, typer.Option("--drop-incomplete", help="Leave out the rows that have a gap.")
]
Header = Annotated[
    bool | None,
    typer.Option(
        "--header/--no-header", help="Whether the first row is a header. Default: judged by it."
    ),
]
Grey = Annotated[bool, typer.Option("--grey", help="Read CIFAR's images in grey.")]
Center = Annotated[bool, typer.Option(help="Subtract the means of inputs and outputs first.")]
Scaling = Annotated[
    Inputs, typer.Option(help="How the network sees the inputs.", case_sensitive=False)
]
Bias = Annotated[bool, typer.Option(help="Give each layer a bias.")]
Rescale = Annotated[bool, typer.Option(help="Divide masks by the keep probability.")]
Seed = Annotated[int, typer.Option(help="The seed of every random draw.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")]
Tolerance = Annotated[
    float, typer.Option(help="The relative difference up to which the rates agree.")
]


def read_data(
    data: Data,
    target: Target,
    ignore: Ignore,
    classes: Classes,
    drop_incomplete: bool,
    header: Header,
    grey: bool,
    inputs: Inputs,
) -> Dataset:
    """Raw images are intensities from 0 to 1, as networks are trained on them."""
    if data is None:
        if target or ignore or grey or (classes, header) != (None, None):
            raise ValueError(
                "--target, --ignore, --header, --grey, --classes and --numeric need a data file"
            )
        return load_digits()
    given = load(
        data,
        target=target or (),
        ignore=ignore or (),
        classes=classes,
        drop_incomplete=drop_incomplete,
        header=header,
        grey=grey,
    )
    if inputs != Inputs.RAW or given.full_scale == 1:
        return given
    source = f"{given.source}, pixels divided by {given.full_scale}"
    return dataclasses.replace(given, x=given.x / given.full_scale, source=source, full_scale=1)
