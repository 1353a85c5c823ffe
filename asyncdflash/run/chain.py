"""A chain of runs, each begun from the one before: the drafters that the next one has to beat.

A run keeps a copy of its origin, and of each earlier drafter that the origin is not known to have
beaten. So it needs none of the earlier runs' folders, and nor does a run that continues it.
"""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from asyncdflash.config.saved import read_saved
from asyncdflash.config.settings import Settings
from asyncdflash.errors import InputError
from asyncdflash.eval.baselines import Baseline, Role
from asyncdflash.events import Evaluated
from asyncdflash.report.verdict import is_improved
from asyncdflash.run.drafter_folder import DrafterFolder
from asyncdflash.storage.files import write_text
from asyncdflash.storage.metrics import MetricsFile
from asyncdflash.storage.own_files import OwnFiles
from asyncdflash.storage.reports import read_report, reported_step
from asyncdflash.storage.run_dir import RunDir
from asyncdflash.train.checkpoint.stored import Checkpoint


@dataclass(frozen=True)
class Lineage:
    """The names, as the user gave them, of the earlier drafters that a run keeps copies of."""

    # The run or the drafter that this run began from.
    origin: str
    # Whether the copy can stand in for the origin, once the origin's folder is gone.
    copy_suffices: bool
    # The drafters before the origin that it is not known to have beaten.
    ancestors: list[str]

    def save(self, run_dir: RunDir) -> None:
        write_text(run_dir.lineage, json.dumps(asdict(self)))

    @classmethod
    def load(cls, run_dir: RunDir) -> "Lineage | None":
        """Return the run's record, or None if it has none, as after a start from scratch."""
        path = run_dir.lineage
        if not path.is_file():
            return None
        try:
            return cls(**json.loads(path.read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise InputError(f"{path} is damaged, or cannot be read; delete it") from error


def origin_name(settings: Settings) -> str | None:
    """Return the run or the drafter that a warm start begins from, or None for a new drafter."""
    return str(settings.continue_from) if settings.continue_from else settings.drafter.model


def earlier_drafters(settings: Settings) -> list[Baseline]:
    """Return the drafters of earlier runs that this run has to beat, its origin first."""
    return _origin_and_ancestors(RunDir(settings.output), origin_name(settings), visited=())


def baselines_to_beat(settings: Settings, step: int) -> list[Baseline]:
    """Return what the export of `step` has to beat: earlier runs' drafters, and this run's best."""
    baselines = earlier_drafters(settings)
    run_dir = RunDir(settings.output)
    best = run_dir.best_export()
    if best and best != run_dir.export(step):
        baselines.append(Baseline.in_folder(best, Role.BEST_EXPORT))
    return baselines


def recorded_acceptance(run_dir: RunDir, export: Path) -> float:
    """Return the acceptance length that metrics.jsonl has for an export, or 0 if it has none."""
    events = MetricsFile(run_dir.root).read("evaluated")
    length_by_step = {event.get("step"): event.get("acceptance_length") for event in events}
    return length_by_step.get(run_dir.export_step(export)) or 0


def is_best(settings: Settings, checkpoint: Checkpoint, result: Evaluated | None) -> bool:
    """Return whether a checkpoint's drafter is known to be the best of its chain to serve.

    `result` is its evaluation, if it has one. It must beat the earlier runs' drafters and this
    run's best export. One that it was not compared with counts as unbeaten.
    """
    if checkpoint.is_halved:  # The curriculum has trained only half of its block.
        return False
    run_dir = RunDir(settings.output)
    best = run_dir.best_export()
    is_best_export = best == run_dir.export(checkpoint.step)
    if result is None:
        return is_best_export if best else not origin_name(settings)
    was_compared_with_best = any(other.role == Role.BEST_EXPORT for other in result.comparisons)
    if best and not is_best_export and not was_compared_with_best:
        to_match = recorded_acceptance(run_dir, best)
        if result.acceptance_length < to_match:
            return False
    return is_improved(result) and covers_chain(settings, result)


def covers_chain(settings: Settings, result: Evaluated) -> bool:
    """Return whether a run's result has a comparison with each earlier drafter of its chain."""
    compared = [other for other in result.comparisons if other.role in (Role.ORIGIN, Role.ANCESTOR)]
    return len(compared) >= len(earlier_drafters(settings))


def ancestors_of(origin: str, step: int | None, visited: tuple[Path, ...] = ()) -> list[Baseline]:
    """Return the other drafters in the chain of `origin` that it is not known to have beaten.

    `origin` is a drafter's folder, or a run's folder whose checkpoint of `step` is meant.
    `visited` has the runs that are already being walked, so that a cycle ends.
    """
    folder = Path(origin).resolve()
    run_dir = _run_that_holds(folder)
    if run_dir is None or run_dir.root in visited:
        return []
    saved = read_saved(run_dir.root)
    its_origin = saved.get("continue_from") or saved.get("drafter", {}).get("model")
    baselines = _origin_and_ancestors(run_dir, its_origin, visited)
    # A drafter in checkpoints/ is a copy of an earlier run's, so this run's results do not apply.
    if folder.parent != run_dir.checkpoints:
        step = _exported_step(run_dir, folder, step)
        baselines = _without_beaten(baselines + _other_exports(run_dir, step), run_dir, step)
    by_folder = {
        baseline.folder: baseline._replace(role=Role.ANCESTOR)
        for baseline in baselines
        if Path(baseline.folder).resolve() != folder
    }
    return list(by_folder.values())


def _origin_and_ancestors(
    run_dir: RunDir, origin: str | None, visited: tuple[Path, ...]
) -> list[Baseline]:
    """Return the drafter that a run began from, and the earlier ones that it must also beat.

    The run's own copies are used. Where it has none, the originals are looked up.
    """
    if not origin:
        return []
    origin_run = RunDir(Path(origin))
    if run_dir.origin.is_dir():
        folder = str(run_dir.origin)
    elif origin_run.settings.is_file():
        folder = str(origin_run.drafter)
    else:
        folder = origin
    baselines = [Baseline(origin, folder, Role.ORIGIN)]
    lineage = Lineage.load(run_dir)
    if lineage is None:
        return baselines + ancestors_of(origin, None, (*visited, run_dir.root.resolve()))
    for number, name in enumerate(lineage.ancestors, start=1):
        baselines.append(Baseline(name, str(run_dir.ancestor(number)), Role.ANCESTOR))
    return baselines


def _run_that_holds(folder: Path) -> RunDir | None:
    """Return the run whose folder this is, or that keeps it as one of its drafters."""
    for run_dir in (RunDir(folder), RunDir.containing(folder)):
        if run_dir and run_dir.settings.is_file() and run_dir.metrics.is_file():
            return run_dir
    return None


def _exported_step(run_dir: RunDir, folder: Path, checkpoint_step: int | None) -> int | None:
    """Return the training step of the drafter in `folder`, which is the run or an export of it."""
    if folder.parent == run_dir.exports:
        return run_dir.export_step(folder)
    step = checkpoint_step
    if folder == run_dir.drafter:
        step = DrafterFolder(OwnFiles(run_dir.root), folder).step
    return step or reported_step(run_dir.root)


def _other_exports(run_dir: RunDir, step: int | None) -> list[Baseline]:
    """Return the run's best and final exports, leaving out any that is of `step`."""
    exports = []
    best = run_dir.best_export()
    if best and run_dir.export_step(best) != step:
        exports.append(Baseline.in_folder(best, Role.BEST_EXPORT))
    if reported_step(run_dir.root) not in (None, step) and run_dir.drafter.is_dir():
        exports.append(Baseline.in_folder(run_dir.drafter, Role.FINAL_EXPORT))
    return exports


def _without_beaten(baselines: list[Baseline], run_dir: RunDir, step: int | None) -> list[Baseline]:
    """Drop the baselines that the run's drafter of `step` has beaten, according to its report."""
    beaten = set()
    with suppress(InputError):  # With a damaged report, the drafter is known to have beaten none.
        if result := read_report(run_dir.root, step or 0):
            beaten = {
                (other.role, Path(other.folder).name)
                for other in result.comparisons
                if other.difference > 0
            }
    return [
        baseline
        for baseline in baselines
        if (baseline.role, Path(baseline.folder).name) not in beaten
    ]
