"""From a record of any known shape to a Sample. Each record is judged alone.

What is used of a record is taken out of it, so that what is left can be named as ignored.
"""

import ast
import json
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

from asyncdflash.errors import InputError
from asyncdflash.messages import (
    MEDIA,
    NOT_TEXT,
    NOT_WORDS,
    REASONING,
    is_turn,
    malformed,
    plain,
    text_of,
)
from asyncdflash.responses import CUT, is_response, read_reply
from asyncdflash.sample import REQUEST_KEYS, Sample, read_request, request_arguments, request_turns
from asyncdflash.settings import DataSettings

Row = dict[str, Any]

CHATS = ("messages", "conversations", "conversation", "contents")
PROMPTS = ("prompt", "instruction", "question", "problem", "query", "input")
REPLIES = ("completion", "output", "response", "answer", "solution", "chosen", "preferred_output")
# A column of one of these names makes a row of a table its header.
KNOWN = frozenset([*CHATS, *PROMPTS, *REPLIES, "request", "turns", "text", "input_ids"])
CHOICE = " choice"  # Which of a response's choices a row stands for. No column's name has a space.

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
_STATUS = frozenset(["status", "status_code", "http_status"])
_FAILED = re.compile(r"[45]\d\d")
_SPEAKER = re.compile(r"\n\n(Human|Assistant): ?")


def columns(record: dict[str, Any]) -> Row:
    """A record's values by their names in lower case. For a missing one, pandas has NaN."""
    return {
        key.strip().lower(): value
        for key, value in record.items()
        if value is not None and not (isinstance(value, float) and math.isnan(value))
    }


def reply_in(row: Row, setting: str | None) -> Any:
    """What a row has in the place of a reply, if anything."""
    column = _named(row, setting) or _first(row, *REPLIES)
    return _structure(row[column]) if column else row if "choices" in row else None


def to_sample(row: Row, settings: DataSettings, keep: bool) -> Sample:
    """Recognise a record, or raise InputError. Unless they are to `keep`, replies may be odd."""
    if any(row[key] not in ("", "[]", []) for key in MEDIA.intersection(row)):
        raise InputError(NOT_TEXT)
    choice, named = row.pop(CHOICE, 0), _named(row, settings.prompt_column)
    if named is None and "input_ids" in row:
        return _tokens(row)
    with malformed("messages or tools"):
        if named is None and "request" in row:
            asked = row.pop("request")
            asked = _parsed(asked) if isinstance(asked, str) and asked.startswith("{") else asked
            if not isinstance(asked, dict):
                named, row["request"] = "request", asked
            elif settings.reply_column is None and not _is_bare(row):
                answered = _structure(row.pop(_first(row, "response", *REPLIES) or "", None))
                return Sample.from_completion(asked, answered, choice=choice, roles=settings.roles)
            else:
                row |= columns(read_request(asked))
        if isinstance(row.get("extra_body"), dict):
            row |= columns(row.pop("extra_body"))
        if row.get("previous_response_id"):
            request_turns(row)  # It refuses.
        column = _named(row, settings.reply_column) or _first(row, *REPLIES)
        if column is None and "choices" in row and is_response(row):
            column, row["response"] = "response", _take(row, "choices", *_OF_RESPONSE)
        elif column == "output" and row.get("object") == "response":
            row["output"] = _take(row, "output", *_OF_RESPONSE)
        reply = _structure(row[column]) if column else None
        names, is_logged = [*row], is_response(reply)
        if column and any(_FAILED.fullmatch(str(row[key])) for key in _STATUS.intersection(row)):
            raise InputError("a failed request: its status is 400 or more")
        continues = is_logged and "prompt" in row and not _is_chat(_structure(row["prompt"]))
        if column and continues and (row.get("raw") or read_reply(reply, choice).is_raw):
            del row[column]
            return Sample.from_completion(_take(row, "prompt", *REQUEST_KEYS), reply, choice=choice)
        turns = _asked(row, named, has_reply=column is not None)
        if turns is None and isinstance(row.get("text"), str):
            return Sample(text=("", row.pop("text")))
        if turns is None and not _is_chat(reply):
            raise InputError(_unknown(row, listed(names)))
        turns = _with_system(row, turns or [])
        request = _take(row, "tools", *_ARGUMENTS, *_PREFILL)
        if "tools" not in request and isinstance(row.get("functions"), list):
            request |= _take(row, "functions") if _are_schemas(row["functions"]) else {}
        for key in ("reasoning", "thinking"):
            request |= {key: row.pop(key)} if isinstance(row.get(key), dict) else {}
        if column and is_logged:
            del row[column]
            request |= _take(row, "think", *REQUEST_KEYS) | {"messages": turns}
            return Sample.from_completion(request, reply, choice=choice, roles=settings.roles)
        if column and (answered := _answered(row, turns, reply, keep)):
            del row[column]
            turns = _with_system(row, answered)
        args = request_arguments(request)
        tools = request.get("tools") or request.get("functions")
        sample = Sample.from_messages(turns, tools, args, roles=settings.roles)
        if any(row.pop(key, None) in CUT for key in ("finish_reason", "stop_reason")):
            sample = replace(sample, finished=False)
        return _prefilled(sample) if request.get("continue_final_message") else sample


