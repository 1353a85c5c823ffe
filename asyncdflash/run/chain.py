"""A chain of runs, each begun from the one before: the drafters that the next one has to beat.

A run keeps a copy of its origin, and of each earlier drafter that the origin is not known to have
beaten. So it needs none of the earlier runs' folders, and nor does a run that continues it.
"""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from asyncdflash.config.sources import SAVED, read_saved
from asyncdflash.errors import InputError
from asyncdflash.eval.evaluator import Rival
from asyncdflash.run.drafter_folder import DrafterFolder
from asyncdflash.storage.files import write_text
from asyncdflash.storage.metrics import MetricsFile
from asyncdflash.storage.own_files import OwnFiles
from asyncdflash.storage.reports import read_report, reported_step


@dataclass(frozen=True)
class Lineage:
    """The names of the drafters that a run keeps copies of, as the user gave them."""

    origin: str
    # Whether the copy can stand in for the origin, once the origin's folder is gone.
    copy_suffices: bool
    ancestors: list[str]

    def save(self, run: Path) -> None:
        write_text(lineage_file(run), json.dumps(asdict(self)))

    @classmethod
    def of(cls, run: Path) -> "Lineage | None":
        """Return None for a run from scratch, and for one of an earlier release."""
        path = lineage_file(run)
        if not path.is_file():
            return None
        try:
            return cls(**json.loads(path.read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise InputError(f"{path} is damaged, or cannot be read; delete it") from error


def lineage_file(run: Path) -> Path:
    return run / "checkpoints" / "origin.json"


def origin_copy(run: Path) -> Path:
    return run / "checkpoints" / "origin"


def ancestor_copy(run: Path, number: int) -> Path:
    return run / "checkpoints" / f"ancestor-{number}"


def best_export(run: Path) -> Path | None:
    """Return the last improved one of the drafters that the run offered on its way.

    Its folder may be gone: the user may have moved it to a server.
    """
    note = run / "drafters" / "best"
    name = note.read_text().strip() if note.is_file() else ""
    return note.parent / name if name else None


def recorded_length(run: Path, export: Path) -> float:
    """Return the acceptance length that an export had when it was offered, or 0 if unmeasured."""
    events = MetricsFile(run).read("evaluated")
    lengths = {f"step-{event.get('step')}": event.get("acceptance_length") for event in events}
    return lengths.get(export.name) or 0


def predecessors(run: Path, origin: str | None, visited: tuple[Path, ...] = ()) -> list[Rival]:
    """Return the origin and the ancestors of a run whose settings name this origin."""
    if not origin:
        return []
    copy = origin_copy(run)
    folder = str(copy)
    if not copy.is_dir():  # The first release kept no copy, and a later one's may be deleted.
        is_run = (Path(origin) / SAVED).is_file()
        folder = str(Path(origin) / "drafter") if is_run else origin
    rivals = [Rival(origin, folder, "origin")]
    lineage = Lineage.of(run)
    if lineage is None:  # Earlier releases kept no ancestors, which may still be in their runs.
        return rivals + ancestors_of(origin, None, (*visited, run.resolve()))
    for number, name in enumerate(lineage.ancestors, 1):
        rivals.append(Rival(name, str(ancestor_copy(run, number)), "ancestor"))
    return rivals


def ancestors_of(origin: str, step: int | None, visited: tuple[Path, ...] = ()) -> list[Rival]:
    """Return the other drafters of its chain that an origin is not known to have beaten.

    `origin` is a drafter, or a run, whose checkpoint of `step` is meant.
    """
    place = Path(origin).resolve()
    run = _run_of(place)
    if run is None or run in visited:
        return []
    saved = read_saved(run)
    its_origin = saved.get("continue_from") or saved.get("drafter", {}).get("model")
    rivals = predecessors(run, its_origin, visited)
    if place.parent != run / "checkpoints":  # A copy there is older than the run's own exports.
        rivals = _unbeaten(rivals, run, _step_of(place, run, step))
    others = {rival.folder: rival for rival in rivals if Path(rival.folder).resolve() != place}
    return [rival._replace(role="ancestor") for rival in others.values()]


def _run_of(place: Path) -> Path | None:
    """Return the run that this folder is, or that keeps it as one of its drafters."""
    candidates = [place]
    if place.name == "drafter":
        candidates.append(place.parent)
    if place.parent.name in ("drafters", "checkpoints"):
        candidates.append(place.parent.parent)
    is_run = (x for x in candidates if (x / SAVED).is_file() and (x / "metrics.jsonl").is_file())
    return next(is_run, None)


def _step_of(place: Path, run: Path, step: int | None) -> int | None:
    if place.parent == run / "drafters":
        number = place.name.removeprefix("step-")
        return int(number) if number.isdecimal() else None
    if place == run / "drafter":
        step = DrafterFolder(OwnFiles(run), place).step
    return step or reported_step(run)


def _unbeaten(earlier: list[Rival], run: Path, step: int | None) -> list[Rival]:
    """Add the run's measured exports, and drop those that its drafter of `step` has beaten."""
    rivals = list(earlier)
    best = best_export(run)
    if best and best.name != f"step-{step}":
        rivals.append(Rival(str(best), str(best), "best export"))
    final = run / "drafter"
    if reported_step(run) not in (None, step) and final.is_dir():
        rivals.append(Rival(str(final), str(final), "final export"))
    beaten = set()
    with suppress(InputError):  # Without its report, the drafter has beaten none.
        result = read_report(run, step or 0)
        for other in result.comparisons if result else ():
            if other.difference > 0:
                beaten.add((other.role, Path(other.folder).name))
    return [rival for rival in rivals if (rival.role, Path(rival.folder).name) not in beaten]
