"""Texts that a log stores where it has no prompt or no reply: redaction marks and error messages.

Only a whole text counts. One that quotes such a mark or message among other words is kept.
"""

import re
from collections.abc import Iterable, Mapping
from http import HTTPStatus
from typing import Any

from asyncdflash.data.formats.causes import FormatCause
from asyncdflash.errors import UnusableRecord

ERROR_REPLY = "an error message stands for its reply"

_LONGEST_MARK = 120  # characters
_REMOVED = (
    r"(?:(?:redact|mask|scrubb|omitt|filter|censor|saniti[sz]|anonymi[sz]|truncat|remov|delet"
    r"|suppress|encrypt|stripp|elid)ed|withheld|hidden|sensitive|private|confidential|pii"
    r"|placeholder|not[ _-](?:logged|stored|recorded|captured))(?![a-z])"
)
_REDACTED = re.compile(
    # "[FILTERED]", "<content omitted>"
    rf"[\[<({{]+(?:[\w:-]+[ _]){{0,3}}{_REMOVED}[^\[\]<>\n=]*[\]>)}}]+"
    # "__REDACTED__". Any other word between such signs is Markdown.
    r"|[*_#]+ ?(?:redacted|masked|scrubbed) ?[*_#]+"
    # "REDACTED", "redacted-by-gateway", "Content redacted for privacy"
    r"|(?:[a-z]+[_-]|(?:content|message|prompt|input|output|response|text) )?redacted"
    r"(?:[_-][\w-]+| (?:by|for|due to) [\w -]+)?"
    r"|(?:masked|scrubbed|hidden|removed|filtered|omitted)[_-]by[_-][\w-]+"
    r"|\*{3,}|x{5,}|█+|\[object Object\]",
    re.IGNORECASE,
)
# Any other mark shows by standing for both the prompt and the reply.
_MARK_LIKE = re.compile(r"[\[<].*[\]>]|[a-z]+_\w+|[a-z]+(?:-[a-z]+){2,}|[_:/-]+")

_PHRASE = "|".join(
    [re.escape(status.phrase) for status in HTTPStatus if status >= 400] + ["Gateway Time-out"]
)
# Others, such as "Not Found" and "Conflict", are also ordinary replies.
_PHRASE_ALONE = (
    "Internal Server Error|Bad Gateway|Service (?:Temporarily )?Unavailable|Gateway Time-?out"
    "|Too Many Requests|Bad Request|Request Time(?:out|d out)|Rate limit exceeded"
    "|Connection (?:error|refused|reset by peer|timed out)"
)
_ERROR = re.compile(
    # "Bad Gateway", "HTTP/1.1 503 Service Unavailable", "Error: Internal Server Error"
    rf"(?:error:? )?(?:HTTP\S* )?(?:[45]\d\d[ :-]+(?:{_PHRASE})|{_PHRASE_ALONE})\.?"
    rf"|(?:error:? )?(?:HTTP\S* )?[45]\d\d (?:{_PHRASE}|(?:Client|Server) Error): [^\n]*"
    # What a script stores when its request fails.
    r"|\$error\$|\[error\](?:[ :][^\n]*)?"
    r"|an error occurred while processing (?:your|the) request\.?"
    r"|upstream (?:connect error|request timeout|timed out)\b.*|no healthy upstream"
    # A proxy's error page.
    rf"|<(?:!doctype|html).{{0,400}}<(?:title|h1)>[45]\d\d (?:{_PHRASE})</.*"
    # What the clients of OpenAI's API raise, and the body that they raise it for.
    r"|error code: [45]\d\d\b.*"
    r"|(?:\w+\.)*(?:API\w*|RateLimit|InternalServer|BadRequest|ServiceUnavailable)Error: .*"
    r"|(?:httpx|httpcore|aiohttp|requests\.exceptions)\.[\w.]*(?:Error|Timeout)(?:: .*)?"
    r"|HTTPS?ConnectionPool\(.*|<Response \[[45]\d\d[\w ]*\]>"
    r'|\{\s*"error":\s*\{\s*"(?:message|code|type)":.*\}|\{\s*"object":\s*"error".*\}'
    rf'|\{{\s*"(?:error|detail|message)":\s*"(?:{_PHRASE_ALONE})[^"]*"\s*\}}',
    re.IGNORECASE | re.DOTALL,
)
# Where a status says that the request failed, such a word in a short text is enough.
_LONGEST_ERROR = 300  # characters
_ERROR_WORD = re.compile(
    rf"error|fail|time[d -]*out|unavailable|exceed|overload|denied|refused|invalid|{_PHRASE}",
    re.IGNORECASE,
)
_ASKS_ABOUT_ERRORS = re.compile(r"\b(?:http|status|errors?|exception|[45]\d\d)\b", re.IGNORECASE)


def refuse_redacted(text: str) -> None:
    """Raise UnusableRecord if the whole text is a mark for content that was taken out."""
    text = text.strip()
    if len(text) <= _LONGEST_MARK and _REDACTED.fullmatch(text):
        raise UnusableRecord(FormatCause.REDACTED)


def refuse_redacted_prompt(turns: Iterable[Mapping[str, Any]]) -> None:
    """Raise UnusableRecord if a turn of the system or of the user is such a mark."""
    previous = None
    for turn in turns:
        text = turn["content"]
        if turn["role"] in ("system", "user"):
            refuse_redacted(text)
        if text == previous and len(text) <= _LONGEST_MARK and _MARK_LIKE.fullmatch(text):
            raise UnusableRecord(FormatCause.REDACTED)
        previous = text if turn["role"] == "user" else None


def is_error_message(reply: str, prompt: str, has_failed: bool = False) -> bool:
    """Whether a reply is a server's error message, and the prompt did not ask about one.

    `has_failed` says that a status beside the reply may be that of a failed request.
    """
    reply = reply.strip()
    is_hinted = has_failed and len(reply) <= _LONGEST_ERROR and _ERROR_WORD.search(reply)
    return bool(is_hinted or _ERROR.fullmatch(reply)) and not _ASKS_ABOUT_ERRORS.search(prompt)
