"""Random conversations with branches, and rows that are scaled down to suit them."""

import numpy as np
import torch

from asyncdflash.data.store.tree import Tokens
from tests import tiny


def scale_down(patch):
    """A usual row has 32 tokens, a long one 64, and a chunk 24. A system prompt has 8 or more."""
    for name in ("config.settings", "data.chat.limits"):
        patch.setattr(f"asyncdflash.{name}.DEFAULT_MAX_SAMPLE_TOKENS", 32)
    patch.setattr("asyncdflash.train.row_layout._LONG_ROW_TOKENS", 64)
    patch.setattr("asyncdflash.train.row_layout.ROW_LENGTH_MULTIPLE", 8)
    patch.setattr("asyncdflash.train.prefill._CHUNK_TOKENS_WITHOUT_TRITON", 24)
    patch.setattr("asyncdflash.data.shared_prefixes._MIN_SHARED_PREFIX", 8)


def random_ids(length, rng):
    return rng.integers(len(tiny.SPECIAL), tiny.SHAPE["vocab_size"], length).astype(np.int32)


def random_tree(seed, segments=5, scale=1, system_prompt=()):
    """Each segment forks anywhere after the system prompt, and has one or two turns.

    A turn is tool output of up to 50 tokens, perhaps none, and a reply of up to 40, times `scale`.
    """
    rng = np.random.default_rng(seed)
    mask, branches = [False] * len(system_prompt), []
    depth = len(mask)
    for number in range(segments):
        if number:
            depth = int(rng.integers(max(len(system_prompt), depth - 60 * scale), depth + 1))
            branches.append([len(mask), depth])
        for _ in range(rng.integers(1, 3)):
            turn = [False] * scale * rng.choice([0, 3, 20, 50])
            turn += [True] * scale * rng.choice([1, 2, 7, 40])
            mask += turn
            depth += len(turn)
    ids = random_ids(len(mask), rng)
    ids[: len(system_prompt)] = system_prompt
    return Tokens(ids, np.array(mask), np.array(branches, np.int64).reshape(-1, 2))


def states_alone(model, record, taps):
    """Return transformers' hidden states of the tapped layers, and then the LM head's input."""
    ids = torch.from_numpy(record.ids)[None].long()
    states = model(ids, output_hidden_states=True, use_cache=False).hidden_states
    return torch.cat([*(states[tap + 1] for tap in taps), states[-1]], -1)[0]
