"""Keeping a run to the commits on the Hub that it began with, wherever their branches move."""

import json
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

from asyncdflash.config.settings import Settings, TargetSettings
from asyncdflash.errors import InputError
from asyncdflash.storage.files import write_text
from asyncdflash.storage.migrations.run_folder import began_without_hub_commits
from asyncdflash.storage.run_dir import RunDir
from asyncdflash.target.hub import find_file
from asyncdflash.target.identity import is_commit
from asyncdflash.target.loading import loading

# By Hub id, the commit of each branch or tag.
Commits = dict[str, dict[str, str]]
_DEFAULT_BRANCH = ""


class Pins:
    """The commits of a job's target and adapter, where those are on the Hub."""

    def __init__(self, settings: Settings, in_run: bool) -> None:
        """Resolve the revisions. If `in_run`, the output's run keeps the commits it recorded."""
        self._run_dir = RunDir(settings.output)
        self._commits = _read_commits(self._run_dir) if in_run else {}
        # For a run that recorded no commit, the Hub's local cache has the one that it last used.
        self._prefers_cache = in_run and began_without_hub_commits(self._run_dir)
        target = settings.target
        self._commit = None
        self._branch = None
        if not Path(target.model).exists():
            commit = self._resolve("target.model", target.model, target.revision, "config.json")
            continued = settings.continue_from
            inherited = _read_commits(RunDir(continued)) if continued else {}
            self._commit = commit
            # Older checkpoints identify their target by its branch, so that is kept too.
            self._branch = self._branch_of(target, commit, inherited)
        self._adapter_commit = None
        if target.adapter and not Path(target.adapter).exists():
            self._adapter_commit = self._resolve(
                "target.adapter", target.adapter, target.adapter_revision, "adapter_config.json"
            )

    def apply(self, settings: Settings) -> Settings:
        """Return the settings with the commits in place of the target's and adapter's revisions."""
        target = settings.target
        if self._commit:
            target = target.pinned(self._commit, self._branch)
        if self._adapter_commit:
            target = target.model_copy(update={"adapter_revision": self._adapter_commit})
        return settings.model_copy(update={"target": target})

    def save(self) -> None:
        """Record the commits in the run's folder, for a resumed or continued run to find."""
        if self._commits:
            write_text(self._run_dir.commits, json.dumps(self._commits))

    def _resolve(self, setting: str, repo_id: str, revision: str | None, filename: str) -> str:
        """Return the commit of a branch or tag, by fetching one small file of the repository.

        `filename` is that file, and `setting` is the one that an error blames.
        """
        if revision and is_commit(revision):
            return revision
        commit_by_branch = self._commits.setdefault(repo_id, {})
        branch = revision or _DEFAULT_BRANCH
        if branch not in commit_by_branch:
            with loading(setting, repo_id):
                cached = None
                if self._prefers_cache:
                    cached = try_to_load_from_cache(repo_id, filename, revision=revision)
                if isinstance(cached, str):
                    file = Path(cached)
                else:
                    file = find_file(repo_id, filename, revision)
            # The Hub's cache keeps each file in a folder that is named for its commit.
            commit_by_branch[branch] = file.parent.name
        return commit_by_branch[branch]

    def _branch_of(self, target: TargetSettings, commit: str, inherited: Commits) -> str | None:
        """Return the branch or tag that the user asked for, or None for the default branch.

        Saved settings name the commit itself. The branch is then looked up in this run's record,
        and in the `inherited` one of the run that it continues. Failing both, it is the commit.
        """
        if target.requested_revision != commit:
            return target.requested_revision
        for commits in (self._commits, inherited):
            for branch, recorded_commit in commits.get(target.model, {}).items():
                if recorded_commit == commit:
                    self._commits.setdefault(target.model, {}).setdefault(branch, commit)
                    return branch or None
        return commit


def _read_commits(run_dir: RunDir) -> Commits:
    """Return the commits that a run has recorded, or an empty dict if it has no record."""
    path = run_dir.commits
    if not path.is_file():
        return {}
    try:
        stored = json.loads(path.read_bytes())
        return {repo_id: dict(by_branch) for repo_id, by_branch in stored.items()}
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path} is damaged, or cannot be read; delete it, and set target.revision to the "
            "commit in that run's settings.toml"
        ) from error
