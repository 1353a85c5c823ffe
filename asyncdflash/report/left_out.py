"""What a run did not train on, by its folder: skipped records, and the ends of cut samples."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from asyncdflash.data.store.prepared import census_of, read_manifest
from asyncdflash.events import Skipped
from asyncdflash.storage.metrics import MetricsFile

_PLACES_PER_REASON = 3


@dataclass(frozen=True)
class LeftOut:
    """Of so many `records`, those that were `skipped`. `cut` is a share of the trained samples."""

    records: int = 0
    skipped: tuple[Skipped, ...] = ()
    cut: float | None = None


def read_left_out(run: Path) -> LeftOut:
    """The counts of the whole run, however often it was resumed. The causes may quote records."""
    events = MetricsFile(run).read("planned", "generated", "received")
    if received := _last_received_of_each_start(events):
        return _of_stream(received)

    latest = {event["event"]: event for event in events}
    cut = latest.get("planned", {}).get("cut")
    manifest = read_manifest(run / "data" / "ready")
    if manifest is None:
        return LeftOut(cut=cut)
    census = census_of(manifest)
    skipped = census.skipped
    if failed := latest.get("generated", {}).get("failed"):
        skipped += (Skipped(cause="generate.server wrote no reply", count=failed, places=()),)
    return LeftOut(census.records, skipped, cut)


def without_quotes(skipped: Iterable[Skipped]) -> tuple[Skipped, ...]:
    """One entry for each reason, without the details that may quote a record."""
    counts: Counter[str] = Counter()
    places: dict[str, tuple[str, ...]] = {}
    for each in skipped:
        counts[each.reason] += each.count
        places[each.reason] = places.get(each.reason, ()) + each.places
    return tuple(
        Skipped(cause=reason, count=count, places=places[reason][:_PLACES_PER_REASON])
        for reason, count in counts.most_common()
    )


def _last_received_of_each_start(events: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A live run counts from zero at each start, and each start has one "planned" event."""
    by_start: dict[int, dict[str, Any]] = {}
    start = 0
    for event in events:
        if event["event"] == "planned":
            start += 1
        elif event["event"] == "received":
            by_start[start] = event
    return list(by_start.values())


def _of_stream(received: list[dict[str, Any]]) -> LeftOut:
    def total(field: str) -> int:
        return sum(event[field] for event in received)

    reasons: Counter[str] = Counter()
    for event in received:
        reasons.update(event["skipped"])
    skipped = tuple(
        Skipped(cause=reason, count=count, places=()) for reason, count in reasons.most_common()
    )
    trained = total("samples") - total("held_out") - reasons.total()
    return LeftOut(total("samples"), skipped, total("cut") / trained if trained else None)
