"""From a record of a known shape to a Sample. Each record is judged alone.

A record is read if it has all the fields of a known shape, each of the right type. Any other
raises UnusableRecord. What is used of a record is taken out of it, so that what is left
can be named as ignored.
"""

import json
import re
from dataclasses import replace
from typing import Any

from asyncdflash.config.settings import DataSettings
from asyncdflash.data.formats import logs
from asyncdflash.data.formats.causes import FormatCause, malformed_as
from asyncdflash.data.formats.cells import (
    decoded,
    holds_conversation,
    is_chat,
    refuse_encoded_prompt,
    structure,
)
from asyncdflash.data.formats.columns import (
    CHATS,
    CHOICE,
    KNOWN,
    PROMPTS,
    REPLIES,
    REQUEST,
    RESPONSE,
    Row,
    columns,
    first_column,
    listed,
    named_column,
    take,
)
from asyncdflash.data.formats.fragments import (
    has_log_level,
    is_log_line,
    refuse_mixed_turns,
    refuse_turn,
)
from asyncdflash.data.formats.media import refuse_media
from asyncdflash.data.formats.messages import (
    REASONING,
    is_trained,
    is_turn,
    plain,
    text_of,
)
from asyncdflash.data.formats.placeholders import (
    ERROR_REPLY,
    is_error_message,
    refuse_redacted,
    refuse_redacted_prompt,
)
from asyncdflash.data.formats.responses import is_cut, is_response, read_reply, refuse_failed
from asyncdflash.data.formats.sample import (
    REQUEST_KEYS,
    Sample,
    read_request,
    request_arguments,
    verify_whole,
)
from asyncdflash.errors import UnusableRecord

_SYSTEM = (
    *("system", "system_prompt", "system_message", "instructions"),
    *("system_instruction", "systeminstruction"),
)
_ARGUMENTS = ("chat_template_kwargs", "reasoning_effort", "enable_thinking")
# What a response has beside its reply, where a log has put both among the request's fields.
_OF_RESPONSE = ("object", "status", "usage", "timings", "prompt_token_ids")
_PREFILL = ("continue_final_message", "add_generation_prompt")
# The parts of a prompt, in the order in which they are read.
_PARTS = ("instruction", "prompt", "question", "problem", "query", "input", "context")


def reply_in(row: Row, setting: str | None) -> Any:
    """What a row has in the place of a reply, if anything."""
    if RESPONSE in row:
        return row[RESPONSE]
    column = named_column(row, setting) or first_column(row, *REPLIES)
    if column:
        return structure(row[column])
    return row if "choices" in row else None


def has_roles(row: Row, settings: DataSettings) -> bool:
    """Whether a row gives its conversation as turns, and not as a plain prompt and reply."""
    named = (named_column(row, settings.prompt_column), named_column(row, settings.reply_column))
    for name in row.keys() & {*KNOWN, *named, REQUEST}:
        value = structure(row[name])
        cells = value.values() if isinstance(value, dict) else [value]
        if any(map(is_chat, cells)):
            return True
    return False


def to_sample(row: Row, settings: DataSettings, keep: bool) -> Sample:
    """Recognise a record. Unless they are to `keep`, replies may be odd."""
    choice = row.pop(CHOICE, 0)
    refuse_media(row)
    if "input_ids" in row and named_column(row, settings.prompt_column) is None:
        has_mask = "loss_mask" in row or "labels" in row
        if has_mask or first_column(row, *CHATS, *PROMPTS, "text", REQUEST) is None:
            return _from_tokens(row)
    with malformed_as(FormatCause.MALFORMED_MESSAGES):
        if REQUEST in row:
            return _from_log(row, settings, keep, choice)
        return _from_columns(row, settings, keep, choice)


