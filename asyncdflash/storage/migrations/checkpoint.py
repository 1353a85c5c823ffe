"""Reading `checkpoint.json` in each of its earlier formats.

The names and numbers here are literals on purpose. They record what the code of that format did,
and must not follow today's defaults.
"""

from collections.abc import Callable
from typing import Any

Stored = dict[str, Any]

FORMAT = 5


def migrate(stored: Stored, version: int, was_unpacked: Callable[[], bool]) -> Stored:
    """Bring the contents of a `checkpoint.json` of format `version` up to `FORMAT`.

    The first release did not record whether samples shared a row. For its checkpoints,
    `was_unpacked` is asked whether it trained this target with one sample to a row.
    """
    if version < 1:
        raise ValueError(f"there is no format {version}")
    if version <= 1:
        stored = _from_format_1(stored, was_unpacked)
    if version <= 2:
        stored = _from_format_2(stored)
    if version <= 3:
        stored = _from_format_3(stored)
    if version <= 4:
        stored = _from_format_4(stored)
    return stored


def _from_format_1(stored: Stored, was_unpacked: Callable[[], bool]) -> Stored:
    """Fill in what release ee957a5 did not record, and move the target's identity to its own key.

    Release 7195fb6 wrote format 1 too, with more fields. Those keep their stored values.
    """
    unrecorded_plan = {
        "exact_gradient": False,
        "passes": 1,
        "curriculum": 0,
        "halved_steps": 0,
        "epoch_steps": None,
        "asked_decay": None,
        "distills": False,
    }
    unrecorded_settings = {
        "continue_from": None,
        "drafter.kv_heads": None,
        "drafter.intermediate_size": None,
        "train.curriculum": None,
        "train.distill": False,
        "train.exact_gradient": False,
        "train.weight_decay": None,
    }
    identity_keys = (
        "target.model",
        "target.revision",
        "target.adapter",
        "the target's weights",
        "the target's config.json",
    )
    plan = unrecorded_plan | stored["plan"]
    if "packs" not in plan:
        plan["packs"] = not was_unpacked()
    settings = unrecorded_settings | stored["settings"]
    target = {key: settings.pop(key) for key in identity_keys if key in settings}
    return stored | {"plan": plan, "settings": settings, "target": target}


def _from_format_2(stored: Stored) -> Stored:
    """Add the hyperparameters that were constants in formats 1 and 2, and the given settings."""
    plan = dict(stored["plan"])
    tuned = plan["tuned"]  # train.tuned with Muon: our hyperparameters, not the published ones.

    asked_decay = plan.pop("asked_decay")  # train.weight_decay, if the user set it
    epoch_steps = plan.pop("epoch_steps")
    if asked_decay is not None:
        plan |= {"weight_decay": asked_decay, "epoch_steps": None}
    elif tuned and epoch_steps:
        # The decay's timescale, 1 / (lr * weight_decay) steps, was three epochs.
        weight_decay = min(max(1 / (3 * epoch_steps * plan["lr"]), 0.1), 1)
        plan |= {"weight_decay": weight_decay, "epoch_steps": epoch_steps}
    else:
        plan |= {"weight_decay": 0.1 if tuned else 0, "epoch_steps": None}

    plan["micro_batches"] = plan.pop("passes")
    plan["max_grad_norm"] = 1.0
    plan["schedule"] = {
        "kind": "wsd" if tuned else "cosine",
        "warmup_share": 0.04,
        "decay_share": 0.5,
        "endless_warmup_steps": 20,
        "endless_floor": 0.2,
    }
    plan["muon"] = {
        "initial_momentum": 0.8 if tuned else 0.95,
        "final_momentum": 0.95,
        "momentum_ramp": 6,
        "update_rms": 0.2,
        "adamw_lr_share": 0.5,
    }
    plan["adamw"] = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8}
    plan["loss_config"] = {
        "max_exact_vocabulary": 16_384,
        "gradient_samples": 32,
        "decay_lengths": {"16": 7.0, "10": 5.0, "8": 4.0},
        "decay_length_per_slot": 7 / 16,
        "teacher_top_k": 8,
    }

    defaults = {
        "data.self_prompts": 0,
        "data.replies": "auto",
        "generate.max_new_tokens": 2048,
        "train.seed": 0,
        "train.optimizer": "muon",
        "train.tuned": True,
        "train.loss": "dpace",
        "train.distill": False,
        "train.exact_gradient": False,
    }
    # These formats did not record which settings the user gave, so any non-default value counts.
    given_settings = [
        name
        for name, value in stored["settings"].items()
        if value not in (None, [], {}) and value != defaults.get(name)
    ]
    return stored | {"plan": plan, "given_settings": given_settings}


def _from_format_3(stored: Stored) -> Stored:
    """Record that the target read no sample in chunks: one longer than a row was cut."""
    all_packed = {"context_length": 0, "packed_limit": None, "group_rows": 1}
    return stored | {"plan": stored["plan"] | all_packed}


def _from_format_4(stored: Stored) -> Stored:
    """Record that the target read every branched sample in chunks, however short it was."""
    return stored | {"plan": stored["plan"] | {"splits_branches": False}}
