"""Completing prepared data of format 1 or 3, from its records and its run's settings.

`storage.migrations.prepared` does all that needs neither. Those formats knew a conversation by its
`opening_key` alone. Such a folder is never rewritten, so that its run resumes on the same samples.
"""

import json
import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from asyncdflash.config.saved import read_saved
from asyncdflash.config.settings import TargetSettings
from asyncdflash.data.chat.encoder import ChatEncoder
from asyncdflash.data.chat.prompt import EvalPrompt
from asyncdflash.data.formats.sample import Sample
from asyncdflash.data.split.questions import Question, opening_key, questions_of
from asyncdflash.data.split.records import RecordQuestions
from asyncdflash.data.store.prepared import (
    DataFile,
    Index,
    Legacy,
    Manifest,
    read_manifest,
)
from asyncdflash.data.store.records_file import read_samples
from asyncdflash.storage.run_dir import RunDir
from asyncdflash.target.identity import identity


def read_split(
    folder: Path, manifest: Manifest, chat: ChatEncoder | None
) -> tuple[list[EvalPrompt], Index]:
    """Return the held-out prompts and the index of prepared data of any format, in today's form.

    For format 1 or 3, the keys of the questions are worked out from the records. Without `chat`,
    tokens are not read as text, and `Index.kept_cut` stays empty.
    """
    index = Index.load(folder)
    if not manifest.legacy:
        return manifest.held_out, index

    records = RecordQuestions(chat)
    opening_list = []
    for sample in read_samples(folder):
        records.add(sample)
        opening_list.append(opening_key(sample))
    openings = np.array(opening_list, np.int64)
    held_openings = _held_openings(manifest, manifest.legacy, openings)
    prompts = _prompts_with_keys(manifest, records, openings, held_openings, chat)
    held_keys = [key for prompt in prompts for key in prompt.keys]

    table = records.table
    if len(index.training):
        is_training = index.training
    elif manifest.eval_path:
        is_training = ~table.records_with(table.has_key_in(tuple(held_keys)) & ~table.in_opening)
    else:
        is_training = ~np.isin(openings, held_openings)
    for number in _other_held_out_records(openings, held_openings, is_training):
        held_keys += _first_answered_keys(records.questions(number))

    index = replace(
        index,
        training=is_training,
        trained_keys=table.trained_keys(is_training),
        held_keys=np.array(list(dict.fromkeys(held_keys)), np.int64),
    )
    if chat:  # These formats tell only how many samples were cut to the length limit.
        is_at_limit = index.kept_columns.lengths >= chat.max_length
        index = replace(index, kept_cut=is_at_limit * float(bool(manifest.census.cut)))
    return prompts, index


def read_run_manifest(run: RunDir) -> Manifest | None:
    """Read an earlier run's manifest, with its `target` and `data_files` whatever its format."""
    manifest = read_manifest(run.prepared_data)
    if manifest and manifest.target is None:
        target = TargetSettings(**read_saved(run.root)["target"])
        manifest = replace(manifest, target=identity(target))
    if manifest and manifest.legacy:
        manifest = replace(manifest, data_files=_data_files(run, manifest.legacy))
    return manifest


def data_path_fingerprints(manifest: Manifest, source_count: int) -> list[str] | None:
    """Return the `stat_fingerprint` that each source of data.path had when it was prepared.

    Format 1 does not say where those of eval.path begin, so there the present `source_count` of
    data.path is taken to be the old one.
    """
    if manifest.data_stamps and manifest.legacy and manifest.legacy.stamps_include_eval_path:
        return manifest.data_stamps[:source_count]
    return manifest.data_stamps


def _data_files(run: RunDir, legacy: Legacy) -> dict[str, DataFile]:
    """Describe the files that a run of format 1 or 3 read, from their "path size time" strings."""
    saved = read_saved(run.root)
    output = Path(saved["output"])
    read_with = {
        key: saved["data"].get(key) for key in ("prompt_column", "reply_column", "replies")
    }
    files = {}
    for name, stamp in legacy.stamps_by_name.items():
        if name.startswith("hub:"):
            continue
        absolute_path, _size, _modified = stamp.rsplit(" ", 2)
        is_relative = not (Path(name).is_absolute() or output.is_absolute())
        path_from_run = os.path.relpath(name, output) if is_relative else None
        files[name] = DataFile(absolute_path, path_from_run, stamp, read_with)
    return files


def _held_openings(manifest: Manifest, legacy: Legacy, openings: np.ndarray) -> list[int]:
    """Return the opening keys that the split held out, in the order of the manifest's prompts.

    Format 1 did not record them, so its choice is made again: the lowest keys that cover at most a
    tenth of the records, or else the rarest key. `openings` [records] has each `opening_key`.
    """
    if manifest.eval_path:
        return []
    if legacy.held_openings is not None:
        return legacy.held_openings
    keys, record_counts = np.unique(openings, return_counts=True)
    records_left = len(openings) // 10
    chosen: list[int] = []
    for key, record_count in zip(keys, record_counts, strict=True):
        if len(chosen) >= len(manifest.held_out) or not records_left:
            break
        if record_count <= records_left:
            chosen.append(int(key))
            records_left -= record_count
    return chosen or keys[np.argsort(record_counts, kind="stable")[:1]].tolist()


def _prompts_with_keys(
    manifest: Manifest,
    records: RecordQuestions,
    openings: np.ndarray,
    held_openings: list[int],
    chat: ChatEncoder | None,
) -> list[EvalPrompt]:
    """Give an old manifest's held-out prompts the hashes by which questions are matched today.

    A prompt's question is read from its conversation if that was stored, or else from the first
    record with its opening key, or else from its tokens. `openings` [records] has each record's
    `opening_key`, and `held_openings` those of the prompts, in order.
    """
    first_records = [int(np.argmax(openings == key)) for key in held_openings if key in openings]
    prompts = []
    for number, prompt in enumerate(manifest.held_out):
        if prompt.line:
            questions = questions_of(Sample(messages=json.loads(prompt.line)["messages"]), chat)
        elif number < len(first_records):
            questions = records.questions(first_records[number])
        else:
            questions = questions_of(Sample(tokens=[(prompt.ids, [0] * len(prompt.ids))]), chat)
        prompts.append(prompt._replace(keys=_first_answered_keys(questions)))
    return prompts


def _other_held_out_records(
    openings: np.ndarray, held_openings: list[int], is_training: np.ndarray
) -> list[int]:
    """Return the untrained records that ask a held-out prompt which the manifest does not list.

    Such a prompt is an earlier run's, or one of eval.path past eval.limit. Where all records with
    one opening key were left out, only the first asks it. `openings` and `is_training` are
    [records]: each `opening_key`, and a mask. `held_openings` are the keys of the listed prompts.
    """
    asks_prompt = np.isin(openings, openings[is_training])
    _, first_records = np.unique(openings, return_index=True)
    asks_prompt[first_records] = True
    asks_prompt &= ~is_training & ~np.isin(openings, held_openings)
    return list(np.flatnonzero(asks_prompt).tolist())


def _first_answered_keys(questions: list[Question]) -> tuple[int, ...]:
    first = next(question for question in questions if question.is_answered)
    return tuple(dict.fromkeys((first.text_key, first.context_key, first.exact_key)))
