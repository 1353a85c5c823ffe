"""Records from a .txt file: one prompt a line, unless its lines agree on being something else.

A single line proves nothing: a prompt may quote a log, some JSON or a list of words.
"""

import csv
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

from asyncdflash.data.io.causes import ReadCause
from asyncdflash.data.io.delimited import DELIMITERS, is_filler, read_delimited
from asyncdflash.data.io.json_files import read_json_lines, refuse_indented_json
from asyncdflash.data.io.lines import Line
from asyncdflash.data.io.log_lines import is_log_line
from asyncdflash.data.io.records import NumberedRecords
from asyncdflash.errors import UnusableRecord

_SAMPLE_LINES = 1000  # A file is judged by this many of its first lines.
_HEADER_SEARCH_LINES = 8
# A file of prompts may quote this many lines of a log or turns of a transcript.
_MAX_QUOTED_LINES = 5
# Banners, tracebacks and the later lines of a message lie between a logger's own lines.
_MIN_LOG_LINE_SHARE = 1 / 5
# A turn of a transcript may have many lines, of which only the first has a speaker's label.
_MIN_LABELLED_LINE_SHARE = 1 / 50

# Up to three words, "#", what pandas calls a column without a name, or nothing.
_COLUMN_NAME = re.compile(r"(?:[^\W\d][\w.()/#-]*(?: [\w()/#-]+){0,2}|#|Unnamed: \d+)?")
# "User: ...", "[user] ...", "### Instruction:", a template's header, or the name alone in its line.
_LABEL = r"\s*(?:#+ |[\[<]|\*\*|<\|im_start\|>|<\|)?(?:{})\s*(?:[:\]>]|\|>|$)"
_SYSTEM_LABEL = re.compile(_LABEL.format("system"), re.IGNORECASE)
_USER_LABEL = re.compile(
    _LABEL.format("user|human|you|customer|q|question|prompt|instruction|request"), re.IGNORECASE
)
_ASSISTANT_LABEL = re.compile(
    _LABEL.format("assistant|gpt|chatgpt|claude|model|bot|ai|agent|a|answer|response"),
    re.IGNORECASE,
)


def read_text_file(
    lines: Iterator[Line], file: Path, column_names: frozenset[str]
) -> NumberedRecords:
    """Yield (line number, record) from a .txt file, as JSON Lines, a table or one prompt a line.

    The file's first lines decide which. A table's header is recognised by its `column_names`.
    """
    first_lines = list(islice(lines, _SAMPLE_LINES))
    all_lines = chain(first_lines, lines)
    sample = [line.text for line in first_lines if line.text.strip()]
    if sample:
        refuse_indented_json(sample[0], file)
    num_json_records = sum(_is_json_record(line) for line in sample)
    if num_json_records > len(sample) / 2:
        return read_json_lines(all_lines, file)
    if _has_header(sample, column_names):
        return read_delimited(all_lines, file, column_names)
    return _read_prompts(all_lines, refusal=_why_not_prompts(sample))


def _read_prompts(lines: Iterable[Line], refusal: ReadCause | None) -> NumberedRecords:
    """Yield each non-blank line as a prompt or, given a `refusal`, as unusable with that cause."""
    for line in lines:
        if line.is_too_large:
            yield line.number, UnusableRecord(ReadCause.TOO_LARGE)
        elif prompt := line.text.strip():
            yield line.number, UnusableRecord(refusal) if refusal else prompt


def _why_not_prompts(lines: Sequence[str]) -> ReadCause | None:
    """Return what a text file's first lines are instead of prompts, or None if they are prompts."""
    if _is_log(lines):
        return ReadCause.LOG_LINE
    if _is_transcript(lines):
        return ReadCause.TRANSCRIPT_LINE
    tab_counts = {line.strip().count("\t") for line in lines}
    # The same number of tabs in every line means columns.
    if len(lines) > 1 and len(tab_counts) == 1 and tab_counts != {0}:
        return ReadCause.TABLE_WITHOUT_HEADER
    return None


def _is_log(lines: Sequence[str]) -> bool:
    """Tell whether more of these lines are a logger's than a file of prompts would quote."""
    num_logged = sum(is_log_line(line) for line in lines)
    has_many = num_logged > max(_MAX_QUOTED_LINES, len(lines) * _MIN_LOG_LINE_SHARE)
    return has_many or num_logged > len(lines) / 2


def _is_transcript(lines: Sequence[str]) -> bool:
    """Tell whether these lines are a chat written out with labels, as "User:" and "Assistant:"."""
    user_turns = sum(1 for line in lines if _USER_LABEL.match(line))
    assistant_turns = sum(1 for line in lines if _ASSISTANT_LABEL.match(line))
    if not (user_turns and assistant_turns):
        return False
    if _USER_LABEL.match(lines[0]) or _SYSTEM_LABEL.match(lines[0]):
        return True
    # A title may come before the first turn, so the number of labels decides.
    exchanges = min(user_turns, assistant_turns)
    has_many = exchanges > max(_MAX_QUOTED_LINES, len(lines) * _MIN_LABELLED_LINE_SHARE)
    return has_many or user_turns + assistant_turns > len(lines) / 2


def _is_json_record(line: str) -> bool:
    """Tell whether a line is a JSON object or array, or an object that is cut short."""
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        # A log's last line may be cut short. JSON that a question follows has its brace closed.
        return line.lstrip().startswith('{"') and line.count("{") > line.count("}")
    return isinstance(value, dict | list)


def _has_header(lines: list[str], column_names: frozenset[str]) -> bool:
    """Tell whether one of a text file's first few lines is a table's header, with any delimiter."""
    lines = [line for line in lines if not is_filler(line)]
    if lines and lines[0].strip().strip('"').lower() in column_names:
        return True  # A single column, or a title above a header.
    return any(
        _is_header(line, lines[index + 1 :], delimiter, column_names, is_first_line=index == 0)
        for index, line in enumerate(lines[:_HEADER_SEARCH_LINES])
        for delimiter in DELIMITERS
        if delimiter in line
    )


def _is_header(
    line: str,
    lines_below: list[str],
    delimiter: str,
    column_names: frozenset[str],
    is_first_line: bool,
) -> bool:
    """Tell whether a line is a table's header, and not a prompt that has this delimiter in it.

    All its cells must look like names. Unless it opens the file with only known `column_names`,
    most rows below it must also have as many cells.
    """
    cells = [cell.strip().strip("\"'") for cell in line.split(delimiter)]
    if not all(_COLUMN_NAME.fullmatch(cell) for cell in cells):
        return False
    names = [cell.lower() for cell in cells if cell]
    if is_first_line and names and column_names.issuperset(names):
        return True
    is_punctuated = delimiter in ",;" and f"{delimiter} " in line
    has_phrases = any(" " in name for name in names)
    if is_punctuated and has_phrases:
        return False  # A sentence, such as "Define input, output, context".
    # Unknown names count only in a first line without any spaces, such as "ask,tell".
    is_terse = is_first_line and len(names) > 1 and not (is_punctuated or has_phrases)
    if column_names.isdisjoint(names) and not is_terse:
        return False
    rows_by_length = _count_rows_by_length(lines_below, delimiter)
    return rows_by_length[len(cells)] > rows_by_length.total() / 2


def _count_rows_by_length(lines: list[str], delimiter: str) -> Counter[int]:
    """Count how many rows of delimited text have each number of cells."""
    try:
        rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        return Counter(len(row) for row in rows)
    except csv.Error:  # A cell is longer than the module takes by default.
        return Counter(line.count(delimiter) + 1 for line in lines)
