"""What a run did not train on: the records that it skipped, and the ends of samples that it cut."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from asyncdflash.data.store.prepared import read_manifest
from asyncdflash.events import Skipped
from asyncdflash.storage.metrics import MetricsFile
from asyncdflash.storage.run_dir import RunDir

_PLACES_PER_REASON = 3
NO_REPLY_FROM_SERVER = "generate.server wrote no reply"


@dataclass(frozen=True)
class LeftOut:
    """The part of a run's data that was not trained on.

    Attributes:
        records: The number of records or live samples that the run read.
        skipped: Those among them that it could not use, by cause.
        cut: The share of the trained samples that a length limit cut short, if it is known.
    """

    records: int = 0
    skipped: tuple[Skipped, ...] = ()
    cut: float | None = None


def read_left_out(run_dir: RunDir) -> LeftOut:
    """Count what a run left out, over all its restarts. The causes of skips may quote records."""
    events = MetricsFile(run_dir.root).read("planned", "generated", "received")
    if received := _last_received_of_each_start(events):
        return _left_out_of_live_run(received)

    latest_by_kind = {event["event"]: event for event in events}
    cut = latest_by_kind.get("planned", {}).get("cut")
    manifest = read_manifest(run_dir.prepared_data)
    if manifest is None:
        return LeftOut(cut=cut)
    census = manifest.census
    skipped = census.skipped
    if failed := latest_by_kind.get("generated", {}).get("failed"):
        skipped += (_skipped_without_details(NO_REPLY_FROM_SERVER, failed),)
    return LeftOut(census.records, skipped, cut)


def without_quotes(skipped: Iterable[Skipped]) -> tuple[Skipped, ...]:
    """Merge skipped records by their reason, dropping the details, which may quote a record."""
    counts: Counter[str] = Counter()
    places: dict[str, tuple[str, ...]] = defaultdict(tuple)
    for entry in skipped:
        counts[entry.reason] += entry.count
        places[entry.reason] += entry.places
    return tuple(
        _skipped_without_details(reason, count, places[reason][:_PLACES_PER_REASON])
        for reason, count in counts.most_common()
    )


def _skipped_without_details(reason: str, count: int, places: tuple[str, ...] = ()) -> Skipped:
    """Make an entry for skipped records whose cause is the bare reason, and so quotes no record."""
    return Skipped(cause=reason, reason=reason, count=count, places=places)


def _last_received_of_each_start(events: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Pick the last "received" event from each start of a live run. A run on files has none.

    A live run counts its samples from zero at each start, and each start logs one "planned" event.
    """
    last_by_start: dict[int, dict[str, Any]] = {}
    start = 0
    for event in events:
        if event["event"] == "planned":
            start += 1
        elif event["event"] == "received":
            last_by_start[start] = event
    return list(last_by_start.values())


def _left_out_of_live_run(received: list[dict[str, Any]]) -> LeftOut:
    """Add up the counts of skipped and cut samples in these "received" events, one per start."""
    samples = sum(event["samples"] for event in received)
    held_out = sum(event["held_out"] for event in received)
    cut = sum(event["cut"] for event in received)
    skips_by_reason: Counter[str] = Counter()
    for event in received:
        skips_by_reason.update(event["skipped"])

    trained = samples - held_out - skips_by_reason.total()
    skipped = tuple(
        _skipped_without_details(reason, count) for reason, count in skips_by_reason.most_common()
    )
    return LeftOut(records=samples, skipped=skipped, cut=cut / trained if trained else None)
