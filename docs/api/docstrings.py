"""A Griffe extension that fits the docstrings to the API reference."""

import re
from typing import Any

import griffe

_EXAMPLE = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)
_SHARED_ENTRY = re.compile(r"^    (\w+(?:, \w+)+)(: .*(?:\n {8}.*)*)", re.MULTILINE)


def _an_entry_each(entry: re.Match[str]) -> str:
    return "\n".join(f"    {name}{entry[2]}" for name in entry[1].split(", "))


class Docstrings(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        """Fence bare `>>>` examples, and split an entry `a, b: text` that arguments share."""
        if obj.docstring:
            fenced = _EXAMPLE.sub(r"```pycon\n\g<0>\n```", obj.docstring.value)
            obj.docstring.value = _SHARED_ENTRY.sub(_an_entry_each, fenced)

    def on_class_members(self, *, cls: griffe.Class, **_: Any) -> None:
        """Name the fields of a result or an enum, which no signature would show."""
        if not cls.docstring or "__init__" in cls.members:
            return
        fields = [
            f"`{name}`"
            for name, member in cls.members.items()
            if member.is_attribute and member.is_public and not member.docstring
            if f"\n    {name}: " not in cls.docstring.value
        ]
        if fields:
            heading = "Other fields" if "Attributes:" in cls.docstring.value else "Fields"
            cls.docstring.value += f"\n\n**{heading}:** {', '.join(fields)}"
