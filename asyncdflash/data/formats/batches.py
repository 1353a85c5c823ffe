"""A batch job has its requests in one file and its responses in another, joined by `custom_id`."""

import json
import sqlite3
from collections.abc import Iterator
from typing import Any

from asyncdflash.data.formats.causes import FormatCause
from asyncdflash.data.formats.columns import KNOWN_COLUMNS, RecordFields
from asyncdflash.errors import UnusableRecord

_MAX_RESPONSES_PER_REQUEST = 64


class BatchJoiner:
    """The lines of batch jobs' input and output files, kept on disk until all are there to join.

    A line has a request, a response or both. The database holds every value as JSON text.
    """

    def __init__(self) -> None:
        # With no name, the database is a temporary file, made only once it outgrows its cache.
        # Successive calls may come from different threads.
        self._db = sqlite3.connect("", check_same_thread=False)
        self._db.execute("CREATE TABLE lines (custom_id, place, request, response)")
        self._db.execute("CREATE INDEX by_custom_id ON lines (custom_id)")

    def add_if_batch_line(self, place: str, fields: RecordFields) -> bool:
        """Store a record if it is a line of an OpenAI or Anthropic batch job, and say if it was.

        `place` is the record's `file:line`.
        """
        if "custom_id" not in fields:
            return False
        request = fields.get("body") or fields.get("params") or None
        response = fields.get("response") or fields.get("result") or fields.get("error")
        # An ordinary record may have a `custom_id` too.
        has_own_conversation = bool(KNOWN_COLUMNS.intersection(fields) - {"response"})
        if has_own_conversation or not isinstance(request or response, dict):
            return False
        if isinstance(response, dict) and "result" in fields:  # Anthropic wraps the message.
            response = response.get("message") or {"error": response}
        line = (
            json.dumps(fields["custom_id"], default=str),
            json.dumps(place),
            json.dumps(request, default=str) if request else None,
            json.dumps(response, default=str) if response else None,
        )
        self._db.execute("INSERT INTO lines VALUES (?, ?, ?, ?)", line)
        return True

    def joined_records(self) -> Iterator[tuple[str, Any]]:
        """Yield (place, record) for each stored request, with its response if it has one.

        A response that has no request is yielded as an UnusableRecord.
        """
        lines = self._db.execute("SELECT * FROM lines ORDER BY rowid")
        for custom_id, place, request, response in lines:
            for record in self._join_line(custom_id, request, response):
                yield json.loads(place), record

    def close(self) -> None:
        self._db.close()

    def _join_line(self, custom_id: str, request: str | None, response: str | None) -> list[Any]:
        """Return a record for each response to one stored request, or the request alone if none.

        A line with only a response gives nothing, since it is returned with its request's line.
        All arguments are JSON text.
        """
        request_query = "SELECT 1 FROM lines WHERE custom_id = ? AND request NOT NULL LIMIT 2"
        num_requests = len(self._db.execute(request_query, [custom_id]).fetchall())
        if num_requests == 0:
            advice = "give the file of requests too"
            return [UnusableRecord(FormatCause.BATCH_OUTPUT_WITHOUT_INPUT, advice)]
        if request is None:
            return []
        responses = [response] if response else self._responses_to(custom_id)
        if not responses:
            return [json.loads(request)]
        if num_requests > 1 and not response:
            return [UnusableRecord(FormatCause.REPEATED_CUSTOM_ID, "give one batch at a time")]
        return [
            {"request": json.loads(request), "response": json.loads(text)} for text in responses
        ]

    def _responses_to(self, custom_id: str) -> list[str]:
        """Return the responses, as JSON text, of the output files' lines that have this id."""
        query = "SELECT response FROM lines WHERE custom_id = ? AND request IS NULL LIMIT ?"
        matches = self._db.execute(query, [custom_id, _MAX_RESPONSES_PER_REQUEST])
        return [response for (response,) in matches]
