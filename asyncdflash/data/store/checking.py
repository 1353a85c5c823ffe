"""Checking one record: making it a Sample, and tokenising it or its first prompt."""

import json
from collections.abc import Mapping
from enum import StrEnum
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

from asyncdflash.config.settings import Settings
from asyncdflash.data.chat.causes import ChatCause
from asyncdflash.data.chat.dialogue import DialogueShape, dialogue_shape, without_logged_facts
from asyncdflash.data.chat.encoder import ChatEncoder
from asyncdflash.data.chat.pretemplated import split_if_templated
from asyncdflash.data.formats.causes import FormatCause
from asyncdflash.data.formats.columns import LOGGED_REQUEST, RecordFields
from asyncdflash.data.formats.grouping import configured_columns
from asyncdflash.data.formats.image_files import ImageReader, Origins
from asyncdflash.data.formats.messages import has_tool_result, is_blank, is_trained_reply
from asyncdflash.data.formats.sample import Sample
from asyncdflash.data.formats.served_names import ServedNames, served_names
from asyncdflash.data.formats.shapes import has_chat_turns, to_sample
from asyncdflash.data.images.folder import ImageFolder
from asyncdflash.data.store.journal import provenance
from asyncdflash.data.store.notices import spells_target
from asyncdflash.data.store.records_file import json_line
from asyncdflash.data.store.replies_as_data import is_replies_line, sample_of_line
from asyncdflash.data.store.tokens import short_hash
from asyncdflash.data.store.tree import Tokens
from asyncdflash.errors import UnusableRecord

# The most causes, keys, columns or places that are remembered, to bound the memory for odd data.
MAX_NAMES = 200

_UNNAMED_MODEL = "which the log does not name"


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

    # The model names in it, if it is from a log.
    names: ServedNames = ServedNames()

    # If its replies are kept: their tokens, and whether the length limit cut any.
    tree: Tokens | None = None
    is_cut: bool = False

    # If its replies are to be regenerated: its `conversation_id`, and its size.
    conversation_id: int = 0
    shape: DialogueShape = DialogueShape()


class OtherModel(NamedTuple):
    """A record that is left out because it asked for this model, and not for data.served_model."""

    model: str


class Rejection(NamedTuple):
    """Why a record cannot be used, in a form by which equal failures are counted together."""

    cause: StrEnum
    details: str = ""
    # The model names in it, if it is a logged reply that cannot be tokenised.
    names: ServedNames | None = None


