"""What a person sees of a run. Everything here is a consumer of events."""

from asyncdflash.report.lines import ConsoleLogger, printable, render_as_json, render_for_terminal
from asyncdflash.report.reporter import Reporter
from asyncdflash.report.results import checked, findings, generated, summary

__all__ = [
    "ConsoleLogger",
    "Reporter",
    "checked",
    "findings",
    "generated",
    "printable",
    "render_as_json",
    "render_for_terminal",
    "summary",
]
