"""The paths in a run's folder.

The files inside `data/`, a checkpoint or a drafter are named by the module that has their format.
"""

from dataclasses import dataclass
from pathlib import Path

# The folder of prepared data, within `data/` or within a temporary folder that stands for it.
PREPARED_FOLDER = "ready"
# The folder of images, beside it.
IMAGES_FOLDER = "images"


def stored_image_path(key: str) -> str:
    """Return the path by which a file in a run's folder, such as replies.jsonl, names an image."""
    return (RunDir(Path()).images / key).as_posix()


@dataclass(frozen=True)
class RunDir:
    """The paths inside the output folder `root`. None of them need exist."""

    root: Path

    @property
    def settings(self) -> Path:
        """The run's settings, as a TOML file from which the run can be repeated."""
        return self.root / "settings.toml"

    @property
    def working_directory(self) -> Path:
        """A file that names the directory against which the settings' relative paths resolve."""
        return self.root / ".working-directory"

    @property
    def lock(self) -> Path:
        return self.root / ".lock"

    @property
    def data(self) -> Path:
        return self.root / "data"

    @property
    def prepared_data(self) -> Path:
        """The checked and tokenised records of a run on files."""
        return self.data / PREPARED_FOLDER

    @property
    def images(self) -> Path:
        """The images of the run's data, each under its key."""
        return self.data / IMAGES_FOLDER

    @property
    def live_data(self) -> Path:
        """The record of which samples a live run trained on and held out."""
        return self.data / "live"

    @property
    def replies(self) -> Path:
        """The replies that the target regenerated."""
        return self.root / "replies.jsonl"

    @property
    def self_prompts(self) -> Path:
        """The prompts that the target wrote for `data.self_prompts`."""
        return self.root / "prompts.jsonl"

    @property
    def held_out(self) -> Path:
        """The held-out prompts, in a form that `eval.path` reads."""
        return self.root / "held-out.jsonl"

    @property
    def live_samples(self) -> Path:
        """The samples that `live.record` keeps."""
        return self.root / "samples.jsonl"

    @property
    def checkpoints(self) -> Path:
        return self.root / "checkpoints"

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:08}"

    def checkpoints_newest_first(self) -> list[Path]:
        """List the checkpoints on disk, whole or damaged."""
        return sorted(self.checkpoints.glob("step-" + "[0-9]" * 8), reverse=True)

    def last_checkpoint_step(self) -> int:
        """Return the step of the newest checkpoint, whole or damaged, or 0 if there is none."""
        folders = self.checkpoints_newest_first()
        return int(folders[0].name.removeprefix("step-")) if folders else 0

    def partial_checkpoints(self) -> list[Path]:
        """List the hidden folders of checkpoints that are being written or replaced."""
        return list(self.checkpoints.glob(".step-*"))

    @property
    def origin(self) -> Path:
        """A copy of the drafter that a warm start began with."""
        return self.checkpoints / "origin"

    def ancestor(self, number: int) -> Path:
        """A copy of a drafter that the run's initial one descends from. Numbers start at 1."""
        return self.checkpoints / f"ancestor-{number}"

    def ancestors(self) -> list[Path]:
        """List the copies of ancestors that are on disk."""
        return sorted(self.checkpoints.glob("ancestor-[0-9]*"))

    @property
    def lineage(self) -> Path:
        """The record of where the origin and the ancestors were copied from."""
        return self.checkpoints / "origin.json"

    @property
    def drafter(self) -> Path:
        """The final export."""
        return self.root / "drafter"

    @property
    def exports(self) -> Path:
        """The drafters that were exported while training went on."""
        return self.root / "drafters"

    def export(self, step: int) -> Path:
        return self.exports / f"step-{step}"

    def export_step(self, folder: Path) -> int | None:
        """Return the step of a folder in `exports`, or None for any other folder."""
        number = folder.name.removeprefix("step-")
        is_export = folder.parent == self.exports and number != folder.name and number.isdecimal()
        return int(number) if is_export else None

    @property
    def best_export_note(self) -> Path:
        """A file that holds the folder name of the best drafter in `exports`."""
        return self.exports / "best"

    def best_export(self) -> Path | None:
        """Return the best of the drafters that the run exported while it trained, if any.

        Its folder may be gone: the user may have moved it to a server.
        """
        note = self.best_export_note
        name = note.read_text().strip() if note.is_file() else ""
        return self.exports / name if name else None

    @property
    def verdicts(self) -> Path:
        """The record of how the drafters in `exports` fared in the proxy's server."""
        return self.exports / "verdicts.json"

    @property
    def metrics(self) -> Path:
        return self.root / "metrics.jsonl"

    @property
    def report_json(self) -> Path:
        return self.root / "report.json"

    @property
    def report_html(self) -> Path:
        return self.root / "report.html"

    @property
    def report_files(self) -> tuple[Path, Path]:
        return self.report_html, self.report_json

    @property
    def eval_output(self) -> Path:
        """Where `asyncdflash eval` writes its report, so that the run's own stays."""
        return self.root / "eval"

    @property
    def tensorboard(self) -> Path:
        return self.root / "tensorboard"

    @property
    def wandb(self) -> Path:
        return self.root / "wandb"

    @property
    def wandb_id(self) -> Path:
        """A file that holds the id under which a resumed run goes on in Weights & Biases."""
        return self.wandb / "id"

    @property
    def write_records(self) -> Path:
        """The digests of the files that asyncdflash wrote, by which a user's edits are found."""
        return self.root / ".written"

    @property
    def commits(self) -> Path:
        """The commits on the Hub that the run's target and adapter are pinned to."""
        return self.write_records / "commits.json"

    @property
    def target_version(self) -> Path:
        """The record of the last update of a live run's target."""
        return self.write_records / "target-version.json"

    @property
    def run_id(self) -> Path:
        """A file that holds the id by which the run's exports are recognised."""
        return self.write_records / "run-id"

    @property
    def set_aside(self) -> Path:
        """Where a user's file is moved when asyncdflash must write in its place."""
        return self.root / "set-aside"

    @classmethod
    def containing(cls, drafter: Path) -> "RunDir | None":
        """Return the folder that would be the run of this drafter, judging by its path alone."""
        parent = cls(drafter.parent)
        if drafter == parent.drafter:
            return parent
        grandparent = cls(drafter.parent.parent)
        if drafter.parent in (grandparent.exports, grandparent.checkpoints):
            return grandparent
        return None
