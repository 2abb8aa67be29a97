"""Which columns of a table are inputs, and which are outputs."""

from typing import NamedTuple

from jaxdrop.data.cells import fold

TARGET_NAMES = "target", "label", "class", "y"


class Request(NamedTuple):
    """The arguments of `load` that say how to read a table."""

    targets: list[str]
    ignore: list[str]
    classes: bool | None
    drop_incomplete: bool
    header: bool | None


def name_key(name: str) -> str:
    """A header's first name may have lost its comment mark."""
    return fold(name).lstrip("#% ")


def _positions(names: list[str], wanted: list[str]) -> list[int]:
    positions = []
    for name in wanted:
        found = [i for i, other in enumerate(names) if other == name] or [
            i for i, other in enumerate(names) if name_key(other) == name_key(name)
        ]
        # A comment above a table can pass for its header, so numbers still name columns.
        if not found and name.isdecimal() and not any(map(str.isdecimal, names)):
            found = [i for i in range(len(names)) if i + 1 == int(name)]
        if len(found) != 1:
            shown = ", ".join(map(repr, names[:12])) + (", ..." if len(names) > 12 else "")
            raise ValueError(f"{len(found) or 'no'} columns are named {name!r} among {shown}")
        positions += found
    return list(dict.fromkeys(positions))


def choose_columns(names: list[str], request: Request) -> tuple[list[int], list[int]]:
    """The positions of the inputs, and of the outputs."""
    ignored, chosen = _positions(names, request.ignore), _positions(names, request.targets)
    if both := [names[i] for i in chosen if i in ignored]:
        raise ValueError(f"the column {both[0]!r} cannot be both the target and ignored")
    kept = [i for i in range(len(names)) if i not in ignored]
    if not chosen:
        usual = [i for i in kept if name_key(names[i]) in TARGET_NAMES]
        if len(usual) > 1:
            raise ValueError(f"choose the target among the columns {[names[i] for i in usual]}")
        chosen = usual or kept[-1:]
    if len(chosen) >= len(kept):
        raise ValueError("no column is left for the inputs")
    return [i for i in kept if i not in chosen], chosen
