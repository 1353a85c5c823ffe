"""A server's log: records that hold the body of a request, and perhaps that of its response.

Every gateway has its own names for the two, so they are found by what they hold.
"""

import re
from typing import Any

from asyncdflash.data.formats.causes import FormatCause
from asyncdflash.data.formats.cells import decoded, is_chat
from asyncdflash.data.formats.columns import CHATS, PROMPTS, REPLIES, REQUEST, RESPONSE, Row, listed
from asyncdflash.data.formats.responses import has_choices, is_response
from asyncdflash.errors import UnusableRecord

_REQUEST_NAME = re.compile(r"(?<![a-z])(?:req|request|body)|request$")
_RESPONSE_NAME = re.compile(r"(?:res|resp|response)(?:[_.]?body)?")
_STATUS_NAME = re.compile(r"(?:http|response|upstream)?[_.]?status(?:_?code)?|response_code")
_FAILED_STATUS = re.compile(r"[45]\d\d(?:\.0| .*)?|error|failed|failure", re.IGNORECASE)
_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")
_REQUEST_LINE = re.compile(rf"(?:{'|'.join(_METHODS)}) [^\s/]*/\S*(?: HTTP/[\d.]+)?")
# Under these, a request that is no chat has its prompt.
_PROMPT_KEYS = ("prompt", "input", "input_ids", "text")

FAILED_STATUS = "the log gives it an error, or a status of 400 or more"


def with_bodies(row: Row, reply_column: str | None) -> Row:
    """A log's row with its bodies under REQUEST and RESPONSE. Any other row as it is.

    A `reply_column` that the user has named stays where it is, and stands for the response.
    """
    values = {name: decoded(value) for name, value in row.items()}
    bodies = {name: _body(value) for name, value in values.items() if isinstance(value, dict)}
    if not bodies:
        return row
    answered = [name for name, value in values.items() if has_choices(value)]
    asked = _request_column(values, bodies, answered)
    if asked is None:
        return row
    # With no whole response, an error or a part of one may be in its place.
    places = [name for name in row if _RESPONSE_NAME.fullmatch(name) or name in REPLIES]
    answered = [name for name in answered if name != asked]
    places = sorted(answered or places, key=lambda name: not _RESPONSE_NAME.fullmatch(name))
    log = {name: value for name, value in row.items() if name != asked}
    log[REQUEST] = bodies[asked]
    if places and reply_column is None:
        del log[places[0]]
        log[RESPONSE] = values[places[0]]
    return log


def verify_response(row: Row) -> None:
    """Raise UnusableRecord if a log's request failed, or something else stands for its response."""
    response = row.get(RESPONSE)
    has_error = row.get("error") not in (None, False, "", "-", {}, [])
    if has_failed_status(row) or (has_error and not has_choices(response)):
        raise UnusableRecord(FormatCause.FAILED_REQUEST, FAILED_STATUS)
    is_words = isinstance(response, str) and response.lstrip()[:1] not in ("", "{", "[")
    if is_words and not is_response(response):
        raise UnusableRecord(FormatCause.TEXT_AS_RESPONSE)


def has_failed_status(row: Row) -> bool:
    statuses = (value for name, value in row.items() if _STATUS_NAME.fullmatch(name))
    return any(_FAILED_STATUS.fullmatch(str(status)) for status in statuses)


def is_access_entry(row: Row) -> bool:
    """Whether a row tells of an HTTP request, so that its `query` is a URL's and no prompt."""
    request = row.get("request")
    if isinstance(request, str):
        return _REQUEST_LINE.fullmatch(request) is not None
    fields = request if isinstance(request, dict) else row
    return any(fields.get(name) in _METHODS for name in ("method", "request_method", "http_method"))


def _body(value: dict[Any, Any]) -> dict[Any, Any]:
    """A log may keep a request's method and headers around its body."""
    inner = decoded(value.get("body"))
    return inner if isinstance(inner, dict) else value


def _request_column(values: Row, bodies: Row, answered: list[str]) -> str | None:
    """The column with the request, unless the row is a chat or a pair by its own columns."""
    if "request" in bodies and _asks(bodies["request"], is_likely=True):
        return "request"
    if _has_chat(values):
        return None
    own = [name for name in PROMPTS if values.get(name) and name not in bodies]
    if own and not answered and not (own == ["query"] and is_access_entry(values)):
        return None
    # A pair's prompt may be a request too, and is read as a pair's if its reply is text.
    taken = (*answered, *REPLIES, "rejected", *(() if answered else PROMPTS))
    found = [
        name
        for name, body in bodies.items()
        if name not in taken
        and _asks(body, is_likely=bool(_REQUEST_NAME.search(name) or (answered and not own)))
    ]
    found = [name for name in found if _REQUEST_NAME.search(name)] or found
    if any(bodies[name] != bodies[found[0]] for name in found):
        raise UnusableRecord(
            FormatCause.SEVERAL_REQUESTS,
            f"{listed(found)}; name the one to use with data.prompt_column",
        )
    return found[0] if found else None


def _asks(body: Row, is_likely: bool) -> bool:
    """Whether an object is a request. A bare prompt is enough only where a request is likely."""
    return _has_chat(body) or (is_likely and any(key in body for key in _PROMPT_KEYS))


def _has_chat(fields: Row) -> bool:
    return any(is_chat(decoded(fields.get(name))) for name in CHATS)
