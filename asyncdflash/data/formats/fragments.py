"""Refusing records that look like a text or a prompt, but are a single turn or a log's line."""

import re
from collections.abc import Iterable
from typing import Any

from asyncdflash.data.formats.causes import FormatCause
from asyncdflash.data.formats.cells import decode_chat_cell
from asyncdflash.data.formats.columns import PROMPT_COLUMNS, RecordFields, normalize_fields
from asyncdflash.data.formats.logs import is_access_log_entry
from asyncdflash.data.formats.roles import is_chat, is_role
from asyncdflash.data.io.causes import ReadCause
from asyncdflash.data.io.log_lines import LOG_LEVELS, is_log_line
from asyncdflash.errors import UnusableRecord

_SPEAKER_COLUMN = re.compile(
    r"(?:\w+[_. ])?(?:role|from|speaker|sender|author|actor|participant|who|type)"
)
_SPEAKER_FLAG_COLUMN = re.compile(r"(?:is|from)_?(?:user|bot|assistant|agent|ai)")
_OTHER_SPEAKERS = ("customer", "agent", "client", "prompter", "operator", "chatbot", "llm")
_CONVERSATION_ID_COLUMN = re.compile(
    r"(?:conversation|conv|dialog|dialogue|chat|thread|session|message_tree)[_ ]?id"
)
_TURN_NUMBER_COLUMN = re.compile(
    r"(?:turn|utterance|message|parent)(?:[_ ]?(?:id|idx|index|number))?"
)


def refuse_fragment(
    fields: RecordFields, prompt_column: str | None, custom_roles: Iterable[str]
) -> None:
    """Raise UnusableRecord if a record without a chat or a reply is a single turn or a log's line.

    `prompt_column` is the column that `data.prompt_column` names, if the record has it.
    `custom_roles` are the speakers' names in `data.roles`.
    """
    usual_prompts = {name for name in PROMPT_COLUMNS if name in fields}
    # A usual prompt column proves a real record, except `query`, which an access log has too.
    if prompt_column is None and usual_prompts - {"query"}:
        return
    text = fields.get(prompt_column or "text")
    if "turns" in fields or is_chat(decode_chat_cell(text)):
        return
    if not usual_prompts and _is_single_turn(fields, custom_roles):
        raise UnusableRecord(FormatCause.ONE_TURN)
    if prompt_column is None and is_access_log_entry(fields):
        raise UnusableRecord(FormatCause.ACCESS_LOG_ENTRY)
    if not isinstance(text, str) or prompt_column in PROMPT_COLUMNS:
        return
    reads_as_log_line = "\n" not in text.strip() and is_log_line(text)
    if reads_as_log_line or (prompt_column is None and _has_log_level(fields)):
        raise UnusableRecord(ReadCause.LOG_LINE)


def refuse_mixed_turns(turns: list[Any]) -> None:
    """Raise UnusableRecord if the turns of a list carry the ids of different conversations."""
    first_ids: dict[str, str] = {}
    for turn in turns:
        if not isinstance(turn, dict):
            continue
        for name, value in normalize_fields(turn).items():
            if _CONVERSATION_ID_COLUMN.fullmatch(name):
                first_id = first_ids.setdefault(name, str(value))
                if str(value) != first_id:
                    raise UnusableRecord(FormatCause.MIXED_TURNS)


def _is_single_turn(fields: RecordFields, custom_roles: Iterable[str]) -> bool:
    """Tell whether a record is one turn of a chat: it names a speaker, or its place in the chat."""
    if "speaker" in fields or fields.get("name") in ("user", "assistant"):
        return True
    if any(_SPEAKER_FLAG_COLUMN.fullmatch(name) for name in fields):
        return True
    # A column such as `author` may also say who wrote a text, so its value must be a role.
    speakers = [
        str(value).strip().lower()
        for name, value in fields.items()
        if _SPEAKER_COLUMN.fullmatch(name)
    ]
    further_roles = {*_OTHER_SPEAKERS, *(name.strip().lower() for name in custom_roles)}
    if any(is_role(speaker) or speaker in further_roles for speaker in speakers):
        return True
    has_conversation_id = any(_CONVERSATION_ID_COLUMN.fullmatch(name) for name in fields)
    has_turn_number = any(_TURN_NUMBER_COLUMN.fullmatch(name) for name in fields)
    return has_conversation_id and (bool(speakers) or has_turn_number)


def _has_log_level(fields: RecordFields) -> bool:
    """Tell whether a record's `level` is a logger's, such as "INFO", and not a grade like "B2"."""
    levels = (str(fields.get(name)).upper() for name in ("level", "levelname", "lvl"))
    return any(re.fullmatch(LOG_LEVELS, level) for level in levels)
