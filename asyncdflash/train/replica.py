"""One replica of the drafter: the forward and backward pass of a row."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from asyncdflash.drafter.dflash import DFlash
from asyncdflash.drafter.head import Float8Head, FrozenHead
from asyncdflash.drafter.parameters import ParameterSpec
from asyncdflash.drafter.variants import make_drafter
from asyncdflash.ops import fp8, kernels
from asyncdflash.runtime.graphs import Graphs
from asyncdflash.runtime.ring import Buffer
from asyncdflash.runtime.streams import StreamEvent
from asyncdflash.train.blocks import lay_out_blocks
from asyncdflash.train.distillation import Distillation, Teacher
from asyncdflash.train.flat_params import FlatLayout
from asyncdflash.train.loss import Loss
from asyncdflash.train.metrics import MetricSums
from asyncdflash.train.plan import Plan


def _add_gradient(total: Tensor, added: StreamEvent | None, triton: bool, weight: Tensor) -> None:
    assert weight.grad is not None
    (kernels.add_to if triton else Tensor.add_)(total, weight.grad)
    weight.grad = None
    if added is not None:
        added.record()


class Replica:
    """`weights` and `grads` are flat, as `layout` says. With an FP8 head, its layers are FP8 too.

    If it `has_peers`, in any process, `grad_added` tells when each gradient is complete.
    """

    def __init__(
        self,
        head: FrozenHead,
        plan: Plan,
        graphs: Graphs,
        tap_scales: Tensor | None = None,
        has_peers: bool = False,
        distillation: Distillation | None = None,
    ) -> None:
        self.graphs, self.config, self._head = graphs, head.config, head
        drafter, device = make_drafter(head.config), head.weight.device
        self.specs = drafter.parameter_specs(None if tap_scales is None else tap_scales.to(device))
        if plan.tuned:  # Or the first steps would go into undoing the logits' wide spread.
            self.specs["norm.weight"] = ParameterSpec(mean=1 / max(1, head.spread()))
        self.layout = layout = FlatLayout.of(drafter.shapes(), self.specs)
        self.weights = head.weight.new_zeros(layout.size)
        self.grads = head.weight.new_zeros(layout.size, dtype=torch.float32)
        self.grad_views = layout.views(self.grads)
        shared = self.specs if has_peers else {}
        self.grad_added = {name: StreamEvent(device, external=True) for name in shared}
        self._zero = torch.nn.Parameter(self.weights.new_zeros(()))
        self._teacher = Teacher(head, distillation, graphs.compile) if distillation else None
        # By a pass's anchor places. Twice as many have blocks of half the size.
        self._drafters: dict[int, tuple[DFlash, Loss]] = {}
        for count in plan.anchor_counts:
            drafter = self._drafter(head.config.block_size * plan.anchors // count)
            loss = Loss(drafter, head, plan.loss, graphs.compile, plan.exact_gradient)
            self._drafters[count // plan.passes] = drafter, loss
        self.sums = MetricSums(loss.metrics, device)
        self._run_forward = graphs.tree(self._forward)
        self._run_accumulate = graphs.capture(self._accumulate)

    def _drafter(self, block_size: int) -> DFlash:
        """It runs on `weights`, and adds to `grads`."""
        drafter = make_drafter(replace(self.config, block_size=block_size))
        drafter.adopt(self.layout.views(self.weights)).borrow(self._head)
        if isinstance(self._head, Float8Head):
            fp8.convert(drafter.layers, fp8.TrainedLinear)
        for name, weight in drafter.named_parameters():
            total, added = self.grad_views[name], self.grad_added.get(name)
            hook = partial(_add_gradient, total, added, self.graphs.triton)
            weight.register_post_accumulate_grad_hook(hook)
        for layer in drafter.layers:
            layer.forward = self.graphs.compile(layer.forward)
        return drafter

    def make_buffer(self, row_length: int) -> Buffer:
        """A place for one row's taps and, after them, the final states that distillation needs."""
        width = (len(self.config.taps) + bool(self._teacher)) * self.config.hidden_size
        return Buffer(self.weights.new_zeros(row_length, width))

    def forward_backward(
        self, tokens: Tensor, anchors: Tensor, buffer: Buffer, start: int = 0
    ) -> None:
        """Add one pass's gradient and metrics. Its taps begin at `start` of `buffer`."""
        with buffer.turn(self.grads.device) as taps:
            self._run_accumulate(tokens, anchors, taps[start : start + tokens.shape[1]])

    def discard_gradient(self) -> dict[str, float]:
        """Drop that of the rows since the last step, and return their metrics."""
        means = self.sums.means(self.sums.flat.cpu().double())
        self.grads.zero_()
        self.sums.flat.zero_()
        return {name: float(mean) for name, mean in means.items()}

    def _forward(
        self, tokens: Tensor, anchors: Tensor, taps: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        ids, (drafter, loss) = tokens[0][anchors[0]], self._drafters[anchors.shape[1]]
        positions, masks = lay_out_blocks(drafter.config, tokens[1], anchors[0], self.graphs.triton)
        taps, final = taps.tensor_split([drafter.fc.in_features], 1)
        labels, valid = drafter.labels(tokens[0], anchors[0], anchors[1])
        wanted = self._teacher(final, tokens, anchors, labels.shape[1]) if self._teacher else None
        # A zero that needs a gradient makes the first layer's input like the others', so that all
        # share one compiled layer.
        slots = self._head.embed(ids, drafter.config.block_size) + self._zero
        states = drafter(taps, slots, positions, masks)
        inputs = drafter.anchor_inputs(ids, taps, anchors[0], tokens[1][anchors[0]])
        return loss(states, inputs, labels, valid, wanted)

    def _accumulate(self, tokens: Tensor, anchors: Tensor, taps: Tensor) -> None:
        with torch.enable_grad():
            objective, sums = self._run_forward(tokens, anchors, taps)
        drafter, _ = self._drafters[anchors.shape[1]]
        torch.autograd.backward(objective, inputs=list(drafter.parameters()))
        self.sums.add(sums)
