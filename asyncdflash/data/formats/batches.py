"""A batch job has its requests in one file and its responses in another, joined by `custom_id`."""

import json
import sqlite3
from collections.abc import Iterator
from typing import Any

from asyncdflash.data.formats.causes import FormatCause
from asyncdflash.data.formats.columns import KNOWN, Row
from asyncdflash.errors import UnusableRecord


class Batches:
    """The lines of batch jobs' inputs and outputs, kept on disk until all are there to join."""

    def __init__(self) -> None:
        self._db: sqlite3.Connection | None = None

    def take(self, place: str, row: Row | UnusableRecord) -> bool:
        """Keep the row, if it is such a line."""
        if isinstance(row, UnusableRecord) or "custom_id" not in row:
            return False
        request = row.get("body") or row.get("params")
        response = row.get("response") or row.get("result") or row.get("error")
        if not isinstance(request or response, dict) or KNOWN.intersection(row) - {"response"}:
            return False
        if self._db is None:
            # With no name, it is a temporary file. The caller may move between threads.
            self._db = sqlite3.connect("", check_same_thread=False)
            self._db.execute("CREATE TABLE lines (id, place, request, response)")
            self._db.execute("CREATE INDEX by_id ON lines (id)")
        if isinstance(response, dict) and "result" in row:  # Anthropic's
            response = response.get("message") or {"error": response}
        parts = [part and json.dumps(part, default=str) for part in (request or None, response)]
        line = [json.dumps(row["custom_id"], default=str), json.dumps(place), *parts]
        self._db.execute("INSERT INTO lines VALUES (?, ?, ?, ?)", line)
        return True

    def joined(self) -> Iterator[tuple[str, Any]]:
        """Each request with its response if it has one, and each response that has no request."""
        if self._db is None:
            return
        asked = "SELECT 1 FROM lines WHERE id = ? AND request NOT NULL LIMIT 2"
        answered = "SELECT response FROM lines WHERE id = ? AND request IS NULL LIMIT 64"
        for id_, place, request, response in self._db.execute("SELECT * FROM lines ORDER BY rowid"):
            place, requests = json.loads(place), len(self._db.execute(asked, [id_]).fetchall())
            if not requests:
                details = "give the file of requests too"
                yield place, UnusableRecord(FormatCause.BATCH_OUTPUT_WITHOUT_INPUT, details)
            elif request:
                found = [(response,)] if response else self._db.execute(answered, [id_]).fetchall()
                if found and requests > 1 and not response:
                    details = "give one batch at a time"
                    yield place, UnusableRecord(FormatCause.REPEATED_CUSTOM_ID, details)
                    continue
                for (each,) in found:
                    yield place, {"request": json.loads(request), "response": json.loads(each)}
                if not found:
                    yield place, json.loads(request)

    def close(self) -> None:
        if self._db:
            self._db.close()
