"""A reply that is a plain column, and not a server's response: its turn, and how it ended.

The functions here remove the fields that they use from the record.
"""

from dataclasses import replace
from typing import Any

from asyncdflash.data.formats.causes import FormatCause
from asyncdflash.data.formats.cells import is_json_with_turns
from asyncdflash.data.formats.columns import RecordFields, pop_fields
from asyncdflash.data.formats.content import content_text, to_builtin
from asyncdflash.data.formats.finish_reasons import is_cut_off, refuse_aborted
from asyncdflash.data.formats.messages import REASONING_KEYS, is_trained_reply
from asyncdflash.data.formats.placeholders import refuse_error_reply, refuse_redacted
from asyncdflash.data.formats.raw_turns import make_turn, role_of, turns_contain
from asyncdflash.data.formats.roles import is_chat, is_turn
from asyncdflash.data.formats.sample import Sample
from asyncdflash.errors import UnusableRecord


def append_reply(
    fields: RecordFields, turns: list[Any], reply: Any, keep_replies: bool
) -> list[Any] | None:
    """Return `turns` followed by a column's `reply`, or None if they end with a reply already.

    The reply may be text, a turn or a chat. Reasoning is taken out of the record's other `fields`.
    A reply that is not usable text is left blank for regeneration, unless `keep_replies`.
    """
    if is_turn(reply) and ("content" in reply or "parts" in reply):
        reply = [reply]
    if is_chat(reply):
        return _append_chat(turns, reply)
    if turns and role_of(turns[-1]) == "assistant":
        return None
    try:
        text = _reply_text(reply)
    except UnusableRecord:
        if keep_replies:
            raise
        text = ""
    reply_turn = make_turn("assistant", text)
    for key in REASONING_KEYS:
        if isinstance(fields.get(key), str):
            reply_turn["reasoning_content"] = fields.pop(key)
            break
    return [*turns, reply_turn]


def blank_placeholder_replies(sample: Sample, keep_replies: bool) -> Sample:
    """Blank each reply that is only a redaction mark or an error message, for regeneration.

    With `keep_replies` nothing would replace it, so UnusableRecord is raised instead.
    """
    messages = list(sample.messages)
    for index, message in enumerate(messages):
        if not is_trained_reply(message):
            continue
        try:
            refuse_redacted(message["content"])
            refuse_error_reply(message["content"], prompt=messages[index - 1]["content"])
        except UnusableRecord:
            if keep_replies:
                raise
            messages[index] = message | {"content": ""}
    return replace(sample, messages=messages)


def pop_is_finished(fields: RecordFields, last_turn: Any) -> bool:
    """Remove a record's finish reasons, and tell whether its reply ran to the model's end token.

    The last turn may carry a reason too. Raises UnusableRecord if the reply was aborted.
    """
    reasons = list(pop_fields(fields, "finish_reason", "stop_reason", "done_reason").values())
    reasons.append(to_builtin(last_turn).get("finish_reason"))
    for reason in reasons:
        refuse_aborted(reason)
    return not any(is_cut_off(reason) for reason in reasons)


def _append_chat(prompt_turns: list[Any], reply_turns: list[Any]) -> list[Any]:
    """Join a prompt's turns with those of a reply's column, without doubling the prompt.

    In a preference pair, `chosen` often repeats the whole conversation.
    """
    opening_role = role_of(reply_turns[0])
    if opening_role not in ("system", "user"):
        return [*prompt_turns, *reply_turns]
    user_turns = [turn for turn in prompt_turns if role_of(turn) == "user"]
    if user_turns:
        last_question = content_text(user_turns[-1].get("content", user_turns[-1].get("value")))
        if not turns_contain(reply_turns, last_question):
            return [*prompt_turns, *reply_turns]
    # The reply's turns repeat the prompt, so at most the system prompt is missing from them.
    if opening_role == "system":
        return list(reply_turns)
    system_turns = [turn for turn in prompt_turns if role_of(turn) == "system"]
    return [*system_turns, *reply_turns]


def _reply_text(reply: Any) -> str:
    """Return a reply's text, or raise UnusableRecord for a list of replies or a chat as JSON."""
    if isinstance(reply, list) and sum(isinstance(item, str) for item in reply) > 1:
        raise UnusableRecord(FormatCause.SEVERAL_REPLIES)
    text = content_text(reply)
    if is_json_with_turns(text):
        raise UnusableRecord(FormatCause.ENCODED_RESPONSE)
    return text