def listed(names: Iterable[str]) -> str:
    """Some column names, for a message."""
    return ", ".join(repr(name[:30]) for name in islice(names, 20)) or "none"


def _unknown(row: Row, names: str) -> str:
    if any(map(is_response, row.values())) or is_response(row):
        return "a server's response without its request"
    cause = "an unknown shape" if row.keys().isdisjoint(REPLIES) else "a reply without its prompt"
    return (
        f"{cause} (columns: {names}); name the columns with data.prompt_column and "
        "data.reply_column"
    )


def _first(row: Row, *names: str) -> str | None:
    """The first of these columns that has a value or, failing that, is there."""
    present = [name for name in names if name in row]
    return max(present, key=lambda name: row[name] != "") if present else None


def _named(row: Row, setting: str | None) -> str | None:
    return _first(row, setting.strip().lower()) if setting else None


def _take(row: Row, *names: str) -> Row:
    return {name: row.pop(name) for name in names if name in row}


def _are_schemas(values: list[Any]) -> bool:
    return all(isinstance(value, dict) and "name" in value for value in values)


def _is_bare(row: Row) -> bool:
    """Whether a log has only the words of a reply, in the place of the server's response."""
    reply = _structure(row.get(_first(row, "response", *REPLIES) or ""))
    # An error's body, or a response that the log has cut short, is no reply.
    is_words = isinstance(reply, str) and reply.lstrip()[:1] not in ("", "{", "[")
    return is_words and not (is_response(reply) or re.match(r"(?i)\s*<(!doctype|html)", reply))


def _parsed(text: str) -> Any:
    """JSON, or a list or an object as pandas writes it in a cell."""
    if not re.match(r"\s*\[?\{'", text) or len(text) > 1 << 20:
        return json.loads(text)
    try:
        return ast.literal_eval(text.strip())
    except (SyntaxError, MemoryError) as error:
        raise ValueError(error) from error


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and any(map(is_turn, value))


def _structure(value: Any) -> Any:
    """A chat, a request or a response that a cell holds as text. Any other text stays text."""
    if not isinstance(value, str):
        return value
    if value.startswith("\n\nHuman:"):
        _, *parts = _SPEAKER.split(value)
        return [{"role": x, "content": y} for x, y in zip(parts[::2], parts[1::2], strict=True)]
    if value.lstrip()[:1] in ("[", "{"):
        with suppress(ValueError, TypeError, RecursionError):
            parsed = _parsed(value)
            turns = parsed.get("messages") if isinstance(parsed, dict) else parsed
            if turns and _is_chat(turns) and ("content" in turns[0] or "value" in turns[0]):
                return parsed
            if is_turn(parsed) and "content" in parsed and _role(parsed) in ("user", "assistant"):
                return parsed
            # A reply's own JSON may have a key or two of a response's, but has no reply in it.
            is_named = isinstance(parsed, dict) and parsed.get("object") == "text_completion"
            if is_response(parsed) and (is_named or not read_reply(parsed).is_raw):
                return parsed
    return value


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


def _tokens(row: Row) -> Sample:
    if "loss_mask" in row:
        return Sample.from_tokens(row.pop("input_ids"), row.pop("loss_mask"))
    if "labels" not in row:
        raise InputError("input_ids without loss_mask")
    with malformed("labels"):
        mask = [int(label != -100) for label in plain(row.pop("labels"))]
    return Sample.from_tokens(row.pop("input_ids"), mask)


