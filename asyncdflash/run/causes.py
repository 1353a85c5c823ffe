"""The causes for which a command refuses to start, or fails, as `error.cause` gives them."""

from enum import Enum, auto


class OutputFault(Enum):
    """Why a command cannot write where it was told to."""

    HAS_FOREIGN_FILES = auto()
    HAS_DRAFTER_WITHOUT_CHECKPOINT = auto()
    HAS_NEWER_DRAFTER = auto()
    HAS_OTHER_KIND_OF_RUN = auto()
    IS_THE_ORIGIN = auto()
    IS_LOCKED = auto()


class RunFault(Enum):
    """Why a run cannot begin or finish."""

    PROCESS_IS_BUSY = auto()
    HAS_ENDED = auto()
    NOT_LIVE = auto()
    NO_CHECKPOINT = auto()
    TWO_ORIGINS = auto()
    UNREADABLE_ANCESTOR = auto()
    DATA_CHANGED = auto()
    WEIGHTS_NOT_FINITE = auto()
