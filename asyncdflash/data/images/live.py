"""Keeping a live run's images in memory for as long as its token ids name them, and no longer.

An `ImageFile` is freed once nothing refers to it, and token ids alone do not.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from weakref import WeakKeyDictionary

import numpy as np

from asyncdflash.data.chat.prompt import EvalPrompt
from asyncdflash.data.formats.image_files import ImageFile, file_in_memory
from asyncdflash.data.formats.sample import Sample
from asyncdflash.data.store.tree import Tokens
from asyncdflash.target.image_ids import keys_in_ids

# The target has read a step's rows well before this many more steps are drawn.
_STEPS_IN_FLIGHT = 16


class _PromptsWithFiles(list[EvalPrompt]):
    """Prompts whose images stay in memory while this list does."""

    files: list[ImageFile]


class LiveImages:
    """The references to the images of a live run's buffered, drawn and held-out samples."""

    def __init__(self) -> None:
        self._by_sequence: WeakKeyDictionary[Tokens, list[ImageFile]] = WeakKeyDictionary()
        self._drawn: deque[list[list[Tokens]]] = deque(maxlen=_STEPS_IN_FLIGHT)
        self._held_out: list[ImageFile] = []

    def keep_with(self, sequence: Tokens) -> list[ImageFile]:
        """Keep a sequence's images while the sequence itself is kept, and return them."""
        if files := _files_of(sequence.ids):
            self._by_sequence[sequence] = files
        return files

    def keep_drawn(self, samples_by_row: list[list[Tokens]]) -> None:
        """Keep a step's samples, which may have left the buffer, until the target has read them."""
        self._drawn.append(samples_by_row)

    def keep_held_out(self, prompts: Iterable[EvalPrompt], newest: Sample) -> None:
        """Keep the images of these prompts, in the place of those before `newest` was held out."""
        if newest.images or self._held_out:
            self._held_out = [image for prompt in prompts for image in _files_of(prompt.ids)]

    def with_files(self, prompts: Iterable[EvalPrompt]) -> list[EvalPrompt]:
        """List the held-out prompts for an evaluation, during which others may replace them."""
        listed = _PromptsWithFiles(prompts)
        listed.files = self._held_out
        return listed


def _files_of(ids: Sequence[int] | np.ndarray) -> list[ImageFile]:
    keys = dict.fromkeys(keys_in_ids(ids))
    return list(filter(None, map(file_in_memory, keys)))
