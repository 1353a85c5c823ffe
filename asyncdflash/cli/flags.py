"""The command line's grammar and help: the commands, and a flag for each setting."""

import argparse
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, NoReturn, get_args, get_origin

from pydantic.fields import FieldInfo

from asyncdflash import __version__
from asyncdflash.config.names import SHORT_NAMES, closest_name, did_you_mean, fields_by_dotted_name
from asyncdflash.config.recipes import installed_recipe_names
from asyncdflash.config.settings import Settings
from asyncdflash.errors import InputError

_SETTINGS = fields_by_dotted_name(Settings)
# Each section's one-line description, by its name.
_SECTIONS = {
    name: field.annotation.__doc__
    for name, field in Settings.model_fields.items()
    if name not in _SETTINGS
}
_MORE_HELP = (
    "Every setting is a flag. --help all lists them, and --help SECTION those of one section: "
    f"{', '.join(_SECTIONS)}."
)
_PRECEDENCE = (
    "A flag overrides a variable, which overrides the recipe: --train.batch-tokens, "
    "ASYNCDFLASH_TRAIN__BATCH_TOKENS and batch_tokens under [train] are one setting."
)
_HELP_COLUMN = 30


class _Command(NamedTuple):
    """A subcommand's help text. A command with no `main_settings` takes no settings as flags."""

    summary: str
    usage: str
    # What plain --help shows, in this order. The command accepts every other setting too.
    main_settings: Sequence[str] = ()


def _settings_in(section: str) -> list[str]:
    return [name for name in _SETTINGS if name.startswith(f"{section}.")]


_COMMANDS = {
    "run": _Command(
        "Write replies, then train, export and evaluate a drafter. Run it again to resume.",
        "--target MODEL --data FILE [flags]",
        [
            "target.model",
            "data.path",
            "output",
            "continue_from",
            "drafter.model",
            "target.adapter",
            "data.self_prompts",
            "data.limit",
            "data.template_args",
            "train.epochs",
            "train.steps",
            "train.minutes",
        ],
    ),
    "check": _Command(
        "Check the data, and estimate a run's memory and time, without loading the weights.",
        "--target MODEL --data FILE [flags]",
        [
            *_settings_in("plan"),
            "target.model",
            "data.path",
            "data.limit",
            "data.max_length",
            "data.prompt_column",
            "data.reply_column",
            "data.roles",
        ],
    ),
    "generate": _Command(
        "Have the target write the replies, without training.",
        "--target MODEL --data FILE [flags]",
        [*_settings_in("generate"), "target.model", "data.path", "output"],
    ),
    "eval": _Command(
        "Measure a drafter by real speculative decoding, beside any in --eval.compare.",
        "--target MODEL --drafter.model DRAFTER --eval.path FILE [flags]",
        [
            "drafter.model",
            *(name for name in _settings_in("eval") if name != "eval.every"),
            "target.model",
            "output",
            "serve.concurrency",
            "serve.push",
        ],
    ),
    "export": _Command(
        "Write a run's drafter from its newest checkpoint. The run can still be resumed.",
        "--output RUN",
    ),
    "bench": _Command(
        "Measure the speed of a running server, or of servers that it starts.",
        "--output RUN (--bench.launch RUNTIME | --bench.server URL) [flags]",
        [*_settings_in("bench"), "output", "target.model", "drafter.model", "eval.path"],
    ),
    "push": _Command(
        "Replace the drafter in a running vLLM, without losing a request.",
        "--drafter.model DRAFTER --serve.url URL",
        ["drafter.model", "serve.url"],
    ),
    "proxy": _Command(
        "Forward requests to a server, and train its drafter on them.",
        "--target MODEL --proxy.upstream URL [--proxy.push] [flags]",
        [*_settings_in("proxy"), "target.model", "target.watch", "drafter.model", "output"],
    ),
    "doctor": _Command(
        "Test this machine: the device layout, copies between devices, and each graph mode.",
        "[--devices DEVICE ...]",
    ),
}


def parse(argv: Sequence[str] | None) -> dict[str, Any]:
    """Parse a command line into its `command` and the text of each flag that was given.

    The keys are the settings' dotted names, and `recipe`, `dump` or `devices`. The values are not
    validated yet. Raises InputError for bad usage, and exits after --help or --version.
    """
    root = _Parser(
        prog="asyncdflash",
        description="Train a DFlash drafter for speculative decoding.",
        epilog="asyncdflash COMMAND --help shows a command's flags.",
    )
    root.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    subparsers = root.add_subparsers(dest="command", required=True, metavar="COMMAND")
    accepted_flags = {}
    for name, command in _COMMANDS.items():
        parser = subparsers.add_parser(name, help=command.summary, **_parser_options(command))
        actions = _add_own_flags(parser, name)
        if command.main_settings:
            parser.add_argument(
                "-h", "--help", action=_ShowHelp, nargs="?", choices=["all", *_SECTIONS]
            )
            parser.set_defaults(command=name)
            actions += _add_setting_flags(parser, _SETTINGS)
        accepted_flags[name] = [flag for action in actions for flag in action.option_strings]

    given, unknown_words = root.parse_known_args(argv)
    if unknown_words:
        raise _unknown_words_error(unknown_words, given.command, accepted_flags[given.command])
    return vars(given)


def parse_settings(words: Sequence[str]) -> dict[str, Any]:
    """Parse flags such as `--train.lr 1e-3`, with no command, into arguments for `Settings`.

    This is for scripts that take the same flags as `asyncdflash run`.
    """
    given = parse(["run", *words])
    del given["command"]
    return given


