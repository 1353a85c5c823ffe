"""Keeping a run to the commits on the Hub that it began with, wherever their branches move."""

import json
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

from asyncdflash.config.settings import Settings
from asyncdflash.errors import InputError
from asyncdflash.storage.files import write_text
from asyncdflash.storage.own_files import RECORDS
from asyncdflash.target.hub import find_file, loading
from asyncdflash.target.identity import is_commit

_COMMITS = "commits.json"

# By Hub id, the commit of each branch or tag. The default branch has the empty name.
Commits = dict[str, dict[str, str]]


class Pins:
    """`settings` are the given ones, with a commit for each revision on the Hub.

    If `in_run`, a commit that is recorded in the output folder is preferred to the Hub's answer.
    """

    def __init__(self, settings: Settings, in_run: bool) -> None:
        self._output = settings.output
        self._commits = _read(settings.output) if in_run else {}
        # An earlier release recorded no commit. The cache has the one that was last used.
        self._began_unpinned = in_run and not self._commits and _has_begun(settings.output)
        target = settings.target
        if not Path(target.model).exists():
            commit = self._resolve("target.model", target.model, target.revision, "config.json")
            inherited = _read(settings.continue_from) if settings.continue_from else {}
            target = target.pinned(commit, self._requested(settings, commit, inherited))
        if target.adapter and not Path(target.adapter).exists():
            revision, file = target.adapter_revision, "adapter_config.json"
            commit = self._resolve("target.adapter", target.adapter, revision, file)
            target = target.model_copy(update={"adapter_revision": commit})
        self.settings = settings.model_copy(update={"target": target})

    def save(self) -> None:
        if self._commits:
            write_text(self._output / RECORDS / _COMMITS, json.dumps(self._commits))

    def _resolve(self, setting: str, name: str, revision: str | None, file: str) -> str:
        """Return the commit. The Hub's cache keeps each file in a folder named for its commit."""
        if revision and is_commit(revision):
            return revision
        known = self._commits.setdefault(name, {})
        branch = revision or ""
        if branch not in known:
            with loading(setting, name):
                cached = self._began_unpinned and try_to_load_from_cache(
                    name, file, revision=revision
                )
                found = Path(cached) if isinstance(cached, str) else find_file(name, file, revision)
            known[branch] = found.parent.name
        return known[branch]

    def _requested(self, settings: Settings, commit: str, inherited: Commits) -> str | None:
        """Return the branch or tag that led to the commit, which is all that format 1 recorded."""
        target = settings.target
        if target.requested_revision != commit:
            return target.requested_revision
        for commits in (self._commits, inherited):
            for branch, known in commits.get(target.model, {}).items():
                if known == commit:
                    self._commits.setdefault(target.model, {}).setdefault(branch, commit)
                    return branch or None
        return commit


def _has_begun(run: Path) -> bool:
    return (run / "replies.jsonl").exists() or any(run.glob("checkpoints/step-*"))


def _read(run: Path) -> Commits:
    path = run / RECORDS / _COMMITS
    if not path.is_file():
        return {}
    try:
        return {name: dict(known) for name, known in json.loads(path.read_bytes()).items()}
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path} is damaged, or cannot be read; delete it, and set target.revision to the "
            "commit in that run's settings.toml"
        ) from error
