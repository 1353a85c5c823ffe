"""Reading `checkpoint.json` of format 1, which the releases ee957a5 and 7195fb6 wrote.

The names and numbers here are literals on purpose. They record what the code of those releases did,
and must not follow today's defaults.
"""

from collections.abc import Callable
from typing import Any

Stored = dict[str, Any]

FORMAT = 6
# No release wrote these, and they are refused.
UNRELEASED_FORMATS = (2, 3, 4, 5)


def migrate(stored: Stored, version: int, was_unpacked: Callable[[], bool]) -> Stored:
    """Bring the contents of a `checkpoint.json` of format `version` up to `FORMAT`.

    The first release did not record whether samples shared a row. For its checkpoints,
    `was_unpacked` is asked whether it trained this target with one sample to a row.
    """
    if version == FORMAT:
        return stored
    if version != 1:
        raise ValueError(f"there is no format {version}")
    settings, target = _settings_and_target(stored["settings"])
    return stored | {
        "plan": _plan(stored["plan"], was_unpacked),
        "settings": settings,
        "given_settings": _given_settings(settings),
        "target": target,
    }


def _settings_and_target(stored_settings: Stored) -> tuple[Stored, Stored]:
    """Add the settings that ee957a5 did not record, and take the target's identity out of them."""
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
    settings = unrecorded_settings | stored_settings
    target = {key: settings.pop(key) for key in identity_keys if key in settings}
    return settings, target


def _plan(stored_plan: Stored, was_unpacked: Callable[[], bool]) -> Stored:
    """Add to a plan what ee957a5 did not record, and what were constants in both releases."""
    unrecorded: Stored = {
        "exact_gradient": False,
        "passes": 1,
        "curriculum": 0,
        "halved_steps": 0,
        "epoch_steps": None,
        "asked_decay": None,
        "distills": False,
    }
    # The target read no sample in chunks: one longer than a row was cut.
    all_packed: Stored = {
        "context_length": 0,
        "packed_limit": None,
        "group_rows": 1,
        "splits_branches": False,
    }
    plan = unrecorded | stored_plan | all_packed
    if "packs" not in plan:
        plan["packs"] = not was_unpacked()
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
    plan["averaged_steps"] = 0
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
    return plan


def _given_settings(settings: Stored) -> list[str]:
    """Name the settings with a non-default value, as format 1 does not say which the user gave."""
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
    return [
        name
        for name, value in settings.items()
        if value not in (None, [], {}) and value != defaults.get(name)
    ]
