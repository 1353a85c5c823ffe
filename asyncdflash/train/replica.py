"""One data-parallel replica of the drafter: the forward and backward pass of a micro-batch."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from asyncdflash.drafter.dflash import DFlash
from asyncdflash.drafter.head import Float8Head, FrozenHead
from asyncdflash.drafter.parameters import ParameterSpec
from asyncdflash.drafter.variants import make_drafter
from asyncdflash.ops import fp8
from asyncdflash.runtime.graphs import Graphs
from asyncdflash.runtime.ring import Buffer
from asyncdflash.runtime.streams import StreamEvent
from asyncdflash.train.blocks import lay_out_blocks
from asyncdflash.train.distillation import Distillation, Teacher
from asyncdflash.train.flat_params import FlatLayout
from asyncdflash.train.loss import Loss
from asyncdflash.train.metrics import MetricSums
from asyncdflash.train.plan import Plan


def _accumulate_grad(fp32_grad: Tensor, ready: StreamEvent | None, parameter: Tensor) -> None:
    """Add a parameter's new gradient to `fp32_grad`, free it, and record `ready`: a grad hook."""
    assert parameter.grad is not None
    fp32_grad.add_(parameter.grad)
    parameter.grad = None
    if ready is not None:
        ready.record()


class Replica:
    """One device's copy of the drafter, which accumulates the gradient of micro-batches.

    With an FP8 LM head, the drafter's layers compute in FP8 too. `tap_scales` [taps · hidden] bring
    the channels of the target's hidden states to one size. Only `train.tuned` uses them.

    Attributes:
        weights: All parameters, flat as `layout` says, in the dtype of the computation.
        grads: Their accumulated gradients, flat and in fp32.
        grad_ready: By parameter, the event after which its gradient is complete. It is empty
            unless the replica `has_peers`, in this process or another.
        sums: The metrics of the micro-batches since the last step.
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
        self.graphs = graphs
        self.config = head.config
        self.head = head
        device = head.weight.device

        meta_drafter = make_drafter(head.config)
        if tap_scales is not None:
            tap_scales = tap_scales.to(device)
        self.specs = meta_drafter.parameter_specs(tap_scales)
        if plan.tuned:
            # `train.tuned` replaces the paper's initialisation. The final norm starts small enough
            # for logits of at most unit variance, as larger ones cost early steps.
            self.specs["norm.weight"] = ParameterSpec(mean=1 / max(1, head.logit_std()))
        self.layout = FlatLayout.of(meta_drafter.parameter_shapes(), self.specs)
        self.weights = head.weight.new_zeros(self.layout.size)
        self.grads = head.weight.new_zeros(self.layout.size, dtype=torch.float32)
        self.grad_ready: dict[str, StreamEvent] = {}
        if has_peers:
            self.grad_ready = {name: StreamEvent(device, external=True) for name in self.specs}
        # Never trained. It makes the first layer's input need a gradient, so layers compile alike.
        self._zero_with_grad = torch.nn.Parameter(self.weights.new_zeros(()))

        self._teacher = None
        if distillation:
            top_k = plan.loss_config.teacher_top_k
            self._teacher = Teacher(head, distillation, graphs.compile, top_k)

        # By the anchors in a micro-batch. The curriculum's has twice as many, in half-size blocks.
        self._drafter_and_loss: dict[int, tuple[DFlash, Loss]] = {}
        for row_anchors in plan.anchor_counts:
            drafter = self._make_drafter(head.config.block_size * plan.anchors // row_anchors)
            loss = Loss(
                drafter, head, plan.loss, graphs.compile, plan.exact_gradient, plan.loss_config
            )
            self._drafter_and_loss[row_anchors // plan.micro_batches] = drafter, loss
        self.sums = MetricSums(loss.metrics, device)
        # At most one of these makes a CUDA graph, as `runtime.graphs` says: "trees" compiles the
        # forward pass for CUDAGraph Trees, and "manual" captures forward and backward together.
        self._run_forward = graphs.compile_for_cudagraph_trees(self._forward)
        self._run_accumulate = graphs.capture(self._accumulate)

    def _make_drafter(self, block_size: int) -> DFlash:
        """Build a drafter whose parameters are views of `weights`, and which adds to `grads`.

        The drafters of all block sizes thus share their parameters.
        """
        drafter = make_drafter(replace(self.config, block_size=block_size))
        drafter.assign_weights(self.layout.views(self.weights))
        drafter.attach_frozen_head(self.head)
        if isinstance(self.head, Float8Head):
            fp8.convert_linears(drafter.layers, fp8.TrainedLinear)
        grad_views = self.layout.views(self.grads)
        for name, parameter in drafter.named_parameters():
            ready = self.grad_ready.get(name)
            hook = partial(_accumulate_grad, grad_views[name], ready)
            parameter.register_post_accumulate_grad_hook(hook)
        for layer in drafter.layers:
            layer.forward = self.graphs.compile(layer.forward)
        return drafter

    def make_buffer(self, row_length: int) -> Buffer:
        """Allocate room for the target's hidden states of one row: [row_length, layers · hidden].

        The tapped layers come first. For distillation, the input of the target's LM head follows.
        """
        layers = len(self.config.taps) + (1 if self._teacher else 0)
        return Buffer(self.weights.new_zeros(row_length, layers * self.config.hidden_size))

    def forward_backward(
        self, tokens: Tensor, anchors: Tensor, buffer: Buffer, start: int = 0
    ) -> None:
        """Add one micro-batch's gradient to `grads`, and its metrics to `sums`.

        `tokens` [2, length] has the ids and the positions. `anchors` [3, blocks] has each anchor's
        index in `tokens`, its number of labels, and its offset in its reply. `buffer` holds the
        target's hidden states for the whole row, in which these tokens begin at `start`.
        """
        with buffer.turn(self.grads.device) as hidden_states:
            self._run_accumulate(tokens, anchors, hidden_states[start : start + tokens.shape[1]])

    def finish_validation(self) -> dict[str, float]:
        """End a validation: drop the gradient since the last step, and return the mean metrics."""
        means = self.sums.means(self.sums.flat.cpu().double())
        self.grads.zero_()
        self.sums.flat.zero_()
        return {name: float(mean) for name, mean in means.items()}

    def _forward(
        self, tokens: Tensor, anchors: Tensor, hidden_states: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Run the drafter on one micro-batch. Return the scalar for backward, and metrics' sums.

        `tokens` [2, length] has ids and positions. `anchors` [3, blocks] starts with each anchor's
        index and its number of labels. `hidden_states` [length, layers · hidden] are the target's.
        """
        ids = tokens[0]
        positions = tokens[1]
        anchor_indexes = anchors[0]
        label_counts = anchors[1]
        anchor_ids = ids[anchor_indexes]
        drafter, loss = self._drafter_and_loss[anchors.shape[1]]

        all_positions, masks = lay_out_blocks(
            drafter.config, positions, anchor_indexes, self.graphs.triton
        )
        tap_states, final_states = hidden_states.tensor_split([drafter.fc.in_features], 1)
        labels, valid = drafter.labels(ids, anchor_indexes, label_counts)
        teacher = None
        if self._teacher:
            teacher = self._teacher(final_states, tokens, anchors, labels.shape[1])
        # Adding a zero that needs a gradient makes the first layer's input like the others', so
        # that all share one compiled layer.
        slots = self.head.embed_blocks(anchor_ids, drafter.config.block_size) + self._zero_with_grad
        states = drafter(tap_states, slots, all_positions, masks)
        anchor_inputs = drafter.anchor_inputs(
            anchor_ids, tap_states, anchor_indexes, positions[anchor_indexes]
        )
        return loss(states, anchor_inputs, labels, valid, teacher)

    def _accumulate(self, tokens: Tensor, anchors: Tensor, hidden_states: Tensor) -> None:
        """Run forward and backward on one micro-batch. Hooks add its gradient to `grads`."""
        with torch.enable_grad():
            objective, sums = self._run_forward(tokens, anchors, hidden_states)
        drafter, _ = self._drafter_and_loss[anchors.shape[1]]
        torch.autograd.backward(objective, inputs=list(drafter.parameters()))
        self.sums.add(sums)
