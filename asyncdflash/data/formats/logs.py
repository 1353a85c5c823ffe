"""A server's log: records that hold the body of a request, and perhaps that of its response.

Every gateway has its own names for the two, so they are found by what they hold.
"""

import re
from typing import Any

from asyncdflash.data.formats.causes import FormatCause
from asyncdflash.data.formats.cells import decode_json_cell
from asyncdflash.data.formats.columns import (
    CHAT_COLUMNS,
    LOGGED_REQUEST,
    LOGGED_RESPONSE,
    PROMPT_COLUMNS,
    REPLY_COLUMNS,
    RecordFields,
    quote_names,
)
from asyncdflash.data.formats.responses import has_choices, is_response
from asyncdflash.data.formats.roles import is_chat
from asyncdflash.errors import UnusableRecord

_REQUEST_NAME = re.compile(r"(?<![a-z])(?:req|request|body)|request$")
_RESPONSE_NAME = re.compile(r"(?:res|resp|response)(?:[_.]?body)?")
_STATUS_NAME = re.compile(r"(?:http|response|upstream)?[_.]?status(?:_?code)?|response_code")
_FAILED_STATUS = re.compile(r"[45]\d\d(?:\.0| .*)?|error|failed|failure", re.IGNORECASE)
# What logs put in their `error` column when there was none.
_NO_ERROR: tuple[Any, ...] = (None, False, "", "-", {}, [])
_HTTP_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")
_HTTP_METHOD_KEYS = ("method", "request_method", "http_method")
_HTTP_REQUEST_LINE = re.compile(rf"(?:{'|'.join(_HTTP_METHODS)}) [^\s/]*/\S*(?: HTTP/[\d.]+)?")
# A request that is no chat has its prompt under one of these keys.
_PROMPT_KEYS = ("prompt", "input", "input_ids", "text")


def extract_bodies(fields: RecordFields, reply_column: str | None) -> RecordFields:
    """Return a log's entry with its bodies decoded, under LOGGED_REQUEST and LOGGED_RESPONSE.

    Any other record is returned as it is. If the user has named a `reply_column`, that stays where
    it is, and no response is looked for.
    """
    decoded = {name: decode_json_cell(value) for name, value in fields.items()}
    bodies = {name: _http_body(value) for name, value in decoded.items() if isinstance(value, dict)}
    if not bodies:
        return fields
    response_columns = [name for name, value in decoded.items() if has_choices(value)]
    request_column = _find_request_column(decoded, bodies, response_columns)
    if request_column is None:
        return fields
    entry = {name: value for name, value in fields.items() if name != request_column}
    entry[LOGGED_REQUEST] = bodies[request_column]
    if reply_column is not None:
        return entry

    candidates = [name for name in entry if name in response_columns]
    if not candidates:  # An error, or a part of a response, may be in the response's place.
        candidates = [
            name for name in entry if _RESPONSE_NAME.fullmatch(name) or name in REPLY_COLUMNS
        ]
    if candidates:
        named_as_response = [name for name in candidates if _RESPONSE_NAME.fullmatch(name)]
        response_column = (named_as_response or candidates)[0]
        del entry[response_column]
        entry[LOGGED_RESPONSE] = decoded[response_column]
    return entry


def refuse_failed_entry(entry: RecordFields) -> None:
    """Raise UnusableRecord if a log's request failed, or plain text stands for its response."""
    response = entry.get(LOGGED_RESPONSE)
    has_error = entry.get("error") not in _NO_ERROR
    if has_failed_status(entry) or (has_error and not has_choices(response)):
        raise failed_status_error()
    is_plain_text = isinstance(response, str) and response.lstrip()[:1] not in ("", "{", "[")
    if is_plain_text and not is_response(response):
        raise UnusableRecord(FormatCause.TEXT_AS_RESPONSE)


def has_failed_status(fields: RecordFields) -> bool:
    """Tell whether a column such as `status_code` has an HTTP error, or a word such as "failed"."""
    statuses = (value for name, value in fields.items() if _STATUS_NAME.fullmatch(name))
    return any(_FAILED_STATUS.fullmatch(str(status)) for status in statuses)


def failed_status_error() -> UnusableRecord:
    """Return the error for a request that its log marks as failed."""
    details = "the log gives it an error, or a status of 400 or more"
    return UnusableRecord(FormatCause.FAILED_REQUEST, details)


def is_access_log_entry(fields: RecordFields) -> bool:
    """Tell whether a record describes an HTTP request, so that its `query` is a URL's."""
    request = fields.get("request")
    if isinstance(request, str):
        return _HTTP_REQUEST_LINE.fullmatch(request) is not None
    http_fields = request if isinstance(request, dict) else fields
    return any(http_fields.get(key) in _HTTP_METHODS for key in _HTTP_METHOD_KEYS)


def _http_body(logged: dict[Any, Any]) -> dict[Any, Any]:
    """Return a logged request's `body`, if the log keeps a method and headers around it."""
    body = decode_json_cell(logged.get("body"))
    return body if isinstance(body, dict) else logged


def _find_request_column(
    fields: RecordFields, bodies: RecordFields, response_columns: list[str]
) -> str | None:
    """Return the column that holds a request to a model, or None if the record is no log's entry.

    `bodies` are those of the record's decoded `fields` that are objects. `response_columns` hold
    a server's response. Raises UnusableRecord if several columns hold different requests.
    """
    if "request" in bodies and _is_request(bodies["request"], accepts_bare_prompt=True):
        return "request"
    # A record with a chat of its own, or a prompt and no response, may have any other columns.
    if _has_chat_column(fields):
        return None
    text_prompts = [name for name in PROMPT_COLUMNS if fields.get(name) and name not in bodies]
    if text_prompts and not response_columns:
        is_url_query = text_prompts == ["query"] and is_access_log_entry(fields)
        if not is_url_query:
            return None

    # `rejected` is the losing reply of a preference pair.
    excluded = {*response_columns, *REPLY_COLUMNS, "rejected"}
    if not response_columns:
        # A request in a prompt's column is then left to `flatten_nested_request`.
        excluded.update(PROMPT_COLUMNS)
    response_lacks_prompt = bool(response_columns) and not text_prompts
    candidates = []
    for name, body in bodies.items():
        expects_request = response_lacks_prompt or bool(_REQUEST_NAME.search(name))
        if name not in excluded and _is_request(body, accepts_bare_prompt=expects_request):
            candidates.append(name)
    if not candidates:
        return None
    candidates = [name for name in candidates if _REQUEST_NAME.search(name)] or candidates
    if any(bodies[name] != bodies[candidates[0]] for name in candidates):
        details = f"{quote_names(candidates)}; name the one to use with data.prompt_column"
        raise UnusableRecord(FormatCause.SEVERAL_REQUESTS, details)
    return candidates[0]


def _is_request(body: RecordFields, accepts_bare_prompt: bool) -> bool:
    """Tell whether an object is a request to a model, as one with a chat always is.

    A key such as `prompt` or `text` is weaker evidence, and counts only with `accepts_bare_prompt`.
    """
    if _has_chat_column(body):
        return True
    return accepts_bare_prompt and any(key in body for key in _PROMPT_KEYS)


def _has_chat_column(fields: RecordFields) -> bool:
    """Tell whether a column such as `messages` holds a list of turns, perhaps as JSON text."""
    return any(is_chat(decode_json_cell(fields.get(name))) for name in CHAT_COLUMNS)
