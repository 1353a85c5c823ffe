"""Where the target's hidden states for a training row come from."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from itertools import cycle
from typing import Protocol, Self

import torch
from torch import Tensor

from asyncdflash.config.settings import GraphMode
from asyncdflash.data.excerpts import ExcerptedSample
from asyncdflash.data.packing import RowGroup
from asyncdflash.runtime.graphs import Graphs
from asyncdflash.runtime.ring import Buffer
from asyncdflash.runtime.streams import SideStream
from asyncdflash.runtime.workers import Workers
from asyncdflash.target.hidden_states import TapModel
from asyncdflash.target.modes import target_graphs, unchunked_reason
from asyncdflash.target.pool import LoadedTarget
from asyncdflash.target.vision.inputs import ImageInputBuilder, ImageInputs
from asyncdflash.target.vision.source import PixelQueue
from asyncdflash.train.excerpt_states import densest_sample, rows_by_paths, rows_by_prefill
from asyncdflash.train.prefill import ChunkedPrefill

# Starts writing one row's hidden states into a buffer, and returns a function to await. Once that
# has returned, the write is queued, and the drafter may queue its read behind it.
FillRow = Callable[[Buffer], Callable[[], Awaitable[None]]]


class HiddenStatesSource(Protocol):
    """A supplier of the target's hidden states, local or remote, for `in_flight` rows at a time.

    A row's `tokens` [2, length] are its ids and its positions.
    """

    in_flight: int

    async def warm_up(self, tokens: Tensor | None) -> None:
        """Compile and capture for packed rows of this shape, if any, while nothing else runs."""

    async def try_memory(self, row_length: int) -> None:
        """Take all the memory that a long sample will, now that the drafters have taken theirs."""

    def fill(self, tokens: Tensor, buffer: Buffer) -> Callable[[], Awaitable[None]]:
        """Start writing a row's hidden states into `buffer`, and return a function to await.

        Once that has returned, the write is queued, and the drafter may queue its read behind it.
        """

    def read(self, excerpted: ExcerptedSample, row_length: int) -> FillRow:
        """Begin a long or branched sample, and return the function that fills its rows in turn.

        It counts as one of the `in_flight` rows until the last of its own has been started.
        """

    async def confirm(self) -> None:
        """Raise if a server has swapped the target for another model. It precedes a checkpoint."""

    async def busy_seconds(self) -> dict[str, float]:
        """Return the time that each executor has spent computing since the last call, by name."""


class TargetRunner:
    """One target executor's work in training: computing rows' hidden states on its `devices`.

    `forward` maps tokens [2, length] to hidden states [length, layers · hidden]. `prefill` reads
    the samples that give excerpts, if there are any and the target can use our KV cache.
    With `images`, `forward` also takes the tensors of the row's `ImageInputs`.
    """

    def __init__(
        self,
        forward: Callable[..., Tensor],
        graphs: Graphs,
        devices: Sequence[torch.device],
        layers: torch.nn.Module | None = None,
        prefill: ChunkedPrefill | None = None,
        images: ImageInputBuilder | None = None,
    ) -> None:
        self.graphs = graphs
        self.prefill = prefill
        self.images = images
        # The layers that `forward` runs. In FP8 they hold copies of the target's weights.
        self.layers = layers
        self._side_stream = SideStream(*devices)
        # At most one wrapper makes a CUDA graph: one serves the mode "manual", the other "trees".
        self._forward = graphs.capture(graphs.compile_for_cudagraph_trees(forward))

    @classmethod
    def from_loaded(
        cls,
        loaded: LoadedTarget,
        taps: tuple[int, ...],
        mode: GraphMode,
        final: bool = False,
        context_length: int = 0,
        pixels: PixelQueue | None = None,
        fp8: bool = False,
    ) -> Self:
        """Make the runner of a loaded target, whose layers are compiled as `mode` allows.

        It gives the hidden states of the layers `taps` and, with `final`, the LM head's input too.
        `context_length` is the longest path of the samples that are read in chunks.
        `pixels` is the queue of images, if several runners share one.
        With `fp8`, the layers' large matmuls are in FP8.
        """
        target, capabilities = loaded
        graphs = target_graphs(target, capabilities, mode)
        model = TapModel(target, capabilities, taps, graphs.triton, final, fp8)
        encoder = target.image_encoder
        images = ImageInputBuilder(encoder, pixels) if encoder else None
        prefill = None
        if context_length and not unchunked_reason(target.spec, capabilities):
            prefill = ChunkedPrefill(model.twin(), context_length, target.dtype, graphs, images)
        for layer in model.layers:
            layer.forward = graphs.compile(layer.forward)

        def forward_with_images(tokens: Tensor, *image_inputs: Tensor) -> Tensor:
            return model.hidden_states(tokens, None, ImageInputs(*image_inputs))

        forward = forward_with_images if images else model.hidden_states
        return cls(forward, graphs, target.devices, model.layers, prefill, images)

    def hidden_states(self, tokens: Tensor) -> Tensor:
        """Return the hidden states [length, layers · hidden] of ids and positions [2, length].

        On a GPU, the next call may overwrite them.
        """
        if self.images is None:
            return self._forward(tokens)
        with self.graphs.busy.running():
            image_inputs = self.images.row_inputs(tokens.cpu().numpy())
        return self._forward(tokens, *image_inputs)

    def warm_up(self, tokens: Tensor | None) -> None:
        """Compile for long samples, and capture for any packed rows like `tokens` [2, length]."""
        if self.images:
            self.images.encoder.warm_up(self.graphs)
        if tokens is not None:
            self.graphs.warm_up(lambda: self.hidden_states(tokens))
        if self.prefill:
            self.prefill.warm_up()

    def try_memory(self, row_length: int) -> None:
        """On a GPU, read a sample whose hidden states are all kept, to run out of memory now."""
        if self.images:
            self.images.encoder.try_memory()
        if self.prefill and self.graphs.device.type == "cuda":
            for row in self.rows_of(densest_sample(self.prefill, row_length), row_length):
                row.clone()  # As `Buffer.fill` does.

    def fill(self, tokens: Tensor, buffer: Buffer) -> None:
        """Run the target on `tokens` [2, length], and copy its hidden states into `buffer`."""
        buffer.fill(self.hidden_states(tokens), self._side_stream)

    def rows_of(self, excerpted: ExcerptedSample, row_length: int) -> Iterator[Tensor]:
        """Return an iterator that computes the hidden states of each of the sample's rows."""
        if self.prefill:
            return rows_by_prefill(self.prefill, excerpted, row_length)
        return rows_by_paths(self.hidden_states, excerpted, row_length)

    def fill_next(self, rows: Iterator[Tensor], buffer: Buffer) -> None:
        """Compute the next of the `rows`, and copy it into `buffer`."""
        buffer.fill(next(rows), self._side_stream)


