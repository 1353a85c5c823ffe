"""From the fields of a record to a Sample, by the record's shape. Each record is judged alone.

A record is read if it has all the fields of a known shape, each of the right type. Any other
raises UnusableRecord. The fields that are used are removed from the record, so that those left
can be reported as ignored.
"""

from dataclasses import replace
from functools import partial
from typing import Any

from asyncdflash.config.settings import DataSettings
from asyncdflash.data.formats import logs, requests
from asyncdflash.data.formats.causes import FormatCause, malformed_as
from asyncdflash.data.formats.cells import (
    decode_chat_cell,
    decode_json_cell,
    refuse_record_as_prompt,
)
from asyncdflash.data.formats.columns import (
    CHAT_COLUMNS,
    CHOICE_INDEX,
    KNOWN_COLUMNS,
    LOGGED_REQUEST,
    LOGGED_RESPONSE,
    PROMPT_COLUMNS,
    REPLY_COLUMNS,
    RecordFields,
    configured_column,
    first_column,
    normalize_fields,
    pop_fields,
    quote_names,
)
from asyncdflash.data.formats.content import to_builtin
from asyncdflash.data.formats.fragments import refuse_fragment
from asyncdflash.data.formats.image_files import ImageReader
from asyncdflash.data.formats.media import refuse_media
from asyncdflash.data.formats.placeholders import (
    is_error_message,
    refuse_redacted,
    refuse_redacted_prompt,
)
from asyncdflash.data.formats.prompt_columns import (
    find_chat_column,
    pop_prompt_turns,
    prepend_system_prompts,
)
from asyncdflash.data.formats.raw_turns import make_turn
from asyncdflash.data.formats.reply_columns import (
    append_reply,
    blank_placeholder_replies,
    pop_is_finished,
)
from asyncdflash.data.formats.request_columns import flatten_nested_request, pop_request_options
from asyncdflash.data.formats.responses import is_response, read_reply
from asyncdflash.data.formats.roles import is_chat
from asyncdflash.data.formats.sample import Sample, read_with_images
from asyncdflash.errors import UnusableRecord

_IGNORED_LABEL = -100  # PyTorch's `ignore_index`.
# What a response has beside its reply, where a log has put both among the request's fields.
_RESPONSE_METADATA = ("object", "status", "usage", "timings", "prompt_token_ids")


def to_sample(
    fields: RecordFields,
    settings: DataSettings,
    keep_replies: bool,
    images: ImageReader | None = None,
) -> Sample:
    """Make a sample of one conversation's fields, removing those that it uses.

    `keep_replies` says that replies are trained as they are. Otherwise the target will rewrite
    them, so an unusable reply's text is blanked instead of raising UnusableRecord. A failed or
    aborted request, or a server's response that is unusable, raises either way. Without a reader
    of `images`, only those within the record are read.
    """
    read = partial(_from_text, settings=settings, keep_replies=keep_replies)
    return read_with_images(read, fields, images or ImageReader())


def _from_text(fields: RecordFields, settings: DataSettings, keep_replies: bool) -> Sample:
    """Do as `to_sample`, for a record in which any image is a mark already."""
    choice_index = fields.pop(CHOICE_INDEX, 0)
    refuse_media(fields)
    if _is_tokenized(fields, settings):
        return _from_tokens(fields)
    with malformed_as(FormatCause.MALFORMED_MESSAGES):
        if LOGGED_REQUEST in fields:
            return _from_log_entry(fields, settings, keep_replies, choice_index)
        return _from_columns(fields, settings, keep_replies, choice_index)


def has_chat_turns(fields: RecordFields, settings: DataSettings) -> bool:
    """Tell whether a record has chat turns, which need a chat template, and not a plain prompt."""
    configured = (
        configured_column(fields, settings.prompt_column),
        configured_column(fields, settings.reply_column),
    )
    for name in fields.keys() & {*KNOWN_COLUMNS, *configured, LOGGED_REQUEST}:
        value = decode_chat_cell(fields[name])
        # A request has its chat one level down.
        candidates = value.values() if isinstance(value, dict) else [value]
        if any(is_chat(candidate) for candidate in candidates):
            return True
    return False


