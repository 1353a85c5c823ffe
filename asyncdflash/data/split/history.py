"""Which questions a drafter has been trained on, and which were held out from it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from asyncdflash.data.chat.prompt import EvalPrompt
from asyncdflash.data.split.questions import hash_ids
from asyncdflash.storage.files import atomic_write
from asyncdflash.storage.migrations.prepared import HISTORY_FORMAT, migrate_history

HISTORY_FILE = "history.npz"


@dataclass(frozen=True, eq=False)
class History:
    """The questions that a drafter has met, over every run in its past, as keys: their hashes."""

    # [keys], int64, sorted.
    trained: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    # In the order in which they are preferred for evaluation.
    held_out: tuple[int, ...] = ()
    # The names of the drafters and runs in its past whose training data is not known.
    unknown: tuple[str, ...] = ()
    # The number of runs that it has been continued through.
    runs: int = 0
    # The `live.held_out` of a past live run that stored no keys. That run held out a conversation
    # if its first question's `exact_key` is `in_share`.
    held_share: float = 0.0

    def __or__(self, other: "History") -> "History":
        """Merge two histories. The held-out keys of the left one come first."""
        return History(
            trained=np.union1d(self.trained, other.trained),
            held_out=tuple(dict.fromkeys(self.held_out + other.held_out)),
            unknown=tuple(dict.fromkeys(self.unknown + other.unknown)),
            runs=max(self.runs, other.runs),
            held_share=max(self.held_share, other.held_share),
        )

    @classmethod
    def from_keys(cls, trained: Iterable[int] = (), held_out: Iterable[int] = ()) -> "History":
        """Make a history from the keys of questions, which may repeat."""
        return cls(np.unique(np.fromiter(trained, np.int64)), tuple(dict.fromkeys(held_out)))

    def count_trained(self, prompts: Sequence[EvalPrompt]) -> int:
        """Count the prompts that the drafter was trained on, known by question or by tokens."""
        return sum(self.has_trained([*prompt.keys, hash_ids(prompt.ids)]) for prompt in prompts)

    def has_trained(self, keys: Sequence[int]) -> bool:
        """Return whether any of these keys is among the trained ones, by binary search."""
        if not self.trained.size:
            return False
        positions = self.trained.searchsorted(keys)
        return bool((self.trained.take(positions, mode="clip") == keys).any())

    @cached_property
    def held_out_ranks(self) -> dict[int, int]:
        """Map each held-out key to its position in `held_out`."""
        return {key: rank for rank, key in enumerate(self.held_out)}

    def save(self, folder: Path) -> None:
        with atomic_write(folder / HISTORY_FILE) as draft, draft.open("wb") as file:
            np.savez(
                file,
                format=HISTORY_FORMAT,
                trained=self.trained,
                held_out=np.array(self.held_out, np.int64),
                unknown=np.array(self.unknown, str),
                runs=self.runs,
                held_share=self.held_share,
            )

    @classmethod
    def load(cls, folder: Path) -> "History":
        """Read the history in a folder. It is empty if there is none, and unknown if damaged."""
        try:
            with np.load(folder / HISTORY_FILE) as archive:
                stored = migrate_history(dict(archive))
            return cls(
                trained=stored["trained"],
                held_out=tuple(stored["held_out"].tolist()),
                unknown=tuple(stored["unknown"].tolist()),
                runs=int(stored["runs"]),
                held_share=float(stored["held_share"]),
            )
        except FileNotFoundError:
            return cls()
        except Exception:  # A broken archive fails in zipfile, zlib or numpy.
            return cls(unknown=(str(folder),))


def in_share(key: int, share: float) -> bool:
    """Return whether a key, which is a 62-bit hash, is among the lowest `share` of all keys.

    This picks that share of the questions as if at random, and the same ones in every run.
    """
    return key < share * 2**62
