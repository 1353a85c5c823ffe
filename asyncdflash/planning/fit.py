"""Whether a plan fits a machine's memory, and which `data.max_length` would if it does not."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from asyncdflash.config.settings import MAX_PACKED_ROW_TOKENS, Settings
from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.errors import InputError
from asyncdflash.planning.machine import Machine
from asyncdflash.planning.memory import MemoryFault, peak_memory_by_device, plan_memory
from asyncdflash.planning.precision import Fp8Roles, certain_fp8, target_gains_from_fp8
from asyncdflash.runtime.devices import total_memory_gib
from asyncdflash.target.spec import TargetSpec
from asyncdflash.train.plan import Plan, anchors_per_row

# The values of `data.max_length` that are tried fall by this factor, in multiples of this length.
_LENGTH_FACTOR = 0.85
_LENGTH_MULTIPLE = 256
# By default the target keeps an FP8 copy of its weights only if a GPU is then at most this full.
# The rest is for the estimate's error, and for evaluating during training.
_MAX_SHARE_WITH_FP8_COPY = 0.75

_UNSET_REMARK = (
    "Without data.max_length, rows are fitted to the samples and outliers are cut, which can need "
    "less memory too"
)


class Misfit(NamedTuple):
    """A device that has too little memory for a plan. Sizes are in GiB."""

    plan: Plan
    device: torch.device
    needed: float
    capacity: float
    # A value of `data.max_length` with which the job fits, if one was found.
    max_length: int | None
    # Further sentences for the user, such as what the plan assumes of unwritten replies.
    remarks: tuple[str, ...] = ()

    @property
    def advice(self) -> str:
        """Say how to make the job fit."""
        other_ways = "take more GPUs or a quantised target"
        if self.max_length is None:
            return other_ways
        return (
            f"set data.max_length to {self.max_length}, which cuts longer samples and skips longer "
            f"prompts, or {other_ways}. Up to {MAX_PACKED_ROW_TOKENS:,}, data.max_length is also "
            "the length of a row, so such a value can need more memory than a higher one"
        )

    @property
    def message(self) -> str:
        """Say what does not fit, and how to make it."""
        shape = f"rows of {self.plan.row_length:,} tokens"
        if self.plan.context_length:
            shape += f" and conversations of up to {self.plan.context_length:,}"
        message = (
            f"the job does not fit: {self.device} needs {self.needed:.1f} GiB for {shape}, and "
            f"has {self.capacity:.1f}; {self.advice}"
        )
        return ". ".join([message, *self.remarks])

    def refuse_if_long_or_branched(self, settings: Settings) -> None:
        """Refuse a plan with long or branched samples. For other data, start-up is the judge.

        That includes short samples that are read in chunks only to skip their system prompt.
        """
        plan = self.plan
        is_long = plan.context_length > min(plan.row_length, settings.data.max_sample_tokens)
        if is_long or (plan.context_length and not plan.splits_branches):
            raise InputError(
                self.message, setting="data.max_length", cause=MemoryFault.CONTEXT_TOO_LONG
            )


@dataclass(frozen=True)
class MemoryJudge:
    """The memory of one job's plans on one machine, which each of torchrun's `processes` has."""

    settings: Settings
    spec: TargetSpec
    config: DrafterConfig
    machine: Machine
    processes: int

    def fp8(self, plan: Plan) -> Fp8Roles:
        """Return which models use FP8 in a run on files that has its GPUs to itself.

        With "auto", the target's FP8 copy never makes a plan too large.
        """
        certain = certain_fp8(self.settings, self.spec, self.machine.has_fp8)
        if not target_gains_from_fp8(self.settings, self.spec, self.machine.has_fp8):
            return certain
        with_target = certain._replace(target=True)
        is_tight = self._device_over(self._memory_with(plan, with_target), _MAX_SHARE_WITH_FP8_COPY)
        return certain if is_tight else with_target

    def memory_plan(self, plan: Plan) -> dict[str, float]:
        """Return the GiB that each part of training takes under this plan."""
        return self._memory_with(plan, self.fp8(plan))

    def _memory_with(self, plan: Plan, fp8: Fp8Roles) -> dict[str, float]:
        return plan_memory(
            self.settings,
            self.spec,
            self.config,
            (plan.row_length, plan.anchors),
            self.machine.target_dtype,
            self.machine.drafter_dtype,
            fp8,
            plan.context_length,
            plan.has_packed_rows,
            averages_weights=bool(plan.averaged_steps),
        )

    def misfit(self, plan: Plan) -> Misfit | None:
        """Return the first device that cannot hold the plan, or None if all can."""
        shortage = self._shortage(plan)
        if shortage is None:
            return None
        remarks = (_UNSET_REMARK,) if self.settings.data.max_length else ()
        return Misfit(plan, *shortage, self._max_length_that_fits(plan), remarks)

    def _shortage(self, plan: Plan) -> tuple[torch.device, float, float] | None:
        """Return a device whose peak is over its memory, with both in GiB."""
        return self._device_over(self.memory_plan(plan), share=1)

    def _device_over(
        self, memory_plan: dict[str, float], share: float
    ) -> tuple[torch.device, float, float] | None:
        """Return a device whose peak is over this share of its memory, as `_shortage` does."""
        machine = self.machine
        peaks = peak_memory_by_device(memory_plan, self.spec, machine, self.processes)
        for device, needed in peaks.items():
            if machine.gpu and machine.planned_gpus and device.type == "cuda":
                capacity = machine.gpu.memory_gib
            else:
                capacity = total_memory_gib(device)
            if needed > share * capacity:
                return device, needed, capacity
        return None

    def _max_length_that_fits(self, plan: Plan) -> int | None:
        """Try ever lower values of `data.max_length`, and return the first that fits."""
        length = plan.max_depth
        while length := int(length * _LENGTH_FACTOR) // _LENGTH_MULTIPLE * _LENGTH_MULTIPLE:
            if not self._shortage(self._with_max_length(plan, length)):
                return length
        return None

    def _with_max_length(self, plan: Plan, length: int) -> Plan:
        """Return the largest shapes that the plan can have with this `data.max_length`."""
        context_length = length if plan.context_length else 0
        plan = replace(plan, context_length=context_length, packed_limit=None)
        if length > MAX_PACKED_ROW_TOKENS:
            return plan
        # Every path now fits a row, so only branches that share their prefixes need the KV cache.
        return replace(
            plan,
            row_length=length,
            anchors=anchors_per_row(self.settings, length, trained_share=1),
            context_length=0 if plan.splits_branches else context_length,
        )
