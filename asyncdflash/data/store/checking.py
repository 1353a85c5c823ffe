"""Checking one record: making it a Sample, and tokenising it or its first prompt."""

import json
from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple

from asyncdflash.config.settings import Settings
from asyncdflash.data.chat.causes import ChatCause
from asyncdflash.data.chat.dialogue import Dialogue
from asyncdflash.data.chat.encoder import ChatEncoder
from asyncdflash.data.chat.pretemplated import split_if_templated
from asyncdflash.data.formats.causes import FormatCause
from asyncdflash.data.formats.columns import RecordFields
from asyncdflash.data.formats.grouping import configured_columns
from asyncdflash.data.formats.messages import is_blank, is_trained_reply
from asyncdflash.data.formats.sample import Sample
from asyncdflash.data.formats.shapes import has_chat_turns, to_sample
from asyncdflash.data.store.journal import provenance
from asyncdflash.data.store.replies_as_data import is_replies_line, sample_of_line
from asyncdflash.data.store.tokens import Tokens, short_hash
from asyncdflash.errors import UnusableRecord

# The most causes, keys, columns or places that are remembered, to bound the memory for odd data.
MAX_NAMES = 200

_SAMPLE_DEFAULTS = vars(Sample())


class UsableRecord(NamedTuple):
    """A record that passed the check."""

    sample: Sample
    # The sample as a line of records.jsonl.
    line: bytes
    source: str
    # Whether it was taken over from `continue_from`.
    is_carried: bool
    # The record's keys that nothing was taken from.
    ignored_keys: tuple[str, ...]
    # The model that wrote its replies, if that is known not to be the target.
    other_author: str

    # If its replies are kept: their tokens, and whether the length limit cut any.
    sequences: tuple[Tokens, ...] = ()
    is_cut: bool = False

    # If its replies are to be regenerated: its `conversation_id`, the length of its first prompt,
    # and the number of turns that will be trained.
    conversation_id: int = 0
    prompt_length: int = 0
    turn_count: int = 0


class Rejection(NamedTuple):
    """Why a record cannot be used, in a form by which equal failures are counted together."""

    cause: StrEnum
    details: str = ""


class RecordChecker:
    """The check of single records, which threads may share.

    `replies` is "keep", "regenerate" or "auto", as in data.replies.
    """

    def __init__(self, settings: Settings, chat: ChatEncoder, replies: str) -> None:
        # The columns that the settings name and, only if they name any, those seen in records.
        self._named_columns = configured_columns(settings.data)
        self.seen_columns: dict[str, None] = {}
        self._settings = settings
        self._chat = chat
        self._replies = replies

    def check(
        self, row: RecordFields | Sample | UnusableRecord, source: str
    ) -> UsableRecord | Rejection:
        """Check a file's row, an earlier run's sample, or a reader's error for a row."""
        if isinstance(row, UnusableRecord):
            return Rejection(row.cause, row.details)
        try:
            return self._to_usable(row, source)
        except UnusableRecord as error:
            return Rejection(error.cause, error.details)
        except UnicodeEncodeError:
            return Rejection(ChatCause.NOT_UTF8)
        except RecursionError:
            return Rejection(FormatCause.TOO_DEEP)

    @cached_property
    def _provenance(self) -> dict[str, Any]:
        return provenance(self._settings, self._chat, replies=True)

    def _to_usable(self, row: RecordFields | Sample, source: str) -> UsableRecord:
        """Tokenise a record if its replies are kept, or else make sure that it gives a prompt."""
        ignored_keys: tuple[str, ...] = ()
        other_author = ""
        if isinstance(row, Sample):
            sample = row
        else:
            self._note_columns(row)
            if is_replies_line(row):
                end_ids = self._chat.vocabulary.end_ids
                sample, other_author = sample_of_line(row, self._provenance, end_ids)
            else:
                sample, ignored_keys = self._sample_of_row(row)
        record = UsableRecord(
            sample=sample,
            line=_as_json_line(sample),
            source=source,
            is_carried=isinstance(row, Sample),
            ignored_keys=ignored_keys,
            other_author=other_author,
        )

        if self._replies == "keep" or (self._replies == "auto" and sample.served):
            if not (sample.served or _has_reply(sample)):
                raise UnusableRecord(ChatCause.NO_REPLY_TO_KEEP)
            sequences, is_cut = self._chat.tokens_and_cut(sample)
            ignored_keys += self._chat.unrendered_keys(sample)
            return record._replace(
                sequences=tuple(sequences), is_cut=is_cut, ignored_keys=ignored_keys
            )
        dialogue = Dialogue(self._chat, sample)
        return record._replace(
            conversation_id=conversation_id(sample),
            prompt_length=len(dialogue.prompt or ()),
            turn_count=len(dialogue.turns) + dialogue.turns_left,
        )

    def _note_columns(self, row: RecordFields) -> None:
        """Remember a row's columns, so that a misspelt column in the settings can be reported."""
        if self._named_columns:
            has_room = len(self.seen_columns) < MAX_NAMES
            names = row if has_room else self._named_columns.intersection(row)
            self.seen_columns.update(dict.fromkeys(names))

    def _sample_of_row(self, row: RecordFields) -> tuple[Sample, tuple[str, ...]]:
        """Make a row a Sample, and return it with the row's keys that nothing was taken from."""
        data_settings = self._settings.data
        lacks_template = not self._chat.template.exists and has_chat_turns(row, data_settings)
        # This removes from the row the keys that it uses.
        sample = to_sample(row, data_settings, keep_replies=self._replies == "keep")
        # A user's turn alone is a plain prompt, as in held-out.jsonl, and needs no template.
        if lacks_template and len(sample.messages) > 1:
            raise UnusableRecord(ChatCause.NO_TEMPLATE)
        ignored_keys = tuple(key for key, value in row.items() if value != "")
        return split_if_templated(self._chat, sample), ignored_keys


def conversation_id(sample: Sample) -> int:
    """Hash all that a sample's regenerated replies depend on, and not the replies they replace.

    Stored replies are found by this id, so for one and the same prompt it must never change.
    """
    messages = sample.messages
    context = []
    for index, message in enumerate(messages):
        has_tool_result = index + 1 < len(messages) and messages[index + 1]["role"] == "tool"
        is_regenerated = (
            is_trained_reply(message) and index >= sample.first_reply and not has_tool_result
        )
        if not is_regenerated:
            context.append(message)
    other_facts: list[Any] = [] if messages else [sample.text, sample.tokens]
    if sample.text and sample.prompt_ids and not sample.text[0]:
        other_facts.append(sample.prompt_ids)
    if sample.prefilled:
        other_facts.append("prefilled")
    facts = [context, sample.tools, sample.template_args, other_facts]
    return short_hash(json.dumps(facts, default=str).encode())


def _has_reply(sample: Sample) -> bool:
    """Return whether a sample is pre-tokenised, or has any reply text to train on."""
    if sample.tokens or any(sample.text[1::2]):
        return True
    messages = sample.messages[sample.first_reply :]
    return any(is_trained_reply(message) and not is_blank(message) for message in messages)


def _as_json_line(sample: Sample) -> bytes:
    """Encode the fields of a sample that differ from their defaults, as a line of JSON."""
    fields = {
        name: value for name, value in vars(sample).items() if value != _SAMPLE_DEFAULTS[name]
    }
    return json.dumps(fields, ensure_ascii=False, default=str).encode() + b"\n"
