"""Whether a run's data files have changed since it prepared them."""

import json
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path

from asyncdflash.config.settings import Settings
from asyncdflash.data.chat.encoder import ChatEncoder
from asyncdflash.data.formats.sample import Sample
from asyncdflash.data.images.folder import ImageFolder, any_changed
from asyncdflash.data.io.fingerprints import content_fingerprints, stat_fingerprint
from asyncdflash.data.io.listing import DataSource, list_files
from asyncdflash.data.store.intake import data_intakes
from asyncdflash.data.store.older_formats import data_path_fingerprints
from asyncdflash.data.store.prepared import Manifest
from asyncdflash.data.store.records_file import read_samples
from asyncdflash.data.store.tokens import short_hash
from asyncdflash.errors import InputError


def has_changed(settings: Settings, chat: ChatEncoder, folder: Path, manifest: Manifest) -> bool:
    """Return whether data.path would give other records than the prepared ones in `folder`.

    Files that are gone, or were only copied or touched, have not changed. Files that can no longer
    be read have. All of that holds for the images that the records name, too.
    """
    try:
        sources = list_files(settings, "data").sources
    except InputError:
        return False
    old_stamps = data_path_fingerprints(manifest, len(sources))
    if old_stamps is None:
        return False
    try:
        stamps = [stat_fingerprint(source) for source in sources]
        images = ImageFolder.of_prepared(folder)
        image_stamps = images.origins.stamps
        if stamps == old_stamps and not any_changed(image_stamps):
            return False
        # A copy of a file may lie beside other images.
        if not image_stamps and content_fingerprints(sources) == manifest.contents:
            return False
        # Under data.limit, a file may grow or shrink beyond the records that are read.
        if settings.data.limit is None and _file_sizes(stamps) != _file_sizes(old_stamps):
            return True
        stored = {content_key(sample) for sample in read_samples(folder)}
        found = count_content_keys(settings, chat, sources, images, settings.data.limit).keys()
    except (InputError, OSError):
        return True
    has_records_from_elsewhere = manifest.carried or settings.data.self_prompts
    return not found <= stored if has_records_from_elsewhere else found != stored


def count_content_keys(
    settings: Settings,
    chat: ChatEncoder,
    sources: Sequence[DataSource],
    images: ImageFolder,
    limit: int | None = None,
) -> Counter[int]:
    """Read a run's sources again, and count the usable records by their `content_key`.

    The run's `images` stand for those that are gone.
    """
    for intake in data_intakes(settings, chat, images):
        with closing(intake.read_rows(sources)) as rows:
            batches = intake.check(islice(rows, limit))
            counts = Counter(content_key(record.sample) for batch in batches for record in batch)
    return counts


def content_key(sample: Sample) -> int:
    """Hash a record's words or tokens, whatever else is stored with them."""
    turns = [(message["role"], message["content"]) for message in sample.messages]
    return short_hash(json.dumps(turns or [sample.text, sample.tokens]).encode())


def _file_sizes(stamps: list[str]) -> list[list[str]]:
    """Return the sizes in fingerprints like "path size time", sorted. A Hub dataset has none."""
    return sorted(file_stamp.split(" ")[-2:-1] for file_stamp in stamps)