class LocalHiddenStates:
    """The source of hidden states from this process's own targets, which take rows in turn."""

    def __init__(self, runners: Workers[TargetRunner]) -> None:
        self.in_flight = len(runners.members)
        self.runners = runners
        self._round_robin = cycle(runners.members)
        self._input_builders = [runner.images for runner in runners.workers if runner.images]
        self.reads_images = bool(self._input_builders)

    @classmethod
    async def from_targets(
        cls,
        targets: Workers[LoadedTarget],
        taps: tuple[int, ...],
        mode: GraphMode,
        final: bool,
        context_length: int,
        fp8: bool,
    ) -> Self:
        """Make the source, with a runner for each loaded target on that target's executor.

        It gives the hidden states of the layers `taps` and, with `final`, the LM head's input too.
        """
        encoder = targets.workers[0].target.image_encoder
        pixels = encoder.new_queue() if encoder else None
        runners = await targets.run_on_all(
            lambda loaded: TargetRunner.from_loaded(
                loaded, taps, mode, final, context_length, pixels, fp8
            )
        )
        return cls(Workers(targets.executors, runners))

    def expect_images(self, groups: Sequence[RowGroup]) -> None:
        """Start preprocessing the images of a step's groups, and then those of the next step."""
        keys = [key for group in groups for key in group.images]
        keys += [key for group in groups for key in group.next_images]
        builders = self._input_builders
        # Any target may get a row, so only an image that all have in their caches is left out.
        builders[0].queue.expect(
            key for key in keys if not all(key in builder.encoder for builder in builders)
        )

    async def warm_up(self, tokens: Tensor | None) -> None:
        """Compile and capture each target's forward pass, on one executor at a time."""
        for executor, runner in self.runners.members:
            await executor.run(runner.warm_up, tokens)

    async def try_memory(self, row_length: int) -> None:
        """Have each target take all the memory that a long sample will."""
        await self.runners.run_on_all(lambda runner: runner.try_memory(row_length))

    def fill(self, tokens: Tensor, buffer: Buffer) -> Callable[[], Awaitable[None]]:
        """Have the next target write a row's hidden states into `buffer`.

        Returns a function that waits for that job.
        """
        executor, runner = next(self._round_robin)
        return executor.submit(runner.fill, tokens, buffer)

    def read(self, excerpted: ExcerptedSample, row_length: int) -> FillRow:
        """Give a sample to the next target, and return the function that fills its rows in turn."""
        executor, runner = next(self._round_robin)
        rows = runner.rows_of(excerpted, row_length)
        return lambda buffer: executor.submit(runner.fill_next, rows, buffer)

    async def confirm(self) -> None:
        """Do nothing: unlike a server's model, a local target changes only through the run."""

    async def busy_seconds(self) -> dict[str, float]:
        """Return the time that each target has spent computing since the last call, by executor."""
        return await self.runners.run_on_all_by_name(
            lambda runner: runner.graphs.busy.take_seconds()
        )
