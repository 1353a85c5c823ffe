"""The command line's grammar: the commands, and a flag for each setting."""

import argparse
from collections.abc import Sequence
from typing import Any, Literal, NoReturn, get_args, get_origin

from pydantic.fields import FieldInfo

from asyncdflash.config.settings import Settings
from asyncdflash.config.sources import SHORT_FOR, closest, leaves
from asyncdflash.errors import InputError

_COMMANDS = {
    "run": "Check the data, regenerate, train, export and evaluate. Run again, it resumes.",
    "check": "Read the data and the target's tokenizer, and estimate what a run would cost.",
    "generate": "Only let the target write the replies.",
    "eval": "Measure --drafter.model by real speculative decoding, beside any --eval.compare.",
    "export": "Write a run's drafter from its newest checkpoint. The run can still be resumed.",
    "bench": "Measure served speed: of --bench.server, or of servers that --bench.launch starts.",
    "doctor": "Try the layout, the copies between devices and each graph mode on this machine.",
}
_PRECEDENCE = (
    "A flag beats a variable, which beats the recipe: --train.batch-tokens, "
    "ASYNCDFLASH_TRAIN__BATCH_TOKENS and batch_tokens under [train] are one setting."
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


class _Gather(argparse.Action):
    """Joins a list's words, as an unquoted glob or a repeated flag gives them, with commas."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        earlier = getattr(namespace, self.dest, None)
        setattr(namespace, self.dest, ",".join([earlier, *values] if earlier else values))


_LIST: dict[str, Any] = {"action": _Gather, "nargs": "+", "metavar": "ITEM"}


def parse(argv: Sequence[str] | None) -> dict[str, Any]:
    """The `command`, and the text of each flag that was given, by its setting's dotted name."""
    purpose = "Train a DFlash drafter for speculative decoding."
    root = _Parser(prog="asyncdflash", description=purpose)
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")
    flags = {}
    for command, purpose in _COMMANDS.items():
        parser = commands.add_parser(
            command,
            help=purpose,
            description=purpose,
            usage="%(prog)s [flags]",
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,
        )
        flags[command] = [flag for each in _add(parser, command) for flag in each.option_strings]
    given, unknown = root.parse_known_args(argv)
    if not unknown:
        return vars(given)
    # A stray word is not quoted, as it may be a key.
    wrong = next((word.partition("=")[0] for word in unknown if word.startswith("--")), None)
    if wrong is None:
        raise InputError("a word belongs to no flag: flags start with --, and spaces need quotes")
    meant = closest(wrong, flags[given.command])
    hint = f"; did you mean {meant}?" if meant else ""
    raise InputError(f"{wrong} is not a flag of asyncdflash {given.command}{hint}")


def _add(parser: argparse.ArgumentParser, command: str) -> list[argparse.Action]:
    if command == "doctor":
        purpose = "Each of cpu, cuda or cuda:N. Default: every GPU, or else the CPU."
        return [parser.add_argument("--devices", help=purpose, **_LIST)]
    if command == "export":  # It goes by the run's own settings.
        return [parser.add_argument("--output", metavar="RUN", required=True, help="Its folder.")]
    parser.epilog = _PRECEDENCE
    added = [parser.add_argument("--recipe", metavar="FILE", help="A TOML file of settings.")]
    if command == "check":
        purpose = "Write each sample's input_ids and loss_mask as JSON Lines."
        added.append(parser.add_argument("--dump", metavar="FILE", help=purpose))
    groups = {
        name: parser.add_argument_group(name, field.annotation.__doc__)
        for name, field in Settings.model_fields.items()
        if hasattr(field.annotation, "model_fields")
    }
    for name, field in leaves(Settings).items():
        spellings = [name.replace("_", "-"), *(k for k, full in SHORT_FOR.items() if full == name)]
        group = groups.get(name.partition(".")[0], parser)
        added.append(group.add_argument(*(f"--{s}" for s in spellings), dest=name, **_form(field)))
    return added


def _form(field: FieldInfo) -> dict[str, Any]:
    """How argparse takes a setting's words and describes it. `Settings` reads and checks them."""
    purpose, kind = field.description or "", field.annotation
    if isinstance(field.default, str | int | float) and field.default != "":
        purpose += f" Default: {str(field.default).lower()}."
    if bool in (kind, *get_args(kind)):
        return {"help": purpose, "nargs": "?", "const": "true", "metavar": "BOOL"}
    if get_origin(kind) is Literal:
        return {"help": purpose, "metavar": "|".join(get_args(kind))}
    if _is_collection(kind):
        return {"help": purpose, **_LIST}
    return {"help": purpose, "metavar": "VALUE"}


def _is_collection(kind: Any) -> bool:
    return get_origin(kind) in (list, dict) or any(map(_is_collection, get_args(kind)))
