"""Texts that a log stores where it has no prompt or no reply: redaction marks and error messages.

Only a whole text counts. One that quotes such a mark or message among other words is kept.
"""

import re
from collections.abc import Iterable, Mapping
from http import HTTPStatus
from typing import Any

from asyncdflash.data.formats.causes import FormatCause
from asyncdflash.errors import UnusableRecord

ERROR_REPLY_DETAILS = "an error message stands for its reply"

_MAX_MARK_CHARS = 120
_WORD_FOR_REMOVED = (
    r"(?:(?:redact|mask|scrubb|omitt|filter|censor|saniti[sz]|anonymi[sz]|truncat|remov|delet"
    r"|suppress|encrypt|stripp|elid)ed|withheld|hidden|sensitive|private|confidential|pii"
    r"|placeholder|not[ _-](?:logged|stored|recorded|captured))(?![a-z])"
)
_REDACTION_MARK = re.compile(
    # "[FILTERED]", "<content omitted>"
    rf"[\[<({{]+(?:[\w:-]+[ _]){{0,3}}{_WORD_FOR_REMOVED}[^\[\]<>\n=]*[\]>)}}]+"
    # "__REDACTED__". Any other word between such signs is Markdown.
    r"|[*_#]+ ?(?:redacted|masked|scrubbed) ?[*_#]+"
    # "REDACTED", "redacted-by-gateway", "Content redacted for privacy"
    r"|(?:[a-z]+[_-]|(?:content|message|prompt|input|output|response|text) )?redacted"
    r"(?:[_-][\w-]+| (?:by|for|due to) [\w -]+)?"
    r"|(?:masked|scrubbed|hidden|removed|filtered|omitted)[_-]by[_-][\w-]+"
    r"|\*{3,}|x{5,}|█+|\[object Object\]",
    re.IGNORECASE,
)
# The form of an unknown mark, which counts only if it stands for both a prompt and its reply.
_MARK_LIKE = re.compile(r"[\[<].*[\]>]|[a-z]+_\w+|[a-z]+(?:-[a-z]+){2,}|[_:/-]+")

_STATUS_PHRASE = "|".join(
    [re.escape(status.phrase) for status in HTTPStatus if status >= 400] + ["Gateway Time-out"]
)
# These mean an error even without their status code, unlike "Not Found" or "Conflict".
_UNMISTAKABLE_PHRASE = (
    "Internal Server Error|Bad Gateway|Service (?:Temporarily )?Unavailable|Gateway Time-?out"
    "|Too Many Requests|Bad Request|Request Time(?:out|d out)|Rate limit exceeded"
    "|Connection (?:error|refused|reset by peer|timed out)"
)
_ERROR_MESSAGE = re.compile(
    # "Bad Gateway", "HTTP/1.1 503 Service Unavailable", "Error: Internal Server Error"
    r"(?:error:? )?(?:HTTP\S* )?"
    rf"(?:[45]\d\d[ :-]+(?:{_STATUS_PHRASE})|{_UNMISTAKABLE_PHRASE})\.?"
    rf"|(?:error:? )?(?:HTTP\S* )?[45]\d\d (?:{_STATUS_PHRASE}|(?:Client|Server) Error): [^\n]*"
    # What a script stores when its request fails.
    r"|\$error\$|\[error\](?:[ :][^\n]*)?"
    r"|an error occurred while processing (?:your|the) request\.?"
    r"|upstream (?:connect error|request timeout|timed out)\b.*|no healthy upstream"
    # A proxy's error page.
    rf"|<(?:!doctype|html).{{0,400}}<(?:title|h1)>[45]\d\d (?:{_STATUS_PHRASE})</.*"
    # What the clients of OpenAI's API raise, and the body that they raise it for.
    r"|error code: [45]\d\d\b.*"
    r"|(?:\w+\.)*(?:API\w*|RateLimit|InternalServer|BadRequest|ServiceUnavailable)Error: .*"
    r"|(?:httpx|httpcore|aiohttp|requests\.exceptions)\.[\w.]*(?:Error|Timeout)(?:: .*)?"
    r"|HTTPS?ConnectionPool\(.*|<Response \[[45]\d\d[\w ]*\]>"
    r'|\{\s*"error":\s*\{\s*"(?:message|code|type)":.*\}|\{\s*"object":\s*"error".*\}'
    rf'|\{{\s*"(?:error|detail|message)":\s*"(?:{_UNMISTAKABLE_PHRASE})[^"]*"\s*\}}',
    re.IGNORECASE | re.DOTALL,
)
# If a status says that the request failed, an error word in a reply this short confirms it.
_MAX_ERROR_CHARS = 300
_ERROR_WORD = re.compile(
    r"error|fail|time[d -]*out|unavailable|exceed|overload|denied|refused|invalid"
    rf"|{_STATUS_PHRASE}",
    re.IGNORECASE,
)
_ASKS_ABOUT_ERRORS = re.compile(r"\b(?:http|status|errors?|exception|[45]\d\d)\b", re.IGNORECASE)


def refuse_redacted(text: str) -> None:
    """Raise UnusableRecord if the whole text is a mark for removed content, as "[REDACTED]"."""
    text = text.strip()
    if len(text) <= _MAX_MARK_CHARS and _REDACTION_MARK.fullmatch(text):
        raise UnusableRecord(FormatCause.REDACTED)


def refuse_redacted_prompt(messages: Iterable[Mapping[str, Any]]) -> None:
    """Raise UnusableRecord if a turn of the system or of the user is a redaction mark.

    An unknown mark, such as "<gone>", is recognised by the next turn being the very same text.
    """
    previous_user_text = None
    for message in messages:
        text = message["content"]
        if message["role"] in ("system", "user"):
            refuse_redacted(text)
        repeats_prompt = text == previous_user_text
        if repeats_prompt and len(text) <= _MAX_MARK_CHARS and _MARK_LIKE.fullmatch(text):
            raise UnusableRecord(FormatCause.REDACTED)
        previous_user_text = text if message["role"] == "user" else None


def refuse_error_reply(reply: str, prompt: str) -> None:
    """Raise UnusableRecord if a reply is a server's error message, and not the model's words.

    The reply is kept if the `prompt` asks about errors, since it may then be the real answer.
    """
    if is_error_message(reply, prompt):
        raise UnusableRecord(FormatCause.FAILED_REQUEST, ERROR_REPLY_DETAILS)


def is_error_message(reply: str, prompt: str, status_says_failed: bool = False) -> bool:
    """Tell whether a reply is a server's error message, and the prompt did not ask about one.

    If a status beside the reply says that the request failed, a word such as "error" is enough.
    """
    reply = reply.strip()
    is_short_complaint = (
        status_says_failed and len(reply) <= _MAX_ERROR_CHARS and _ERROR_WORD.search(reply)
    )
    if not (is_short_complaint or _ERROR_MESSAGE.fullmatch(reply)):
        return False
    return not _ASKS_ABOUT_ERRORS.search(prompt)