def _is_tokenized(fields: RecordFields, settings: DataSettings) -> bool:
    """Tell whether to read a record's `input_ids`: they have a mask, or there is nothing else."""
    if "input_ids" not in fields or configured_column(fields, settings.prompt_column) is not None:
        return False
    if "loss_mask" in fields or "labels" in fields:
        return True
    return fields.keys().isdisjoint({*CHAT_COLUMNS, *PROMPT_COLUMNS, "text", LOGGED_REQUEST})


def _from_tokens(fields: RecordFields) -> Sample:
    """Make a sample of a record's `input_ids`, and its `loss_mask` or `labels`."""
    if "loss_mask" in fields:
        loss_mask = fields.pop("loss_mask")
    elif "labels" in fields:
        with malformed_as(FormatCause.MALFORMED_LABELS):
            labels = to_builtin(fields.pop("labels"))
            loss_mask = [int(label != _IGNORED_LABEL) for label in labels]
    else:
        raise UnusableRecord(FormatCause.NO_LOSS_MASK)
    return Sample.from_tokens(fields.pop("input_ids"), loss_mask)


def _from_log_entry(
    entry: RecordFields, settings: DataSettings, keep_replies: bool, choice_index: int
) -> Sample:
    """Make a sample of a logged request: with its response, with `data.reply_column`, or alone.

    `choice_index` selects one of the response's choices. `keep_replies` is as in `to_sample`.
    """
    logs.refuse_failed_entry(entry)
    request = entry.pop(LOGGED_REQUEST)
    if LOGGED_RESPONSE in entry:
        response = entry.pop(LOGGED_RESPONSE)
        return Sample.from_completion(request, response, choice=choice_index, roles=settings.roles)
    # Without a response, the request's fields are read as if they were a record's columns.
    request_fields = normalize_fields(requests.request_body(request))
    refuse_media(request_fields)
    if reply_column := configured_column(entry, settings.reply_column):
        request_fields[reply_column] = entry.pop(reply_column)
    sample = _from_columns(request_fields, settings, keep_replies, choice_index)
    entry.update(request_fields)  # What is left of them is reported as ignored.
    return sample


def _from_columns(
    fields: RecordFields, settings: DataSettings, keep_replies: bool, choice_index: int
) -> Sample:
    """Make a sample of a chat, a prompt with or without a reply, a raw text, or a flat log entry.

    `choice_index` selects a choice if the reply is a server's response. `keep_replies` is as in
    `to_sample`.
    """
    prompt_column = configured_column(fields, settings.prompt_column)
    prompt_column = flatten_nested_request(fields, prompt_column)
    column_names = list(fields)
    reply_column = _gather_reply_column(fields, settings)
    reply = decode_chat_cell(fields[reply_column]) if reply_column else None

    if reply_column and is_response(reply):
        if logs.has_failed_status(fields):
            raise logs.failed_status_error()
        del fields[reply_column]
        return _from_flat_log_entry(fields, prompt_column, reply, settings, choice_index)

    # Only this key is trusted here: a dataset may have its own `conversation` or `context`.
    if fields.get("previous_response_id"):
        requests.refuse_server_side_history(fields)
    if reply_column is None and find_chat_column(fields) is None:
        refuse_fragment(fields, prompt_column, custom_roles=settings.roles)
    if reply_column is not None and _is_failed_exchange(fields, reply):
        raise logs.failed_status_error()

    turns = pop_prompt_turns(fields, prompt_column, has_reply=reply_column is not None)
    if turns is None and isinstance(fields.get("text"), str):
        return _from_raw_text(fields.pop("text"))
    # A reply's column may hold the whole chat, as `chosen` does.
    if turns is None and not is_chat(reply):
        raise _unknown_shape_error(fields, column_names)
    turns = prepend_system_prompts(fields, turns or [])
    if reply_column and (answered_turns := append_reply(fields, turns, reply, keep_replies)):
        del fields[reply_column]
        turns = prepend_system_prompts(fields, answered_turns)
    return _from_turns(turns, fields, settings, keep_replies)


def _from_turns(
    turns: list[Any], fields: RecordFields, settings: DataSettings, keep_replies: bool
) -> Sample:
    """Make a sample of a record's turns, with the tools, options and finish reason in `fields`."""
    options = pop_request_options(fields)
    tools = requests.request_tools(options)
    template_args = requests.request_template_args(options)
    sample = Sample.of_marked_turns(turns, tools, template_args, settings.roles)
    refuse_redacted_prompt(sample.messages)
    sample = blank_placeholder_replies(sample, keep_replies)
    if not pop_is_finished(fields, last_turn=turns[-1]):
        sample = replace(sample, finished=False)
    if options.get("continue_final_message") and sample.messages[-1]["role"] == "assistant":
        # The last turn is only the start of the reply, whose rest the target is to write.
        messages = [*sample.messages, make_turn("assistant", "")]
        sample = replace(sample, messages=messages, first_reply=len(messages) - 1, prefilled=True)
    return sample


