"""A training sequence as a line that data.path reads, for `check --dump` and `live.record`."""

import json
from typing import Any

import numpy as np

from asyncdflash.data.chat.encoder import ChatEncoder
from asyncdflash.data.store.tree import Tokens
from asyncdflash.storage.run_dir import stored_image_path
from asyncdflash.target.image_ids import has_images, keys_in_ids, plain_ids


def token_line(chat: ChatEncoder, sequence: Tokens) -> str:
    """Return a line with `input_ids` as a server has them, `loss_mask`, and any `images` in order.

    The images are named by their paths in a run's folder.
    """
    ids, mask = sequence.ids, sequence.mask
    images: dict[str, Any] = {}
    if has_images(ids):
        if mask.any():  # A length limit may have cut an image that follows the last reply.
            length = np.flatnonzero(mask)[-1] + 1
            ids, mask = ids[:length], mask[:length]
        images["images"] = [stored_image_path(key) for key in keys_in_ids(ids)]
        ids = plain_ids(ids, chat.images.token_id)
    line = {"input_ids": ids.tolist(), "loss_mask": mask.astype(int).tolist(), **images}
    return json.dumps(line) + "\n"
