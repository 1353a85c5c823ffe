"""Why settings are refused."""

from enum import Enum, auto


class BadSettings(Enum):
    """The `cause` of an InputError about the settings or about a recipe."""

    UNKNOWN_NAME = auto()
    # A run's saved settings have a name that this version does not know.
    FROM_NEWER_VERSION = auto()
    MISSING = auto()
    INVALID_VALUE = auto()
    # Each of two values is valid, but they cannot be used together.
    CONFLICT = auto()
    NESTED_TOO_DEEPLY = auto()
    NOT_A_RUN = auto()
    RECIPE_NOT_FOUND = auto()
    RECIPE_UNREADABLE = auto()
    RECIPE_NOT_UTF8 = auto()
    RECIPE_NOT_TOML = auto()
