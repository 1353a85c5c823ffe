"""What a .txt file holds. It has one prompt a line, unless its lines agree on being something else.

A single line proves nothing: a prompt may quote a log, some JSON or a list of words.
"""

import csv
import json
import re
from collections import Counter
from collections.abc import Sequence
from enum import Enum, auto

from asyncdflash.data.formats.fragments import is_log_line
from asyncdflash.data.io.tables import DELIMITERS, is_filler

HEAD_LINES = 1000  # by which a file is judged
JSON_OPENINGS = ("[", "{", "[{")  # the first lines of indented JSON

_TITLE_LINES = 8  # among which a header is looked for
_FEW = 5  # lines of a log or of a transcript, which prompts might quote
_NAME = re.compile(r"(?:[^\W\d][\w.()/#-]*(?: [\w()/#-]+){0,2}|#|Unnamed: \d+)?")
# "User: ...", "[user] ...", "### Instruction:", a template's header, or the name alone in its line.
_LABEL = r"\s*(?:#+ |[\[<]|\*\*|<\|im_start\|>|<\|)?(?:{})\s*(?:[:\]>]|\|>|$)"
_SYSTEM_LABEL = re.compile(_LABEL.format("system"), re.IGNORECASE)
_USER_LABEL = re.compile(
    _LABEL.format("user|human|you|customer|q|question|prompt|instruction|request"), re.IGNORECASE
)
_REPLY_LABEL = re.compile(
    _LABEL.format("assistant|gpt|chatgpt|claude|model|bot|ai|agent|a|answer|response"),
    re.IGNORECASE,
)


class Contents(Enum):
    PROMPTS = auto()
    TABLE = auto()
    JSON_LINES = auto()
    JSON = auto()
    LOG = auto()
    TRANSCRIPT = auto()
    TABLE_WITHOUT_HEADER = auto()


def contents_of(head: Sequence[str], known: frozenset[str]) -> Contents:
    """Judge a file by its first lines. `known` are the names that a header may have."""
    lines = [line for line in head if line.strip()]
    if not lines:
        return Contents.PROMPTS
    if lines[0].strip() in JSON_OPENINGS:
        return Contents.JSON
    if _is_most(sum(map(_is_json_record, lines)), lines):
        return Contents.JSON_LINES
    if _has_header(lines, known):
        return Contents.TABLE
    # Banners, tracebacks and the later lines of a message lie between a logger's own lines.
    logged = sum(map(is_log_line, lines))
    if _is_most(logged, lines) or logged > max(_FEW, len(lines) / 5):
        return Contents.LOG
    if _is_transcript(lines):
        return Contents.TRANSCRIPT
    tabs = {line.strip().count("\t") for line in lines}
    if len(lines) > 1 and len(tabs) == 1 and tabs != {0}:
        return Contents.TABLE_WITHOUT_HEADER
    return Contents.PROMPTS


def _is_most(count: int, lines: Sequence[str]) -> bool:
    return 2 * count > len(lines)


def _is_transcript(lines: Sequence[str]) -> bool:
    """A turn may have many lines, and a title may come before the first."""
    asked = sum(bool(_USER_LABEL.match(line)) for line in lines)
    answered = sum(bool(_REPLY_LABEL.match(line)) for line in lines)
    if not (asked and answered):
        return False
    opens_with_turn = bool(_USER_LABEL.match(lines[0]) or _SYSTEM_LABEL.match(lines[0]))
    has_many = min(asked, answered) > max(_FEW, len(lines) / 50)
    return opens_with_turn or has_many or _is_most(asked + answered, lines)


def _is_json_record(line: str) -> bool:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        # A log's last line may be cut short. JSON that a question follows has its brace closed.
        return line.lstrip().startswith('{"') and line.count("{") > line.count("}")
    return isinstance(value, dict | list)


def _has_header(lines: list[str], known: frozenset[str]) -> bool:
    lines = [line for line in lines if not is_filler(line)]
    if lines and lines[0].strip().strip('"').lower() in known:
        return True  # A single column, or a title above a header.
    return any(
        _is_header(lines[i:], mark, known, is_first=i == 0)
        for i, line in enumerate(lines[:_TITLE_LINES])
        for mark in DELIMITERS
        if mark in line
    )


def _is_header(lines: list[str], mark: str, known: frozenset[str], is_first: bool) -> bool:
    """Whether the first line is all names of columns, and the rows under it have as many cells."""
    cells = [cell.strip().strip("\"'") for cell in lines[0].split(mark)]
    if not all(map(_NAME.fullmatch, cells)):
        return False
    names = [cell.lower() for cell in cells if cell]
    if is_first and names and known.issuperset(names):
        return True
    is_spaced = mark in ",;" and f"{mark} " in lines[0]
    if is_spaced and any(" " in name for name in names):
        return False  # A sentence, such as "Define input, output, context".
    is_bare = is_first and not is_spaced and " " not in "".join(names) and len(names) > 1
    if known.isdisjoint(names) and not is_bare:
        return False
    widths = _widths(lines[1:], mark)
    return 2 * widths[len(cells)] > widths.total()


def _widths(lines: list[str], mark: str) -> Counter[int]:
    """How many rows have each number of cells."""
    try:
        return Counter(map(len, csv.reader(lines, delimiter=mark, skipinitialspace=True)))
    except csv.Error:  # A cell is longer than the module takes by default.
        return Counter(line.count(mark) + 1 for line in lines)
