"""Which columns of a table are inputs, and which are outputs."""

_TARGET_NAMES = "target", "label", "class", "y"


def _positions(names: list[str], wanted: list[str]) -> list[int]:
    positions = []
    for name in wanted:
        found = [i for i, other in enumerate(names) if other == name] or [
            i for i, other in enumerate(names) if other.casefold() == name.strip().casefold()
        ]
        if len(found) != 1:
            shown = ", ".join(map(repr, names[:12])) + (", ..." if len(names) > 12 else "")
            raise ValueError(f"{len(found) or 'no'} columns are named {name!r} among {shown}")
        positions += found
    return list(dict.fromkeys(positions))


def _default_target(names: list[str]) -> int:
    usual = [i for i, name in enumerate(names) if name.casefold() in _TARGET_NAMES]
    if len(usual) > 1:
        raise ValueError(f"choose the target among the columns {[names[i] for i in usual]}")
    return usual[0] if usual else len(names) - 1


def choose_columns(
    names: list[str], targets: list[str], ignore: list[str]
) -> tuple[list[int], list[int]]:
    """The positions of the inputs, and of the outputs."""
    ignored = _positions(names, ignore)
    kept = [i for i in range(len(names)) if i not in ignored]
    names = [names[i] for i in kept]
    chosen = _positions(names, targets) or [_default_target(names)]
    if len(chosen) >= len(names):
        raise ValueError("no column is left for the inputs")
    return [i for place, i in enumerate(kept) if place not in chosen], [kept[i] for i in chosen]
