"""The errors that asyncdflash raises of its own."""


class InputError(ValueError):
    """A setting, a file or a model cannot be used. The message names which, and why."""


class RunError(RuntimeError):
    """A run that had started cannot go on."""