def _from_tokens(row: Row) -> Sample:
    if "loss_mask" in row:
        return Sample.from_tokens(row.pop("input_ids"), row.pop("loss_mask"))
    if "labels" not in row:
        raise UnusableRecord(FormatCause.NO_LOSS_MASK)
    with malformed_as(FormatCause.MALFORMED_LABELS):
        mask = [int(label != -100) for label in plain(row.pop("labels"))]
    return Sample.from_tokens(row.pop("input_ids"), mask)


def _from_log(row: Row, settings: DataSettings, keep: bool, choice: int) -> Sample:
    """A request with its response, with a reply in data.reply_column, or alone."""
    logs.verify_response(row)
    request = row.pop(REQUEST)
    if RESPONSE in row:
        response = row.pop(RESPONSE)
        return Sample.from_completion(request, response, choice=choice, roles=settings.roles)
    fields = columns(read_request(request))
    refuse_media(fields)
    if column := named_column(row, settings.reply_column):
        fields[column] = row.pop(column)
    sample = _from_columns(fields, settings, keep, choice)
    row |= fields
    return sample


def _from_columns(row: Row, settings: DataSettings, keep: bool, choice: int) -> Sample:
    """A chat, a pair, a prompt or a text; or a request's fields beside its response."""
    named = _lift_request(row, named_column(row, settings.prompt_column))
    names = list(row)
    column = _reply_column(row, settings)
    reply = structure(row[column]) if column else None
    if column and is_response(reply):
        if logs.has_failed_status(row):
            raise UnusableRecord(FormatCause.FAILED_REQUEST, logs.FAILED_STATUS)
        del row[column]
        return _from_flat_log(row, named, reply, settings, choice)
    if row.get("previous_response_id"):
        verify_whole(row)
    if column is None:
        _refuse_fragment(row, named, settings)
    elif logs.has_failed_status(row) and _is_status_of_request(row, reply):
        raise UnusableRecord(FormatCause.FAILED_REQUEST, logs.FAILED_STATUS)

    turns = _asked(row, named, has_reply=column is not None)
    if turns is None and isinstance(row.get("text"), str):
        refuse_redacted(row["text"])
        refuse_encoded_prompt(row["text"], has_reply=False)
        return Sample(text=("", row.pop("text")))
    if turns is None and not is_chat(reply):
        raise _why_unknown(row, listed(names))
    turns = _with_system(row, turns or [])
    request = _request_fields(row)
    if column and (answered := _answered(row, turns, reply, keep)):
        del row[column]
        turns = _with_system(row, answered)
    tools = request.get("tools") or request.get("functions")
    sample = Sample.from_messages(turns, tools, request_arguments(request), roles=settings.roles)
    refuse_redacted_prompt(sample.messages)
    sample = _without_placeholders(sample, keep)

    reasons = [*take(row, "finish_reason", "stop_reason", "done_reason").values()]
    reasons.append(plain(turns[-1]).get("finish_reason"))
    for reason in reasons:
        refuse_failed(reason)
    if any(map(is_cut, reasons)):
        sample = replace(sample, finished=False)
    return _prefilled(sample) if request.get("continue_final_message") else sample


def _from_flat_log(
    row: Row, named: str | None, response: Any, settings: DataSettings, choice: int
) -> Sample:
    """A response, with the fields of its request as the row's other columns."""
    verify_whole(row)
    is_completion = "prompt" in row and not is_chat(structure(row["prompt"]))
    if is_completion and (row.get("raw") or read_reply(response, choice).is_raw):
        return Sample.from_completion(take(row, "prompt", *REQUEST_KEYS), response, choice=choice)
    turns = _asked(row, named, has_reply=True)
    if not turns:
        raise UnusableRecord(FormatCause.RESPONSE_WITHOUT_REQUEST)
    turns = _with_system(row, turns)
    request = _request_fields(row) | take(row, "think", *REQUEST_KEYS) | {"messages": turns}
    return Sample.from_completion(request, response, choice=choice, roles=settings.roles)


