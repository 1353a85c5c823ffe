"""A three-way merge of lines, which carries the user's edits over to a new model card."""

from difflib import SequenceMatcher
from typing import NamedTuple


class _Edit(NamedTuple):
    """The base's lines from `start` up to `stop` are replaced by `lines`."""

    start: int
    stop: int
    lines: list[bytes]

    def collides_with(self, other: "_Edit") -> bool:
        """Whether `other` replaces any of the lines that this one replaces or lies between."""
        return other.start < other.stop and self.start < other.stop and other.start < self.stop


def merge(base: bytes, edited: bytes, new: bytes) -> tuple[bytes, bool]:
    """Apply to `base` the changes of both other versions. Where they collide, `edited` wins.

    Returns the result, and whether any change of `new` was left out.
    """
    lines = base.splitlines()
    users = _edits(lines, edited.splitlines())
    updates = [edit for edit in _edits(lines, new.splitlines()) if edit not in users]
    applied = [edit for edit in updates if not any(map(edit.collides_with, users))]
    merged: list[bytes] = []
    position = 0
    for edit in sorted(applied + users, key=lambda edit: (edit.start, edit.stop)):
        merged += lines[position : edit.start]
        merged += edit.lines
        position = max(position, edit.stop)
    merged += lines[position:]
    return b"".join(line + b"\n" for line in merged), len(applied) < len(updates)


def _edits(base: list[bytes], changed: list[bytes]) -> list[_Edit]:
    edits = []
    matcher = SequenceMatcher(None, base, changed, autojunk=False)
    for kind, start, stop, first, last in matcher.get_opcodes():
        if kind == "equal":
            continue
        if stop - start == last - first:  # Line by line, so that a collision costs only its line.
            for offset, line in enumerate(changed[first:last]):
                edits.append(_Edit(start + offset, start + offset + 1, [line]))
        else:
            edits.append(_Edit(start, stop, changed[first:last]))
    return edits