class _Parser(argparse.ArgumentParser):
    """A parser that raises InputError for bad usage, where argparse would print and exit."""

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


class _JoinWithCommas(argparse.Action):
    """An action that stores `--flag a b --flag c` as "a,b,c", which the settings then parse."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        earlier = getattr(namespace, self.dest, None)
        setattr(namespace, self.dest, ",".join([earlier, *values] if earlier else values))


class _ShowHelp(argparse.Action):
    """The action of `--help [all|SECTION]`, which prints a command's help and exits."""

    def __call__(self, parser: Any, namespace: Any, topic: Any, option_string: Any = None) -> None:
        print(_format_help(namespace.command, topic), end="")
        parser.exit()


_LIST_OPTIONS: dict[str, Any] = {"action": _JoinWithCommas, "nargs": "+", "metavar": "ITEM"}


def _parser_options(command: _Command) -> dict[str, Any]:
    """Return the arguments of `ArgumentParser` for a subcommand."""
    return {
        "description": command.summary,
        "usage": f"%(prog)s {command.usage}",
        "add_help": not command.main_settings,  # A command with settings uses `_ShowHelp` instead.
        "allow_abbrev": False,
        # A flag that is not given must stay absent, or it would override the other sources.
        "argument_default": argparse.SUPPRESS,
        "formatter_class": partial(argparse.HelpFormatter, max_help_position=_HELP_COLUMN),
    }


def _format_help(command_name: str, topic: str | None) -> str:
    """Return a command's help: its main flags, or the settings of `topic`, a section or "all".

    The text comes from a second parser, which has only the flags to show.
    """
    command = _COMMANDS[command_name]
    parser = _Parser(
        prog=f"asyncdflash {command_name}",
        epilog=_PRECEDENCE if topic else _MORE_HELP,
        **_parser_options(command),
    )
    if topic is None:
        _add_setting_flags(parser, command.main_settings)
        _add_own_flags(parser, command_name)
    elif topic == "all":
        _add_own_flags(parser, command_name)
        _add_setting_flags(parser, [name for name in _SETTINGS if "." not in name])
    for section, description in _SECTIONS.items():
        if topic in (section, "all"):
            group = parser.add_argument_group(section, description)
            _add_setting_flags(group, _settings_in(section))
    return parser.format_help()


def _add_own_flags(parser: argparse.ArgumentParser, command_name: str) -> list[argparse.Action]:
    """Add the flags of this command that are not made from the settings, and return them."""
    if command_name == "doctor":
        text = "The devices to test: cpu, cuda or cuda:N. Default: every GPU, or else the CPU."
        return [parser.add_argument("--devices", help=text, **_LIST_OPTIONS)]
    if command_name == "export":
        text = "The run's folder. The export follows the settings that are saved there."
        return [parser.add_argument("--output", metavar="RUN", required=True, help=text)]

    text = f"A TOML file of settings, or one of: {', '.join(installed_recipe_names())}."
    actions = [parser.add_argument("--recipe", metavar="FILE|NAME", help=text)]
    if command_name == "check":
        text = "Write each sample's input_ids and loss_mask to this file, as JSON Lines."
        actions.append(parser.add_argument("--dump", metavar="FILE", help=text))
    return actions


def _add_setting_flags(
    parser: argparse._ActionsContainer, settings: Iterable[str]
) -> list[argparse.Action]:
    """Add a flag for each of these dotted names, such as --train.batch-tokens, and return them."""
    actions = []
    for setting in settings:
        flags = [f"--{short}" for short, full in SHORT_NAMES.items() if full == setting]
        flags.append(f"--{setting.replace('_', '-')}")
        field = _SETTINGS[setting]
        options = _value_options(field.annotation)
        actions.append(parser.add_argument(*flags, dest=setting, help=_help_text(field), **options))
    return actions


def _help_text(field: FieldInfo) -> str:
    """Return a setting's docstring, followed by its default if that is a plain value."""
    text = field.description or ""
    if isinstance(field.default, str | int | float) and field.default != "":
        text += f" Default: {str(field.default).lower()}."
    return text


def _value_options(annotation: Any) -> dict[str, Any]:
    """Return the `add_argument` options that collect the words of a setting of this type."""
    if bool in (annotation, *get_args(annotation)):
        return {"nargs": "?", "const": "true", "metavar": "BOOL"}
    if _is_collection(annotation):
        return _LIST_OPTIONS
    # The choices are the annotation itself, or one member of a union with None.
    for member in (annotation, *get_args(annotation)):
        if get_origin(member) is Literal:
            return {"metavar": "|".join(get_args(member))}
    return {"metavar": "VALUE"}


def _is_collection(annotation: Any) -> bool:
    """Return whether a type is a list or a dict, perhaps inside `Annotated` or a union."""
    if get_origin(annotation) in (list, dict):
        return True
    return any(_is_collection(argument) for argument in get_args(annotation))


def _unknown_words_error(
    words: Sequence[str], command_name: str, accepted_flags: Sequence[str]
) -> InputError:
    """Return the error for unparsed arguments. It quotes no value, since one may be an API key."""
    unknown_flags = [word.partition("=")[0] for word in words if word.startswith("--")]
    if not unknown_flags:
        return InputError("a word belongs to no flag: flags start with --, and spaces need quotes")
    flag = unknown_flags[0]
    hint = did_you_mean(closest_name(flag, accepted_flags))
    return InputError(f"{flag} is not a flag of asyncdflash {command_name}{hint}")