def _lift_request(row: Row, named: str | None) -> str | None:
    """Make columns of the fields of a request in the prompt's column, and of `extra_body`.

    Returns the column that data.prompt_column now stands for.
    """
    column = named or (None if _chat_column(row) else first_column(row, *PROMPTS))
    request = structure(row[column]) if column else None
    if column and isinstance(request, dict) and "messages" in request:
        del row[column]
        row |= columns(request) | row | {"messages": request["messages"]}
        refuse_media(row)
        named = "messages"
    if isinstance(row.get("extra_body"), dict):
        row |= columns(row.pop("extra_body"))
        refuse_media(row)
    return named


def _reply_column(row: Row, settings: DataSettings) -> str | None:
    """A response whose fields lie among the columns is gathered into one of them."""
    column = named_column(row, settings.reply_column) or first_column(row, *REPLIES)
    if column is None and "choices" in row and is_response(row):
        row["response"] = take(row, "choices", *_OF_RESPONSE)
        return "response"
    if column == "output" and row.get("object") == "response":
        row["output"] = take(row, "output", *_OF_RESPONSE)
    return column


def _request_fields(row: Row) -> Row:
    """Take a request's tools and options. A column of such a name and another type stays."""
    request = take(row, *_ARGUMENTS, *_PREFILL)
    tools = decoded(row.get("tools"))
    if isinstance(tools, dict) or _is_list_or_its_start(tools):
        request["tools"] = tools
        del row["tools"]
    elif isinstance(row.get("functions"), list) and _are_schemas(row["functions"]):
        request["functions"] = row.pop("functions")
    for key in ("reasoning", "thinking"):
        if isinstance(row.get(key), dict):
            request[key] = row.pop(key)
    return request


def _is_status_of_request(row: Row, reply: Any) -> bool:
    """Whether a failing status beside a text is the request's, and no ordinary column."""
    if _chat_column(row) or ("model" in row and "response" in row):
        return True
    prompt = str(row.get(first_column(row, *PROMPTS) or ""))
    return isinstance(reply, str) and is_error_message(reply, prompt, has_failed=True)


def _refuse_fragment(row: Row, named: str | None, settings: DataSettings) -> None:
    """A row with no reply may be a single turn, or an entry of a log that has no prompts."""
    prompts = [name for name in PROMPTS if name in row]
    if _chat_column(row) or "turns" in row or (named is None and set(prompts) - {"query"}):
        return
    text = row.get(named or "text")
    if is_chat(structure(text)):
        return
    if not prompts:
        refuse_turn(row, {name.strip().lower() for name in settings.roles})
    if named is None and logs.is_access_entry(row):
        raise UnusableRecord(FormatCause.ACCESS_LOG_ENTRY)
    if not isinstance(text, str) or named in PROMPTS:
        return
    is_logged = "\n" not in text.strip() and is_log_line(text)
    if is_logged or (named is None and has_log_level(row)):
        raise UnusableRecord(FormatCause.LOG_LINE)


def _why_unknown(row: Row, names: str) -> UnusableRecord:
    if any(is_response(decoded(value)) for value in row.values()) or is_response(row):
        cause = FormatCause.RESPONSE_WITHOUT_REQUEST
    elif logs.is_access_entry(row):
        return UnusableRecord(FormatCause.ACCESS_LOG_ENTRY)
    elif row.keys().isdisjoint(REPLIES) or not KNOWN.isdisjoint(row.keys() - {*REPLIES}):
        cause = FormatCause.UNKNOWN_SHAPE
    else:
        cause = FormatCause.REPLY_WITHOUT_PROMPT
    return UnusableRecord(
        cause,
        f"its columns are {names}; name the columns with data.prompt_column and data.reply_column",
    )


def _are_schemas(values: list[Any]) -> bool:
    return all(isinstance(value, dict) and "name" in value for value in values)


