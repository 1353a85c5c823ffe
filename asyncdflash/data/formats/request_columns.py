"""The fields of a request, where a record has them among its own columns or nested in one."""

from typing import Any

from asyncdflash.data.formats.cells import decode_chat_cell, decode_json_cell, is_meant_as_list
from asyncdflash.data.formats.columns import (
    PROMPT_COLUMNS,
    RecordFields,
    first_column,
    normalize_fields,
    pop_fields,
)
from asyncdflash.data.formats.media import refuse_media
from asyncdflash.data.formats.prompt_columns import find_chat_column

_TEMPLATE_OPTIONS = ("chat_template_kwargs", "reasoning_effort", "enable_thinking")
_PREFILL_OPTIONS = ("continue_final_message", "add_generation_prompt")


def flatten_nested_request(fields: RecordFields, prompt_column: str | None) -> str | None:
    """Move the fields of a request in the prompt's column, and of `extra_body`, up into `fields`.

    `prompt_column` is the column that `data.prompt_column` names, if the record has it. Returns
    the column to read the prompt from afterwards: "messages" if a request was flattened.
    """
    column = prompt_column
    if column is None and find_chat_column(fields) is None:
        column = first_column(fields, *PROMPT_COLUMNS)
    request = decode_chat_cell(fields[column]) if column else None
    if column and isinstance(request, dict) and "messages" in request:
        del fields[column]
        for name, value in normalize_fields(request).items():
            fields.setdefault(name, value)
        fields["messages"] = request["messages"]
        refuse_media(fields)
        prompt_column = "messages"
    if isinstance(fields.get("extra_body"), dict):
        fields.update(normalize_fields(fields.pop("extra_body")))
        refuse_media(fields)
    return prompt_column


def pop_request_options(fields: RecordFields) -> RecordFields:
    """Remove and return a record's tools, and its options for the template and for prefilling.

    A column that has such a name but another type, such as `"tools": "a map"`, stays.
    """
    options = pop_fields(fields, *_TEMPLATE_OPTIONS, *_PREFILL_OPTIONS)
    tools = decode_json_cell(fields.get("tools"))
    if isinstance(tools, dict) or is_meant_as_list(tools):
        options["tools"] = tools
        del fields["tools"]
    elif _is_list_of_schemas(fields.get("functions")):
        options["functions"] = fields.pop("functions")
    # As text, these two columns are a reply's reasoning.
    for name in ("reasoning", "thinking"):
        if isinstance(fields.get(name), dict):
            options[name] = fields.pop(name)
    return options


def _is_list_of_schemas(value: Any) -> bool:
    """Tell whether a value is a list of named objects, as the schemas of tools are."""
    if not isinstance(value, list):
        return False
    return all(isinstance(item, dict) and "name" in item for item in value)
