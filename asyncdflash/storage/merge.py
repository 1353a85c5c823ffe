"""A three-way merge of lines, which carries the user's edits over to a new model card."""

from difflib import SequenceMatcher
from typing import NamedTuple


class _Edit(NamedTuple):
    """The base's lines from `start` up to `stop` are replaced by `lines`."""

    start: int
    stop: int
    lines: list[bytes]

    def conflicts_with(self, other: "_Edit") -> bool:
        """Return whether `other` replaces lines that this edit replaces or inserts between."""
        other_replaces_lines = other.start < other.stop
        return other_replaces_lines and self.start < other.stop and other.start < self.stop


def merge(base: bytes, edited: bytes, new: bytes) -> tuple[bytes, bool]:
    """Merge the user's `edited` text and our `new` one, which both descend from `base`.

    Where they conflict, `edited` wins.

    Returns the result, and whether any change of `new` was left out.
    """
    base_lines = base.splitlines()
    user_edits = _diff(base_lines, edited.splitlines())
    updates = [edit for edit in _diff(base_lines, new.splitlines()) if edit not in user_edits]
    applied = [edit for edit in updates if not any(map(edit.conflicts_with, user_edits))]
    merged: list[bytes] = []
    position = 0
    for edit in sorted(applied + user_edits, key=lambda edit: (edit.start, edit.stop)):
        merged += base_lines[position : edit.start]
        merged += edit.lines
        position = max(position, edit.stop)
    merged += base_lines[position:]
    return b"".join(line + b"\n" for line in merged), len(applied) < len(updates)


def _diff(base: list[bytes], changed: list[bytes]) -> list[_Edit]:
    """Return the edits that turn the lines `base` into the lines `changed`."""
    edits = []
    matcher = SequenceMatcher(None, base, changed, autojunk=False)
    for kind, start, stop, changed_start, changed_stop in matcher.get_opcodes():
        if kind == "equal":
            continue
        new_lines = changed[changed_start:changed_stop]
        if len(new_lines) == stop - start:
            # One edit a line, so that a conflict costs only its own line.
            for index, line in enumerate(new_lines, start):
                edits.append(_Edit(index, index + 1, [line]))
        else:
            edits.append(_Edit(start, stop, new_lines))
    return edits