def _is_list_or_its_start(value: Any) -> bool:
    """A decoded cell that is still text, but opens a list, is malformed and not of another type."""
    return isinstance(value, list) or (isinstance(value, str) and value.lstrip().startswith("["))


def _turn(role: str, content: Any) -> Row:
    return {"role": role, "content": content}


def _role(turn: Any) -> str:
    """Whose turn it is, as far as the usual names tell."""
    role = str(columns(turn).get("role", columns(turn).get("from"))).lower()
    return {"human": "user", "developer": "system", "gpt": "assistant"}.get(role, role)


def _has(turns: list[Any], text: str) -> bool:
    """Whether a text is in these turns, spacing aside."""
    said = (json.dumps(turns, ensure_ascii=False), json.dumps(text, ensure_ascii=False)[1:-1])
    whole, part = (re.sub(r"\s|\\[nrt]", "", each) for each in said)
    return part in whole


def _chat_column(row: Row) -> str | None:
    """The column with a list of turns. One of such a name may also hold an id or a count."""
    for name in CHATS:
        value = row.get(name)
        is_transcript = isinstance(value, str) and value.startswith("\n\nHuman:")
        if value and (is_transcript or _is_list_or_its_start(value)):
            return name
    return None


def _asked(row: Row, named: str | None, has_reply: bool) -> list[Any] | None:
    """All the turns that come before the reply's column, or None if there is no prompt."""
    chat = _chat_column(row if named is None else {named: row[named]})
    if chat:
        turns = list(plain(decoded(structure(row.pop(chat)))))
        refuse_mixed_turns(turns)
        return turns if named else _with_prompt(row, turns, has_reply)
    if not named and isinstance(decoded(row.get("turns")), list):
        turns = decoded(row.pop("turns"))
        if is_chat(turns):
            return list(turns)
        return [turn for text in turns for turn in (_turn("user", text), _turn("assistant", ""))]
    column = named or first_column(row, *PROMPTS, *(["text"] if has_reply else []))
    if column is None:
        return None
    prompt = structure(row[column])
    if is_chat(prompt) or is_turn(prompt):
        del row[column]
        turns = prompt if isinstance(prompt, list) else [prompt]
        return turns if named else _with_prompt(row, turns, has_reply)
    text = _prompt_text(row, column, joins=not named or column in ("instruction", "question"))
    refuse_encoded_prompt(text, has_reply)
    return [*_history(row), _turn("user", text)]


def _prompt_text(row: Row, column: str, joins: bool) -> str:
    prompt = row[column]
    if isinstance(prompt, int | float):
        raise UnusableRecord(FormatCause.NUMBER_AS_PROMPT)
    if isinstance(prompt, list) and sum(isinstance(part, str) for part in prompt) > 1:
        raise UnusableRecord(FormatCause.SEVERAL_PROMPTS)
    if joins and column in _PARTS and isinstance(prompt, str):
        refuse_redacted(prompt)
        return _joined(row, column)
    return text_of(row.pop(column))


def _joined(row: Row, column: str) -> str:
    """An instruction is about its input, and a question about its context."""
    whole = row[column]
    parts: list[str] = []
    for name in _PARTS:
        part = row.get(name)
        if isinstance(part, list) and all(isinstance(each, str) for each in part):
            part = "\n\n".join(part)
        if not isinstance(part, str | int | float):
            continue
        part = text_of(part)
        del row[name]
        # A column named prompt is often the others, put together.
        repeats = part.strip() in whole if column == "prompt" else part in parts
        if name == column or (part.strip() and not repeats):
            parts.append(part)
    return "\n\n".join(parts)


