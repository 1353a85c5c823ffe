"""Checkpoints: what one holds and how it is written, finding one, and the rules of resuming."""

from asyncdflash.train.checkpoint.opening import last_saved_step as last_saved_step  # TRANSITIONAL
from asyncdflash.train.checkpoint.opening import (
    latest_checkpoint as latest_checkpoint,  # TRANSITIONAL
)
from asyncdflash.train.checkpoint.resume import binding_settings as binding_settings  # TRANSITIONAL
from asyncdflash.train.checkpoint.stored import Checkpoint as Checkpoint  # TRANSITIONAL
from asyncdflash.train.checkpoint.stored import (
    remove_partial_checkpoints as remove_partial_checkpoints,  # TRANSITIONAL
)
