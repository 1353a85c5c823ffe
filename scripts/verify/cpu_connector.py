"""vLLM's own connector for hidden states, with the two things that its CPU build lacks.

It asks for pinned memory, and polls an event. All that it computes and writes is unchanged.
"""

from types import SimpleNamespace
from typing import Any

import torch
from vllm.distributed.kv_transfer.kv_connector.v1 import example_hidden_states_connector as stock


def _event() -> SimpleNamespace:
    return SimpleNamespace(record=lambda *_: None, synchronize=lambda: None, query=lambda: True)


def _empty_like(tensor: torch.Tensor, pin_memory: bool, **options: Any) -> torch.Tensor:
    return torch.empty_like(tensor, **options)


class _Overlay(SimpleNamespace):
    """The module `behind`, but for its own attributes."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.behind, name)


stock.torch = _Overlay(
    behind=torch, empty_like=_empty_like, cuda=_Overlay(behind=torch.cuda, Event=_event)
)
ExampleHiddenStatesConnector = stock.ExampleHiddenStatesConnector