def _with_prompt(row: Row, turns: list[Any], has_reply: bool) -> list[Any]:
    """A prompt beside a chat repeats one of its turns, instructs it, or comes after it."""
    for name in PROMPTS:
        if not isinstance(row.get(name), str):
            continue
        text = row.pop(name)
        if _has(turns, text):
            continue
        roles = [*map(_role, turns)]
        if "user" not in roles or (has_reply and roles[-1] == "assistant"):
            turns = [*turns, _turn("user", text)]
        elif name == "instruction":
            turns = [_turn("system", text), *turns]
        else:
            raise UnusableRecord(
                FormatCause.PROMPT_OUTSIDE_CHAT,
                f"{name!r}; name the column to use with data.prompt_column",
            )
    return turns


def _history(row: Row) -> list[Any]:
    """The turns before a prompt, given as turns or as pairs."""
    if not _is_list_or_its_start(row.get("history")):
        return []
    with malformed_as(FormatCause.MALFORMED_HISTORY):
        earlier = plain(decoded(row.pop("history")))
        if is_chat(earlier):
            return list(earlier)
        if not all(isinstance(pair, list) for pair in earlier):
            raise TypeError
        turns = []
        for question, answer in earlier:
            turns += [_turn("user", question), _turn("assistant", answer)]
        return turns


def _with_system(row: Row, turns: list[Any]) -> list[Any]:
    if not turns:
        return turns
    found = take(row, *_SYSTEM).values()
    given = [text_of(x.get("parts", x) if isinstance(x, dict) else x) for x in found]
    if not given:
        return turns
    have = [turn for turn in turns if _role(turn) == "system"]
    return [*(_turn("system", x) for x in dict.fromkeys(given) if not _has(have, x)), *turns]


def _answered(row: Row, turns: list[Any], reply: Any, keep: bool) -> list[Any] | None:
    """`turns` with the reply of a column, or None if they have their own."""
    if is_turn(reply) and not reply.keys().isdisjoint({"content", "parts"}):
        reply = [reply]
    if is_chat(reply):
        if _role(reply[0]) not in ("system", "user"):
            return [*turns, *reply]
        # It is the whole conversation again, as in a preference pair.
        asked = [turn for turn in turns if _role(turn) == "user"][-1:]
        if not all(_has(reply, text_of(x.get("content", x.get("value")))) for x in asked):
            return [*turns, *reply]
        orders = [turn for turn in turns if _role(turn) == "system"]
        return [*orders, *reply] if _role(reply[0]) == "user" else list(reply)
    if turns and _role(turns[-1]) == "assistant":
        return None
    try:
        turn = _turn("assistant", _reply_text(reply))
    except UnusableRecord:
        if keep:
            raise
        turn = _turn("assistant", "")
    thought = next((key for key in REASONING if isinstance(row.get(key), str)), None)
    if thought:
        turn["reasoning_content"] = row.pop(thought)
    return [*turns, turn]


def _reply_text(reply: Any) -> str:
    if isinstance(reply, list) and sum(isinstance(part, str) for part in reply) > 1:
        raise UnusableRecord(FormatCause.SEVERAL_REPLIES)
    text = text_of(reply)
    if holds_conversation(text):
        raise UnusableRecord(FormatCause.ENCODED_RESPONSE)
    return text


def _without_placeholders(sample: Sample, keep: bool) -> Sample:
    """A redaction mark or an error message is no reply. If replies are replaced, it is blanked."""
    messages = list(sample.messages)
    for i, message in enumerate(messages):
        if not is_trained(message):
            continue
        try:
            refuse_redacted(message["content"])
            if is_error_message(message["content"], messages[i - 1]["content"]):
                raise UnusableRecord(FormatCause.FAILED_REQUEST, ERROR_REPLY)
        except UnusableRecord:
            if keep:
                raise
            messages[i] = message | {"content": ""}
    return replace(sample, messages=messages)


def _prefilled(sample: Sample) -> Sample:
    """A request with no response, whose last turn is the start of the reply that it asks for."""
    if sample.messages[-1]["role"] != "assistant":
        return sample
    messages = [*sample.messages, _turn("assistant", "")]
    return replace(sample, messages=messages, first_reply=len(messages) - 1, prefilled=True)
