"""TRANSITIONAL: this module is now `earlier_runs`."""

from asyncdflash.data.store.earlier_runs import drafter_history as drafter_history  # TRANSITIONAL
from asyncdflash.data.store.earlier_runs import earlier_replies as earlier_replies  # TRANSITIONAL
from asyncdflash.data.store.earlier_runs import run_history as run_history  # TRANSITIONAL
from asyncdflash.data.store.earlier_runs import starting_history as starting_history  # TRANSITIONAL
from asyncdflash.data.store.earlier_runs import (
    unrecorded_history as unrecorded_history,  # TRANSITIONAL
)
