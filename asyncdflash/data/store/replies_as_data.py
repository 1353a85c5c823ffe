"""Reading a run's replies.jsonl when it is given as data.path."""

from collections.abc import Container
from dataclasses import replace
from enum import StrEnum
from typing import Any

from asyncdflash.data.chat.causes import ChatCause
from asyncdflash.data.formats.image_files import ImageReader
from asyncdflash.data.formats.sample import Sample, read_with_images
from asyncdflash.errors import UnusableRecord
from asyncdflash.storage.migrations.replies import READABLE_FORMATS, forks_of, migrate_line
from asyncdflash.target.identity import is_same_model

_MAX_AUTHOR_CHARACTERS = 200


class LineCause(StrEnum):
    """Why a line of replies.jsonl cannot be used as data."""

    NEWER_FORMAT = "replies in the format of a newer version of asyncdflash"
    MALFORMED = "a malformed line of replies.jsonl"


def is_replies_line(row: dict[str, Any]) -> bool:
    return "made_with" in row and "samples" in row


def sample_of_line(
    line: dict[str, Any], current: dict[str, Any], end_ids: Container[int], images: ImageReader
) -> tuple[Sample, str]:
    """Turn a line of replies.jsonl into a Sample. `current` is this run's `provenance`.

    The line's token ids are used only if its tokenizer is this run's, and its text otherwise.
    `end_ids` are the tokens that end a reply, by which an old line is known to have been cut.

    Returns:
        The sample, and the name of the model that wrote it, or "" if that is this run's target.
    """
    try:
        if line["version"] not in READABLE_FORMATS:
            raise UnusableRecord(LineCause.NEWER_FORMAT)
        made_with = dict(line["made_with"])
        if "messages" in line:
            options = (line["tools"], line["chat_template_kwargs"], None)
            sample = read_with_images(
                lambda fields: Sample.of_marked_turns(fields["messages"], *options),
                {"messages": line["messages"]},
                images,
            )
        else:
            sample = Sample(images=tuple(map(images.read, line.get("images", ()))))
        is_cut = "cut" in line
        if made_with["tokenizer"] == current["tokenizer"]:
            tokens = [
                Sample.from_tokens(sequence["input_ids"], sequence["loss_mask"]).tokens[0]
                for sequence in line["samples"]
            ]
            forks = forks_of(line)
            sample = replace(
                sample,
                tokens=tokens,
                forks=forks if any(forks) else (),
                served=is_same_model(made_with, current),
            )
            is_cut |= any(token not in end_ids for token in migrate_line(line)["final_tokens"])
        elif not sample.messages:
            raise UnusableRecord(ChatCause.OTHER_TOKENIZER)
    except UnusableRecord:
        raise
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UnusableRecord(LineCause.MALFORMED) from error
    author = "" if sample.served else str(made_with.get("target.model"))[:_MAX_AUTHOR_CHARACTERS]
    return replace(sample, finished=not is_cut), author
