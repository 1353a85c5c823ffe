"""The turns before a reply, from a record's chat, prompt, history and system prompt.

The functions here remove the fields that they use from the record.
"""

from typing import Any

from asyncdflash.data.formats.causes import FormatCause, malformed_as
from asyncdflash.data.formats.cells import (
    decode_chat_cell,
    decode_json_cell,
    is_hh_transcript,
    is_meant_as_list,
    refuse_record_as_prompt,
)
from asyncdflash.data.formats.columns import (
    CHAT_COLUMNS,
    PROMPT_COLUMNS,
    RecordFields,
    first_column,
    pop_fields,
)
from asyncdflash.data.formats.content import content_text, to_builtin
from asyncdflash.data.formats.fragments import refuse_mixed_turns
from asyncdflash.data.formats.placeholders import refuse_redacted
from asyncdflash.data.formats.raw_turns import make_turn, role_of, turns_contain
from asyncdflash.data.formats.roles import is_chat, is_turn
from asyncdflash.errors import UnusableRecord

_SYSTEM_COLUMNS = (
    "system",
    "system_prompt",
    "system_message",
    "instructions",
    "system_instruction",
    "systeminstruction",
)
# The columns that together make one prompt, in the order in which they are joined.
_PROMPT_PARTS = ("instruction", "prompt", "question", "problem", "query", "input", "context")


def find_chat_column(fields: RecordFields) -> str | None:
    """Return the column that holds a whole chat, or None.

    The name alone is not enough, since a column such as `messages` may hold a count.
    """
    for name in CHAT_COLUMNS:
        value = fields.get(name)
        if value and (is_hh_transcript(value) or is_meant_as_list(value)):
            return name
    return None


def pop_prompt_turns(
    fields: RecordFields, prompt_column: str | None, has_reply: bool
) -> list[Any] | None:
    """Remove a record's chat or prompt, and return it as turns, or None if it has neither.

    `prompt_column` is the column that `data.prompt_column` names, if the record has it.
    `has_reply` says that a column with a reply follows these turns.
    """
    if prompt_column is not None:
        return _pop_configured_prompt(fields, prompt_column, has_reply)
    if chat_column := find_chat_column(fields):
        return _merge_prompt_columns(fields, _pop_chat(fields, chat_column), has_reply)
    if isinstance(decode_json_cell(fields.get("turns")), list):
        return _pop_user_turns(fields)
    # Without a reply, `text` is a raw text to train on, and no prompt.
    candidates = (*PROMPT_COLUMNS, "text") if has_reply else PROMPT_COLUMNS
    column = first_column(fields, *candidates)
    if column is None:
        return None
    if turns := _pop_if_turns(fields, column):
        return _merge_prompt_columns(fields, turns, has_reply)
    return _pop_text_prompt(fields, column, has_reply, joins_parts=True)


def prepend_system_prompts(fields: RecordFields, turns: list[Any]) -> list[Any]:
    """Remove a record's system prompt columns, and put any that `turns` lacks in front of them."""
    if not turns:
        return turns
    system_prompts = []
    for value in pop_fields(fields, *_SYSTEM_COLUMNS).values():
        content = value.get("parts", value) if isinstance(value, dict) else value  # Gemini's form
        system_prompts.append(content_text(content))
    if not system_prompts:
        return turns
    system_turns = [turn for turn in turns if role_of(turn) == "system"]
    missing = [
        make_turn("system", text)
        for text in dict.fromkeys(system_prompts)
        if not turns_contain(system_turns, text)
    ]
    return [*missing, *turns]


def _pop_configured_prompt(fields: RecordFields, column: str, has_reply: bool) -> list[Any]:
    """Remove the column that `data.prompt_column` names, and return its chat or text as turns."""
    if find_chat_column({column: fields[column]}):
        return _pop_chat(fields, column)
    if turns := _pop_if_turns(fields, column):
        return turns
    # An instruction or a question is incomplete without its input or context.
    joins_parts = column in ("instruction", "question")
    return _pop_text_prompt(fields, column, has_reply, joins_parts)


def _pop_chat(fields: RecordFields, column: str) -> list[Any]:
    """Remove a column that is meant to hold a chat, and return its turns. Broken JSON raises."""
    chat = decode_json_cell(decode_chat_cell(fields.pop(column)))
    turns = list(to_builtin(chat))
    refuse_mixed_turns(turns)
    return turns


