"""vLLM's own connector for hidden states, with the two things that its CPU build lacks.

The connector asks for pinned memory, and polls a CUDA event.
All that it computes and writes is unchanged.
"""

from types import SimpleNamespace
from typing import Any

import torch
from vllm.distributed.kv_transfer.kv_connector.v1 import example_hidden_states_connector as stock


def _finished_event() -> SimpleNamespace:
    """Stand in for a CUDA event, which on a CPU has always completed."""
    return SimpleNamespace(record=lambda *_: None, synchronize=lambda: None, query=lambda: True)


def _empty_like(tensor: torch.Tensor, pin_memory: bool, **options: Any) -> torch.Tensor:
    """Call `torch.empty_like` without `pin_memory`, which a CPU build cannot honour."""
    return torch.empty_like(tensor, **options)


class _Overlay(SimpleNamespace):
    """A view of the module `behind`, in which the attributes that are given override its own."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.behind, name)


stock.torch = _Overlay(
    behind=torch, empty_like=_empty_like, cuda=_Overlay(behind=torch.cuda, Event=_finished_event)
)
ExampleHiddenStatesConnector = stock.ExampleHiddenStatesConnector
