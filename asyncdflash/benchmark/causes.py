"""The reasons for which `bench` refuses its settings, or gives up on a server."""

from enum import Enum, auto


class BenchCause(Enum):
    """The `cause` of an InputError or a RunError from `bench`."""

    # The settings
    NO_SERVER_GIVEN = auto()
    IMAGES_WITHOUT_CHAT = auto()
    NO_VISION_TOWER = auto()
    LAUNCH_WITH_SERVER = auto()
    NO_DRAFTER_GIVEN = auto()
    UNSUPPORTED_DRAFTER = auto()
    PROGRAM_NOT_FOUND = auto()
    # Starting a server
    STEP_FAILED = auto()
    EXITED_AT_START = auto()
    START_TIMEOUT = auto()
    # A running server
    UNREACHABLE = auto()
    STOPPED_ANSWERING = auto()
    TIMEOUT = auto()
    KEY_REFUSED = auto()
    ERROR_STATUS = auto()
    TARGET_NOT_LISTED = auto()
    NOT_A_COMPLETION = auto()
    FAILED_MID_REPLY = auto()
    NO_TOKEN_COUNT = auto()
    FALSE_TOKEN_COUNT = auto()
    ONLY_EMPTY_REPLIES = auto()