class RecordChecker:
    """The check of single records, which threads may share.

    `replies` is "keep", "regenerate" or "auto", as in data.replies. If the logs `mix_models`, a
    reply counts as the target's own only if its model has the target's name. An earlier run's
    copies, `earlier_images`, stand for the images that are gone from their paths or URLs.
    """

    def __init__(
        self,
        settings: Settings,
        chat: ChatEncoder,
        replies: str,
        mix_models: bool,
        earlier_images: ImageFolder | None,
    ) -> None:
        # The columns that the settings name and, only if they name any, those seen in records.
        self._named_columns = configured_columns(settings.data)
        self.seen_columns: dict[str, None] = {}
        self.image_origins = Origins()
        self._earlier_images = earlier_images or ImageFolder(None)
        self._image_reader = cache(self._make_image_reader)
        self._settings = settings
        self._chat = chat
        self._replies = replies
        self._mix_models = mix_models

    def check(
        self, row: RecordFields | Sample | UnusableRecord, source: str
    ) -> UsableRecord | Rejection | OtherModel:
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

    def _to_usable(
        self, row: RecordFields | Sample, source: str
    ) -> UsableRecord | Rejection | OtherModel:
        """Tokenise a record if its replies are kept, or else make sure that it gives a prompt."""
        ignored_keys: tuple[str, ...] = ()
        other_author = ""
        names = ServedNames()
        if isinstance(row, Sample):
            sample = row
        elif is_replies_line(row):
            self._note_columns(row)
            end_ids = self._chat.vocabulary.end_ids
            sample, other_author = sample_of_line(
                row, self._provenance, end_ids, self._image_reader(source)
            )
        else:
            self._note_columns(row)
            names = served_names(row)
            wanted = self._settings.data.served_model
            if wanted and names.author and wanted not in names:
                return OtherModel(names.author)
            is_logged = LOGGED_REQUEST in row
            sample, ignored_keys = self._sample_of_row(row, source)
            if not (is_logged or sample.served or wanted):
                names = ServedNames()  # A dataset's column `model`: its replies are not kept.
            if self._is_another_models(sample, names.author):
                other_author = names.author or _UNNAMED_MODEL
                sample = without_logged_facts(sample)
        sample = self._chat.with_checked_images(sample)
        record = UsableRecord(
            sample=sample,
            line=json_line(sample),
            source=source,
            is_carried=isinstance(row, Sample),
            ignored_keys=ignored_keys,
            other_author=other_author,
            names=names,
        )

        if self._replies == "keep" or (self._replies == "auto" and sample.served):
            if not (sample.served or _has_reply(sample)):
                raise UnusableRecord(ChatCause.NO_REPLY_TO_KEEP)
            try:
                tree, is_cut = self._chat.tree_and_cut(sample)
            except UnusableRecord as error:
                # The reply may be another model's, which is found out by the names.
                return Rejection(error.cause, error.details, names if sample.served else None)
            ignored_keys += self._chat.unrendered_keys(sample)
            return record._replace(tree=tree, is_cut=is_cut, ignored_keys=ignored_keys)
        shape = dialogue_shape(self._chat, sample)
        return record._replace(conversation_id=conversation_id(sample), shape=shape)

    def _is_another_models(self, sample: Sample, model: str) -> bool:
        """Return whether a logged reply may not count as the target's, given its model's name."""
        is_from_log = sample.served and (model or not sample.tokens)
        if not (self._mix_models and is_from_log) or model == self._settings.data.served_model:
            return False
        return not spells_target(self._settings, model)

    def _make_image_reader(self, source: str) -> ImageReader:
        """Return the reader of the images of a file's records, or of a Hub dataset's."""
        folders = [] if source.startswith("hub:") else [Path(source).parent]
        if image_folder := self._settings.data.image_folder:
            folders.insert(0, Path(image_folder))
        return ImageReader(
            folders=tuple(folders),
            hosts=tuple(self._settings.data.image_hosts),
            origins=self.image_origins,
            refusal=self._chat.image_refusal,
            earlier_copy=self._earlier_images.copy_from,
        )

    def _note_columns(self, row: RecordFields) -> None:
        """Remember a row's columns, so that a misspelt column in the settings can be reported."""
        if self._named_columns:
            has_room = len(self.seen_columns) < MAX_NAMES
            names = row if has_room else self._named_columns.intersection(row)
            self.seen_columns.update(dict.fromkeys(names))

    def _sample_of_row(self, row: RecordFields, source: str) -> tuple[Sample, tuple[str, ...]]:
        """Make a row a Sample, and return it with the row's keys that nothing was taken from."""
        data_settings = self._settings.data
        lacks_template = not self._chat.template.exists and has_chat_turns(row, data_settings)
        # This removes from the row the keys that it uses.
        sample = to_sample(row, data_settings, self._replies == "keep", self._image_reader(source))
        # A user's turn alone is a plain prompt, as in held-out.jsonl, and needs no template.
        if lacks_template and len(sample.messages) > 1:
            raise UnusableRecord(ChatCause.NO_TEMPLATE)
        ignored_keys = tuple(key for key, value in row.items() if value != "")
        return split_if_templated(self._chat, sample), ignored_keys


def conversation_id(sample: Sample, side_replies: Mapping[int, int] | None = None) -> int:
    """Hash all that a sample's regenerated replies depend on, and not the replies they replace.

    Stored replies are found by this id, so for one and the same prompt it must never change.
    """
    messages = sample.messages
    context = []
    for index, message in enumerate(messages):
        is_trained = is_trained_reply(message) and index >= sample.first_reply
        if not is_trained or has_tool_result(messages, index):
            context.append(message)
    other_facts: list[Any] = [] if messages else [sample.text, sample.tokens]
    if sample.text and sample.prompt_ids and not sample.text[0]:
        other_facts.append(sample.prompt_ids)
    if sample.prefilled:
        other_facts.append("prefilled")
    if side_replies:
        other_facts.append(sorted(side_replies.items()))
    facts = [context, sample.tools, sample.template_args, other_facts]
    return short_hash(json.dumps(facts, default=str).encode())


def _has_reply(sample: Sample) -> bool:
    """Return whether a sample is pre-tokenised, or has any reply text to train on."""
    if sample.tokens or any(sample.text[1::2]):
        return True
    messages = sample.messages[sample.first_reply :]
    return any(is_trained_reply(message) and not is_blank(message) for message in messages)
