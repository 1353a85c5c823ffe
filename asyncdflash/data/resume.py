"""A resumed run's data must be what it began with, whatever has become of the files since."""

import json
from collections.abc import Generator
from contextlib import closing, suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

from asyncdflash.data import prepared
from asyncdflash.data.chat import Chat
from asyncdflash.data.history import carried_records
from asyncdflash.data.intake import Intake
from asyncdflash.data.listing import contents, list_files, stamp
from asyncdflash.data.prepared import Manifest
from asyncdflash.data.split import History
from asyncdflash.errors import InputError
from asyncdflash.files import writing
from asyncdflash.settings import Settings


def changed_data(settings: Settings, manifest: Manifest) -> list[str]:
    """A notice, if data.path is not as it was when the manifest was made."""
    if manifest["files"] is None:  # It was rebuilt, and no longer says.
        return []
    with suppress(InputError, OSError):
        sources = list_files(settings, "data").sources
        stamps = json.loads(manifest["files"])[1:]
        # Those of eval.path follow, and may change.
        count = len(manifest["contents"]) if "contents" in manifest else len(sources)
        if stamps[:count] == [*map(stamp, sources)] and (
            "contents" in manifest or len(stamps) == count or eval_then(manifest)["path"]
        ):
            return []
        if manifest.get("contents") == contents(sources):
            return []
    return [
        f"data.path has changed since the run in {settings.output} began, and the run keeps to "
        "the data that it began with. To go on with the data as it is now, name this run as "
        "continue_from, with another output."
    ]


def repair(
    settings: Settings,
    chat: Chat,
    folder: Path,
    manifest: Manifest | None,
    own: list[tuple[str, Any]],
) -> Generator[int]:
    """Make the folder again from its own records or, failing those, from as much of each file."""
    if manifest:
        held = settings.eval.model_copy(update=eval_then(manifest))
        settings = settings.model_copy(update={"eval": held})
    intake = Intake(settings, chat, "data.path", settings.data.replies)
    advice = "restore the folder to resume, or choose another output"
    try:
        with writing(folder) as draft, closing(_rows(settings, intake, folder, manifest, own)) as x:
            made = yield from prepared.write(settings, chat, intake, x, draft, History.load(folder))
            if manifest and not _is_same(manifest, made):
                raise InputError("the data has changed since the run began")
            split = json.dumps([settings.eval.path, settings.eval.limit])
            kept = manifest or made | {"recipe": split, "files": None}
            prepared.write_manifest(draft, kept | {"checksums": made["checksums"]})
    except InputError as error:
        raise InputError(
            f"{folder} is damaged, and cannot be rebuilt; {advice}: {error}"
        ) from error


def _is_same(manifest: Manifest, made: Manifest) -> bool:
    """As far as the old manifest can tell. The checkpoint has a digest of the samples too."""
    counts = ("samples", "tokens", "to_regenerate")
    sums = manifest.get("checksums") or made["checksums"]
    return all(manifest["census"][key] == made["census"][key] for key in counts) and all(
        sums[name] == made["checksums"][name] for name in ("records.jsonl", "tokens.bin")
    )


def eval_then(manifest: Manifest) -> dict[str, Any]:
    """The settings that chose what was held out."""
    *_, path, limit = json.loads(manifest["recipe"])
    return {"path": path, "limit": limit}


def _rows(
    settings: Settings,
    intake: Intake,
    folder: Path,
    manifest: Manifest | None,
    own: list[tuple[str, Any]],
) -> Generator[tuple[str, Any]]:
    if prepared.is_whole(folder, "records.jsonl", manifest):
        yield from ((f"data.path:{n}", x) for n, x in enumerate(prepared.samples(folder), 1))
        return
    assert manifest
    census = prepared.census_of(manifest)
    with closing(intake.rows(list_files(settings, "data").sources, dict(census.files))) as rows:
        count = census.records - len(own)
        yield from chain(islice(chain(carried_records(settings), rows), count), own)