def _asked(row: Row, named: str | None, has_reply: bool) -> list[Any] | None:
    """All the turns that come before the reply's column, or None if there is no prompt."""
    chat = named if named in CHATS else None if named else _first(row, *CHATS)
    if chat and (row[chat] != "" or not _first(row, *PROMPTS)):
        turns = list(plain(_structure(row.pop(chat))) or ())
        return turns if named else _with_prompt(row, turns, has_reply)
    if not named and isinstance(row.get("turns"), list):
        turns = list(row.pop("turns"))
        if _is_chat(turns):
            return turns
        return [x for text in turns for x in (_turn("user", text), _turn("assistant", ""))]
    column = named or _first(row, *PROMPTS) or (_first(row, "text") if has_reply else None)
    if column is None:
        return None
    prompt = _structure(row[column])
    if isinstance(prompt, dict) and "messages" in prompt:
        del row[column]
        row |= columns(prompt) | row
        return list(row.pop("messages"))
    if _is_chat(prompt) or is_turn(prompt):
        del row[column]
        turns = prompt if isinstance(prompt, list) else [prompt]
        return turns if named else _with_prompt(row, turns, has_reply)
    if isinstance(prompt, list) and sum(isinstance(part, str) for part in prompt) > 1:
        raise InputError("a list of prompts, with no list of as many replies")
    joins = not named or column in ("instruction", "question")
    return [*_history(row), _turn("user", _joined(row, column) if joins else row.pop(column))]


def _joined(row: Row, column: str) -> Any:
    """An instruction is about its input, and a question about its context."""
    whole = row[column]
    if column not in _PARTS or not isinstance(whole, str):
        return row.pop(column)
    parts: list[str] = []
    for name in _PARTS:
        part = row.get(name)
        if isinstance(part, list) and all(isinstance(each, str) for each in part):
            part = "\n\n".join(part)
        if isinstance(part, str | int | float):
            part = text_of(part)
            del row[name]
            # A column named prompt is often the others, put together.
            repeats = part.strip() in whole if column == "prompt" else part in parts
            parts += [part] * (name == column or bool(part.strip() and not repeats))
    return "\n\n".join(parts)


def _with_prompt(row: Row, turns: list[Any], has_reply: bool) -> list[Any]:
    """A prompt beside a chat repeats one of its turns, instructs it, or comes after it."""
    for name in filter(row.__contains__, PROMPTS):
        if not isinstance(text := row[name], str):
            continue
        del row[name]
        if _has(turns, text):
            continue
        roles = [*map(_role, turns)]
        if "user" not in roles or (has_reply and roles[-1] == "assistant"):
            turns = [*turns, _turn("user", text)]
        elif name == "instruction":
            turns = [_turn("system", text), *turns]
        else:
            raise InputError(
                f"a chat, and a prompt that is not in it: {name!r}; name the column to use with "
                "data.prompt_column"
            )
    return turns


def _history(row: Row) -> list[Any]:
    with malformed("history"):
        earlier = plain(row.pop("history", None)) or []
        if _is_chat(earlier):
            return list(earlier)
        if not all(isinstance(pair, list) for pair in earlier):
            raise TypeError
        return [x for q, a in earlier for x in (_turn("user", q), _turn("assistant", a))]


def _with_system(row: Row, turns: list[Any]) -> list[Any]:
    if not turns:
        return turns
    found = _take(row, *_SYSTEM).values()
    given = [text_of(x.get("parts", x) if isinstance(x, dict) else x) for x in found]
    if not given:
        return turns
    have = [turn for turn in turns if _role(turn) == "system"]
    return [*(_turn("system", x) for x in dict.fromkeys(given) if not _has(have, x)), *turns]


def _answered(row: Row, turns: list[Any], reply: Any, keep: bool) -> list[Any] | None:
    """`turns` with the reply of a column, or None if they have their own."""
    reply = [reply] if is_turn(reply) and "content" in reply else reply
    if _is_chat(reply):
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
        if isinstance(reply, list) and sum(isinstance(part, str) for part in reply) > 1:
            raise InputError("a list of replies to one prompt")
        turn = _turn("assistant", text_of(reply))
    except InputError as error:
        if keep or str(error) not in (NOT_WORDS, "a list of replies to one prompt"):
            raise
        turn = _turn("assistant", "")
    thought = next((key for key in REASONING if isinstance(row.get(key), str)), None)
    return [*turns, turn | ({"reasoning_content": row.pop(thought)} if thought else {})]


def _prefilled(sample: Sample) -> Sample:
    """A request with no response, whose last turn is the start of the reply that it asks for."""
    if sample.messages[-1]["role"] != "assistant":
        return sample
    messages = [*sample.messages, _turn("assistant", "")]
    return replace(sample, messages=messages, first_reply=len(messages) - 1, prefilled=True)