def _from_raw_text(text: str) -> Sample:
    """Make a sample that trains on a whole text, with no prompt and no chat template.

    Raises UnusableRecord if the text is a redaction mark, or a whole record serialised as JSON.
    """
    refuse_redacted(text)
    refuse_record_as_prompt(text, has_reply=False)
    return Sample(text=("", text))


def _from_flat_log_entry(
    fields: RecordFields,
    prompt_column: str | None,
    response: Any,
    settings: DataSettings,
    choice_index: int,
) -> Sample:
    """Make a sample of a `response` and its request, whose fields are the record's own columns.

    `prompt_column` is the column to read the prompt from, or None to look under the usual names.
    """
    requests.refuse_server_side_history(fields)
    has_plain_prompt = "prompt" in fields and not is_chat(decode_chat_cell(fields["prompt"]))
    if has_plain_prompt and (fields.get("raw") or read_reply(response, choice_index).is_raw):
        request = pop_fields(fields, "prompt", *requests.GENERATION_OPTION_KEYS)
        return Sample.from_completion(request, response, choice=choice_index)
    turns = pop_prompt_turns(fields, prompt_column, has_reply=True)
    if not turns:
        raise UnusableRecord(FormatCause.RESPONSE_WITHOUT_REQUEST)
    request = {"messages": prepend_system_prompts(fields, turns)}
    request |= pop_request_options(fields)
    request |= pop_fields(fields, "think", *requests.GENERATION_OPTION_KEYS)
    return Sample.from_completion(request, response, choice=choice_index, roles=settings.roles)


def _gather_reply_column(fields: RecordFields, settings: DataSettings) -> str | None:
    """Return the column that holds the reply, or None if the record has no reply.

    If the fields of a server's response lie among the record's, they are first gathered into one.
    """
    column = configured_column(fields, settings.reply_column)
    column = column or first_column(fields, *REPLY_COLUMNS)
    if column is None and "choices" in fields and is_response(fields):
        fields["response"] = pop_fields(fields, "choices", *_RESPONSE_METADATA)
        return "response"
    if column == "output" and fields.get("object") == "response":  # The Responses API
        fields["output"] = pop_fields(fields, "output", *_RESPONSE_METADATA)
    return column


def _is_failed_exchange(fields: RecordFields, reply: Any) -> bool:
    """Tell whether a record whose reply is not a response has the status of a failed request.

    A dataset may have an ordinary column named `status`. So the record must also look like a
    request to a model, or its reply like an error message.
    """
    if not logs.has_failed_status(fields):
        return False
    if find_chat_column(fields) or ("model" in fields and "response" in fields):
        return True
    prompt_column = first_column(fields, *PROMPT_COLUMNS)
    prompt = str(fields[prompt_column]) if prompt_column else ""
    return isinstance(reply, str) and is_error_message(reply, prompt, status_says_failed=True)


def _unknown_shape_error(fields: RecordFields, column_names: list[str]) -> UnusableRecord:
    """Return the error for a record that has no prompt, under the cause that describes it best.

    `column_names` are the record's columns before any were removed, for the message to list.
    """
    has_response = any(is_response(decode_json_cell(value)) for value in fields.values())
    known_columns = KNOWN_COLUMNS.intersection(fields)
    if has_response or is_response(fields):
        cause = FormatCause.RESPONSE_WITHOUT_REQUEST
    elif logs.is_access_log_entry(fields):
        return UnusableRecord(FormatCause.ACCESS_LOG_ENTRY)
    elif known_columns and known_columns.issubset(REPLY_COLUMNS):
        cause = FormatCause.REPLY_WITHOUT_PROMPT
    else:
        cause = FormatCause.UNKNOWN_SHAPE
    details = (
        f"its columns are {quote_names(column_names)}; name the columns with "
        "data.prompt_column and data.reply_column"
    )
    return UnusableRecord(cause, details)
