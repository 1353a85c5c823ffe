"""The command line: a client of the public API, and the only place for uvloop, signals and logs."""

from asyncdflash.cli.process import main, script

__all__ = ["main", "script"]
