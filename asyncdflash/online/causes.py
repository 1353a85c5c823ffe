"""The causes for which a push or the proxy fails, as `error.cause` gives them."""

from enum import Enum, auto


class PushFault(Enum):
    """Why a drafter did not get into a server."""

    UNREACHABLE = auto()
    UNSUPPORTED_RUNTIME = auto()
    NOT_STARTED_FOR_PUSHES = auto()
    NO_DRAFTER = auto()
    OTHER_VERSION = auto()
    OTHER_SHAPE = auto()
    WEIGHTS_REFUSED = auto()
    ASLEEP = auto()
    SWAP_FAILED = auto()
    NO_METRICS = auto()


class ProxyFault(Enum):
    """Why the proxy cannot start."""

    MISSING_PACKAGE = auto()
    CANNOT_LISTEN = auto()
