"""Records from JSON Lines, and from .json files of any size.

Both are parsed by the `json` module. Streaming parsers such as ijson give no line numbers, and
refuse a whole file for one NaN, which Python writes for a missing value, or for one bad byte.
"""

import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, Any

from asyncdflash.data.io import limits
from asyncdflash.data.io.causes import FileCause, ReadCause
from asyncdflash.data.io.lines import Line, refuse_utf16_or_utf32
from asyncdflash.data.io.log_lines import is_log_line
from asyncdflash.data.io.records import NumberedRecords
from asyncdflash.errors import InputError, UnusableRecord

# The whole first line of a pretty-printed JSON file.
_INDENTED_JSON_OPENINGS = ("[", "{", "[{")
_SEPARATORS = re.compile(r"[\s,\ufeff]*")
_LOOKAHEAD_CHARS = 1 << 20
_DECODER = json.JSONDecoder()


def read_json_lines(lines: Iterable[Line], file: Path) -> NumberedRecords:
    """Yield (line number, value) for each line that is not blank. A bad line costs only itself."""
    for line in lines:
        if line.is_too_large:
            yield line.number, UnusableRecord(ReadCause.TOO_LARGE)
        elif text := line.text.strip():
            if line.number == 1:
                refuse_indented_json(text, file)
            yield line.number, _parse_line(text)


def refuse_indented_json(first_line: str, file: Path) -> None:
    """Raise InputError if a file that is read line by line turns out to be pretty-printed JSON."""
    if first_line.strip() in _INDENTED_JSON_OPENINGS:
        raise InputError(
            f"{file} cannot be read: its JSON is not one record a line; end its name in .json",
            cause=FileCause.NOT_JSON_LINES,
        )


def read_json(text: IO[str], file: Path, is_turn: Callable[[Any], bool]) -> NumberedRecords:
    """Yield (line number, value) for the items of an array, or for values one after another.

    An array that is a record itself, such as the turns of one chat, is yielded whole. `is_turn`
    recognises a turn.
    """
    cursor = _JsonCursor(text, file)
    in_array = False
    is_first = True
    while next_char := cursor.skip_separators():
        if in_array and next_char == "]":
            cursor.skip_bracket()
            in_array = False
        elif not in_array and next_char == "[" and not _is_one_record(cursor, is_turn, is_first):
            cursor.skip_bracket()
            in_array = True
        else:
            line_number = cursor.line_number
            yield line_number, cursor.read_value()
        is_first = False
    if in_array:
        raise InputError(
            f"{file}:{cursor.line_number}: not JSON: the file ends before its array is closed",
            cause=FileCause.NOT_JSON,
        )


class _JsonCursor:
    """A position in a JSON file. Only the text of the next value or so is held in memory."""

    def __init__(self, text: IO[str], file: Path) -> None:
        self.line_number = 1
        self._text = text
        self._file = file
        self._buffer = ""
        self._position = 0  # An index into the buffer.
        self._has_read_all = False
        self._read_more(_LOOKAHEAD_CHARS)
        refuse_utf16_or_utf32(self._buffer, file)

    def skip_separators(self) -> str:
        """Move past white space and commas, and return the next character, or "" at the end.

        The buffer is left well filled past that character, so that no number is cut in two.
        """
        while True:
            separators = _SEPARATORS.match(self._buffer, self._position)
            assert separators  # The pattern also matches nothing.
            self._move_to(separators.end())
            if self._unread_chars >= _LOOKAHEAD_CHARS or not self._read_more(_LOOKAHEAD_CHARS):
                return self._buffer[self._position : self._position + 1]

    def skip_bracket(self) -> None:
        self._position += 1

    def peek_array(self) -> list[Any] | None:
        """Parse the array here without moving, or return None if broken or not all buffered."""
        try:
            items: list[Any] = _DECODER.raw_decode(self._buffer, self._position)[0]
        except (ValueError, RecursionError):
            return None
        return items

    def is_at_last_value(self) -> bool:
        """Tell whether only white space follows the value here, which must be valid JSON."""
        _, end = _DECODER.raw_decode(self._buffer, self._position)
        return not self._buffer[end:].strip()

    def read_value(self) -> Any:
        """Parse the JSON value here and move past it, or raise InputError with its line."""
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._position)
                break
            except (ValueError, RecursionError) as error:
                # The value may only be cut off by the buffer's end: double what is held, and retry.
                if self._unread_chars > limits.MAX_RECORD_CHARS:
                    raise self._too_large_error(", or not JSON") from error
                if not self._read_more(self._unread_chars):
                    raise self._syntax_error(error) from error
        if end - self._position > limits.MAX_RECORD_CHARS:
            raise self._too_large_error()
        self._move_to(end)
        return value

    @property
    def _unread_chars(self) -> int:
        """The number of buffered characters from the position on."""
        return len(self._buffer) - self._position

    def _move_to(self, position: int) -> None:
        """Advance to this index of the buffer, and count the lines on the way."""
        self.line_number += self._buffer.count("\n", self._position, position)
        self._position = position

    def _read_more(self, num_chars: int) -> bool:
        """Extend the buffer from the file, dropping what was parsed. Return False at its end."""
        more = "" if self._has_read_all else self._text.read(num_chars)
        if not more:
            self._has_read_all = True
            return False
        self._buffer = self._buffer[self._position :] + more
        self._position = 0
        return True

    def _too_large_error(self, other_cause: str = "") -> InputError:
        """Return the error for an oversized value here.

        The argument adds another possible cause to the message, such as ", or not JSON": a value
        that fails to parse within the size limit may be broken rather than large.
        """
        return InputError(
            f"{self._file}:{self.line_number}: {ReadCause.TOO_LARGE}{other_cause}; save it as "
            "JSON Lines",
            cause=FileCause.RECORD_TOO_LARGE,
        )

    def _syntax_error(self, error: ValueError | RecursionError) -> InputError:
        """Restate the decoder's error with the file's name and the line of the fault."""
        line_number = self.line_number
        problem = "nested too deeply, or a number too long"
        if isinstance(error, json.JSONDecodeError):
            line_number += self._buffer.count("\n", self._position, error.pos)
            problem = error.msg
        return InputError(
            f"{self._file}:{line_number}: not JSON: {problem}", cause=FileCause.NOT_JSON
        )


def _is_one_record(cursor: _JsonCursor, is_turn: Callable[[Any], bool], is_first: bool) -> bool:
    """Tell whether the array at the cursor is a single record, and not a list of records.

    A list of turns is one chat. Two texts are a [prompt, reply] pair if the file has other values
    too, and two prompts if it has none. `is_first` says that no value came before this one.
    """
    items = cursor.peek_array()
    if items is None:
        return False
    if any(is_turn(item) for item in items):
        return True
    # An empty array among other values is counted as an unusable record, rather than lost.
    may_be_pair = len(items) in (0, 2) and not any(isinstance(item, dict | list) for item in items)
    return may_be_pair and not (is_first and cursor.is_at_last_value())


def _parse_line(text: str) -> Any:
    """Return the JSON value on a line, or an UnusableRecord that says what the line is instead."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        # A line that opens with a brace is reported as broken JSON, even if a logger wrote it.
        if is_log_line(text) and not text.startswith("{"):
            return UnusableRecord(ReadCause.LOG_LINE)
        return UnusableRecord(ReadCause.NOT_JSON)