def _pop_if_turns(fields: RecordFields, column: str) -> list[Any] | None:
    """Remove a prompt's column and return its turns, if it holds turns rather than text."""
    value = decode_chat_cell(fields[column])
    if not (is_chat(value) or is_turn(value)):
        return None
    del fields[column]
    return value if isinstance(value, list) else [value]


def _pop_user_turns(fields: RecordFields) -> list[Any]:
    """Remove the column `turns`, which is a chat or, as in MT-Bench, the user's texts alone.

    Each such text gets a blank reply, for the target to write.
    """
    items = decode_json_cell(fields.pop("turns"))
    if is_chat(items):
        return list(items)
    turns = []
    for text in items:
        turns += [make_turn("user", text), make_turn("assistant", "")]
    return turns


def _pop_text_prompt(
    fields: RecordFields, column: str, has_reply: bool, joins_parts: bool
) -> list[Any]:
    """Remove a prompt that is text, and return it as a user's turn after the record's `history`.

    With `joins_parts`, columns such as `input` and `context` become part of the prompt. Raises
    UnusableRecord if the text is really a whole record as JSON; `has_reply`, which says that the
    record has a reply column, makes that check more lenient.
    """
    prompt = fields[column]
    if isinstance(prompt, int | float):
        raise UnusableRecord(FormatCause.NUMBER_AS_PROMPT)
    if isinstance(prompt, list) and sum(isinstance(item, str) for item in prompt) > 1:
        raise UnusableRecord(FormatCause.SEVERAL_PROMPTS)
    if joins_parts and column in _PROMPT_PARTS and isinstance(prompt, str):
        refuse_redacted(prompt)
        text = _pop_joined_parts(fields, column)
    else:
        text = content_text(fields.pop(column))
    refuse_record_as_prompt(text, has_reply)
    return [*_pop_history(fields), make_turn("user", text)]


def _pop_joined_parts(fields: RecordFields, main_column: str) -> str:
    """Remove a prompt's parts, such as `instruction` and `input`, and join them by blank lines.

    The text of `main_column` is always kept. Other parts are left out if empty or repeated.
    """
    main_text = fields[main_column]
    parts: list[str] = []
    for name in _PROMPT_PARTS:
        value = fields.get(name)
        if isinstance(value, list) and all(isinstance(item, str) for item in value):
            value = "\n\n".join(value)
        if not isinstance(value, str | int | float):
            continue
        del fields[name]
        text = content_text(value)
        # A column named `prompt` is often the other parts, put together.
        is_repeat = text.strip() in main_text if main_column == "prompt" else text in parts
        if name == main_column or (text.strip() and not is_repeat):
            parts.append(text)
    return "\n\n".join(parts)


def _merge_prompt_columns(fields: RecordFields, turns: list[Any], has_reply: bool) -> list[Any]:
    """Remove the text prompts that a record has beside its chat, and add those that are new to it.

    A new prompt becomes the last user turn if the chat has no user turn, or if a reply column
    (`has_reply`) would follow an assistant turn. Otherwise an `instruction` becomes the system
    prompt, and any other raises UnusableRecord.
    """
    for name in PROMPT_COLUMNS:
        if not isinstance(fields.get(name), str):
            continue
        text = fields.pop(name)
        if turns_contain(turns, text):
            continue
        roles = [role_of(turn) for turn in turns]
        if "user" not in roles or (has_reply and roles[-1] == "assistant"):
            turns = [*turns, make_turn("user", text)]
        elif name == "instruction":
            turns = [make_turn("system", text), *turns]
        else:
            details = f"{name!r}; name the column to use with data.prompt_column"
            raise UnusableRecord(FormatCause.PROMPT_OUTSIDE_CHAT, details)
    return turns


def _pop_history(fields: RecordFields) -> list[Any]:
    """Remove the column `history`, of turns or [question, answer] pairs, and return its turns."""
    if not is_meant_as_list(fields.get("history")):
        return []
    with malformed_as(FormatCause.MALFORMED_HISTORY):
        history = to_builtin(decode_json_cell(fields.pop("history")))
        if is_chat(history):
            return list(history)
        if not all(isinstance(pair, list) for pair in history):
            raise UnusableRecord(FormatCause.MALFORMED_HISTORY)
        turns = []
        for question, answer in history:
            turns += [make_turn("user", question), make_turn("assistant", answer)]
        return turns
