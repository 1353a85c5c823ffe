"""Reading a server's /v1/models, and finding the target in that list."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from asyncdflash.serve.support import ADAPTER_MODEL_NAME
from asyncdflash.target.model_names import names_same_model


@dataclass(frozen=True)
class ListedModel:
    """One entry of /v1/models. A field that the server does not give is empty.

    Attributes:
        id: The name under which the model is served.
        root: The Hub id or path that vLLM loaded, whatever `--served-model-name` says.
        parent: For a LoRA adapter, the `id` of its base model.
        owned_by: The runtime, such as `sglang` or `llamacpp`.
        aliases: The further names that llama.cpp answers to.
        vocab_size: As llama.cpp reads it from the GGUF file.
        hidden_size: As llama.cpp reads it from the GGUF file.
    """

    id: str
    root: str = ""
    parent: str = ""
    owned_by: str = ""
    aliases: tuple[str, ...] = ()
    vocab_size: int | None = None
    hidden_size: int | None = None

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> Self:
        """Read an entry of /v1/models, ignoring the fields whose type is unexpected."""
        aliases = entry.get("aliases")
        meta = entry["meta"] if isinstance(entry.get("meta"), dict) else {}
        return cls(
            id=entry["id"],
            root=str(entry.get("root") or ""),
            parent=str(entry.get("parent") or ""),
            owned_by=str(entry.get("owned_by") or ""),
            aliases=tuple(aliases) if isinstance(aliases, list) else (),
            vocab_size=meta.get("n_vocab"),
            hidden_size=meta.get("n_embd"),
        )

    @property
    def request_name(self) -> str:
        """The `model` of a request for this entry. SGLang takes an adapter as `base:adapter`."""
        if self.parent and self.owned_by == "sglang":
            return f"{self.parent}:{self.id}"
        return self.id

    def answers_to(self, name: str) -> bool:
        """Return whether `name` is exactly one of the names under which this model is served."""
        return name in (self.id, self.request_name, *self.aliases)

    def is_named_like(self, name: str) -> bool:
        """Return whether its served name, or what it was loaded from, spells the model `name`."""
        return names_same_model(self.id, name) or names_same_model(self.root, name)


@dataclass(frozen=True)
class ServingCommandTarget:
    """What identifies the target on a server that one of asyncdflash's serving commands started.

    `gguf` is the file that llama.cpp is given. Its name may be anything, so the sizes must agree.
    """

    gguf: str
    vocab_size: int
    hidden_size: int


@dataclass(frozen=True)
class WantedModel:
    """The target to look for: `model`, with the LoRA `adapter` if it has one.

    `served_name` is the user's own word on what the server calls it, and overrides all else. With
    `own_command`, the generic names that asyncdflash's serving commands give are accepted too.
    """

    model: str
    adapter: str | None = None
    served_name: str | None = None
    own_command: ServingCommandTarget | None = None

    @property
    def name(self) -> str:
        """The name that the server is most likely to use."""
        return self.served_name or self.adapter or self.model


def parse_model_list(text: str) -> list[ListedModel]:
    """Read the body of /v1/models. The result is empty if it is no such list, as at a gateway."""
    try:
        entries = json.loads(text)["data"]
        return [ListedModel.from_json(entry) for entry in entries if isinstance(entry["id"], str)]
    except (ValueError, LookupError, TypeError, RecursionError):
        return []


def find_model(listed: Sequence[ListedModel], wanted: WantedModel) -> ListedModel | None:
    """Return the entry that serves the wanted model. An exact name wins over a similar one."""
    matches = [entry for entry in listed if _serves(entry, wanted, listed)]
    exact_matches = [entry for entry in matches if entry.answers_to(wanted.name)]
    return next(iter(exact_matches or matches), None)


def _serves(entry: ListedModel, wanted: WantedModel, listed: Sequence[ListedModel]) -> bool:
    """Return whether requests for `entry`, one of the `listed` models, reach the wanted model."""
    if wanted.served_name:
        return entry.answers_to(wanted.served_name) or entry.is_named_like(wanted.served_name)
    command = wanted.own_command
    # llama.cpp lists no adapters. It applies the one of its command to every request.
    if command and entry.owned_by == "llamacpp":
        return entry.is_named_like(wanted.model) or _is_gguf_of(command, entry)
    if not wanted.adapter:
        return not entry.parent and entry.is_named_like(wanted.model)
    if not entry.parent:  # A gateway lists an adapter like any other model.
        return entry.is_named_like(wanted.adapter)
    base_ids = [base.id for base in listed if base.is_named_like(wanted.model)]
    has_generic_name = command is not None and entry.id == ADAPTER_MODEL_NAME
    is_the_adapter = has_generic_name or entry.is_named_like(wanted.adapter)
    return is_the_adapter and entry.parent in base_ids


def _is_gguf_of(command: ServingCommandTarget, entry: ListedModel) -> bool:
    """Return whether llama.cpp's `entry` has the file name and the sizes of our command's GGUF."""
    return (
        entry.is_named_like(command.gguf)
        and entry.vocab_size == command.vocab_size
        and entry.hidden_size == command.hidden_size
    )
