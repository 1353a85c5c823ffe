"""Where images come from, and preprocessing them before the vision tower needs them."""

import os
import threading
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

# An image's pixels, and whatever else the target's processor says of it, by argument name.
Pixels = dict[str, Tensor]

# The executors that feed the GPUs keep this many cores.
_RESERVED_CORES = 2
_MAX_THREADS = 16
# An image's pixels may take 100 MB, so only this many for each thread are prepared ahead.
_IMAGES_AHEAD_PER_THREAD = 2
# A prepared image is dropped once this many times the images ahead have been taken before it.
_PATIENCE = 4


class ImageSource(Protocol):
    """A job's images, by the keys that their token ids hold. Any thread may use it."""

    @property
    def token_id(self) -> int:
        """The id that the target's processor gives to every image's tokens."""

    @property
    def largest_tokens(self) -> int:
        """The most tokens of any image so far."""

    def add(self, content: bytes) -> str:
        """Keep an image's file in memory, and return its key."""

    def ids(self, key: str) -> np.ndarray:
        """Return the tokens that stand for an image in a prompt, with any marks among them."""

    def inputs(self, key: str) -> Pixels:
        """Run the target's processor on this image alone."""


class _Started(NamedTuple):
    pixels: Future[Pixels]
    # How many images had been taken by then.
    taken_before: int


class PixelQueue:
    """The images that one reader will need, in order. Threads preprocess the first few of them.

    It only saves time: an image that nobody announced is preprocessed when it is taken.
    """

    def __init__(self, images: ImageSource, pin_memory: bool) -> None:
        self._images = images
        self._pin_memory = pin_memory
        threads = max(1, min((os.cpu_count() or 1) - _RESERVED_CORES, _MAX_THREADS))
        self.images_ahead = _IMAGES_AHEAD_PER_THREAD * threads
        # Its threads start with the first image, and end with this queue.
        self._threads = ThreadPoolExecutor(threads, thread_name_prefix="pixels")
        self._lock = threading.Lock()
        self._expected: dict[str, _Started | None] = {}
        self._taken = 0

    def expect(self, keys: Iterable[str]) -> None:
        """Add the images that are not in the queue yet to its end."""
        with self._lock:
            for key in keys:
                self._expected.setdefault(key, None)
            self._start_first_images()

    def take(self, key: str) -> Pixels:
        """Remove an image from the queue, and wait for its pixels."""
        started = self.remove(key)
        return started.pixels.result() if started else self._preprocess(key)

    def remove(self, key: str) -> _Started | None:
        """Remove an image from the queue, and give its turn to the next."""
        with self._lock:
            started = self._expected.pop(key, None)
            self._taken += 1
            self._start_first_images()
        return started

    def _start_first_images(self) -> None:
        """Start on the first images. One that has waited too long to be taken makes room."""
        too_early = self._taken - _PATIENCE * self.images_ahead
        for key, started in list(islice(self._expected.items(), self.images_ahead)):
            if started and started.taken_before < too_early:
                del self._expected[key]
        for key, started in list(islice(self._expected.items(), self.images_ahead)):
            if started is None:
                pixels = self._threads.submit(self._preprocess, key)
                self._expected[key] = _Started(pixels, self._taken)

    def _preprocess(self, key: str) -> Pixels:
        pixels = self._images.inputs(key)
        if self._pin_memory:
            return {name: tensor.pin_memory() for name, tensor in pixels.items()}
        return pixels
