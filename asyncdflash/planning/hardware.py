"""The machine that a cost is estimated for: this one, or one that has yet to be rented."""

import re
from itertools import chain
from typing import NamedTuple

import torch

from asyncdflash.config.settings import Settings
from asyncdflash.errors import InputError
from asyncdflash.planning.placement import Placement, place
from asyncdflash.runtime.devices import (
    capacity,
    check_precision,
    choose_dtype,
    describe,
    visible_devices,
)
from asyncdflash.runtime.graphs import check_mode
from asyncdflash.target.spec import TargetSpec


class Card(NamedTuple):
    """From its data sheet: GiB that a program gets, dense bf16 TFLOP/s, and TB/s; 0 is unknown."""

    name: str
    memory: float
    tflops: float = 0
    bandwidth: float = 0
    fp8: bool = True


CARDS = (
    Card("b200", 178, 2250, 7.7),
    Card("h200", 139, 989, 4.8),
    Card("h100", 79, 989, 3.35),
    Card("h100-nvl", 93, 835, 3.9),
    Card("h100-pcie", 79, 756, 2.0),
    Card("a100", 79, 312, 2.04, fp8=False),
    Card("a100-40gb", 39.4, 312, 1.56, fp8=False),
    Card("l40s", 44.4, 362, 0.86),
    Card("l4", 22, 121, 0.3),
    Card("a10g", 22, 70, 0.6, fp8=False),
    Card("5090", 31.4, 209, 1.79),
    Card("4090", 23.5, 165, 1.01),
    Card("3090", 23.5, 71, 0.94, fp8=False),
)
_DEFAULT_CARD = "h100"
_MOST_GPUS = 1024


class Machine(NamedTuple):
    """`card` is None for a CPU. `note` says why it is not this machine, unless that was asked."""

    card: Card | None
    placement: Placement
    target_dtype: torch.dtype
    drafter_dtype: torch.dtype
    note: str = ""
    planned: int = 0  # Its GPUs, if it is not this one.


def find_card(name: str) -> Card | None:
    """The one with most of its words in this name, which may be the driver's."""
    words = set(re.split(r"[^a-z0-9]+", name.lower().replace("rtx", " ")))
    named = (card for card in CARDS if words.issuperset(card.name.split("-")))
    return max(named, key=lambda card: len(card.name), default=None)


def this_machine(settings: Settings, spec: TargetSpec) -> Machine:
    """Refuses what a run here would."""
    placement = targets, drafters = place(settings, spec, trains=True)
    check_mode(settings.runtime.graphs, [*targets[0], *drafters])
    check_precision("target.precision", settings.target.precision, chain(*targets))
    check_precision("drafter.precision", settings.drafter.precision, drafters)
    card, device = None, drafters[0]
    if device.type == "cuda":
        card = find_card(describe(device)) or Card(describe(device), 0)
        card = card._replace(memory=capacity(device))
    target_dtype = choose_dtype(settings.target.precision, targets[0][0])
    return Machine(card, placement, target_dtype, choose_dtype(settings.drafter.precision, device))


def planned_machine(settings: Settings, spec: TargetSpec) -> Machine:
    """That of `plan.gpu`; or else this one, with any GPUs that the settings need and it lacks."""
    roles, here = (settings.target, settings.drafter), visible_devices()[:-1]
    precisions = [role.precision for role in roles]
    devices = [name for role in roles for name in role.devices or ()]
    named = max((int(x.partition(":")[2] or 0) + 1 for x in devices if x != "cpu"), default=0)
    split = settings.target.split
    needed = named if devices else split * (split > 1 or "fp8" in precisions)
    note = ""
    if settings.plan.gpu:
        card, count = _read_plan(settings.plan.gpu)
    elif needed <= len(here):
        return this_machine(settings, spec)
    else:
        own = find_card(describe(torch.device(here[0]))) if here else None
        card, count = own or default_card(), 0
        note = (
            f"these settings need {needed} GPU{'s' * (needed > 1)}, and this machine has "
            f"{len(here) or 'none'}; the estimate is for {card.name}, and plan.gpu names another"
        )
    if count and count < named:
        raise InputError(
            f"the devices go up to cuda:{named - 1}, and it has {count}", setting="plan.gpu"
        )
    for name, precision in zip(("target", "drafter"), precisions, strict=True):
        if precision == "fp8" and not card.fp8:
            raise InputError(f"{name}.precision: plan.gpu's {card.name} has no fp8; use auto")
    count = min(_MOST_GPUS, count or max(named, len(here), split))
    asked = settings if named else without_devices(settings)
    placement = place(asked, spec, True, count, card.memory)
    dtypes = (torch.float32 if x == "fp32" else torch.bfloat16 for x in precisions)
    return Machine(card, placement, next(dtypes), next(dtypes), note, count)


def serving_card(settings: Settings, device: torch.device) -> Card:
    """The GPU that a server is assumed to have: that of `plan.gpu`, or this one, or an H100."""
    if settings.plan.gpu:
        return _read_plan(settings.plan.gpu)[0]
    own = find_card(describe(device)) if device.type == "cuda" else None
    return own or default_card()


def default_card() -> Card:
    return _read_plan(_DEFAULT_CARD)[0]


def without_devices(settings: Settings, device: str | None = None) -> Settings:
    """A copy that names no device, or only this one."""
    settings = settings.model_copy(deep=True)
    settings.drafter.devices = [device] if device else None
    settings.target.devices = None if settings.target.server else settings.drafter.devices
    return settings


def for_reading(settings: Settings) -> Settings:
    """A copy that any machine accepts, for a job that loads no weights."""
    settings = without_devices(settings, "cpu")
    settings.target.split, settings.runtime.graphs = 1, "auto"
    for role in (settings.target, settings.drafter):
        role.precision = "bf16" if role.precision == "fp8" else role.precision
    return settings


def _read_plan(text: str) -> tuple[Card, int]:
    """A card, and how many if it says so."""
    # Any other number would be taken for a part of the card's name, and ignored.
    form = re.fullmatch(r"(?!\d+\s*[x*])([^:]+?)(?<![x*]\d)(?::([1-9]\d{0,2}))?", text.strip())
    if not (form and (card := find_card(form[1]))):
        raise InputError(
            f"plan.gpu should be one of {', '.join(card.name for card in CARDS)}, or several of "
            f"one, such as h100:8; got {text[:80]!r}"
        )
    return card, int(form[2] or 0)
