"""What the user is told about the data. Reports include these notices, so none quotes a record."""

from collections.abc import Sequence

from asyncdflash.config.settings import Settings
from asyncdflash.data.store.prepared import Manifest
from asyncdflash.events import Skipped
from asyncdflash.target.model_names import names_same_model

_PLACES_IN_A_NOTICE = 8


def data_notices(settings: Settings, manifest: Manifest) -> list[str]:
    """List what was left out of the prepared data, and what may not be as the user expects."""
    notices = []
    if manifest.census.passed_over:
        notices.append(passed_over_notice(manifest.census.passed_over))
    notices += manifest.notices
    if manifest.lost_to_openings:
        notices.append(
            f"{manifest.lost_to_openings:,} conversations are not trained on, as each opens with a "
            "prompt that is held out; if that is a greeting or an example, remove it from "
            "eval.path, or give its reply weight 0 in the data"
        )
    models = manifest.census.models
    if len(models) > 1:
        if settings.data.served_model:
            choice = f"only the records for {settings.data.served_model} are used"
        else:
            choice = "to use only the target's records, give its name as data.served_model"
        notices.append(f"the logs name several models: {count_list(models)}; {choice}")
    elif models and manifest.census.samples and not manifest.authors:
        ((name, _),) = models
        if settings.data.replies == "auto" and not (
            name == settings.data.served_model or spells_target(settings, name)
        ):
            notices.append(
                f"the replies of {name} in the logs are kept as the target's own; if that is "
                "another model, set data.replies=regenerate"
            )
    if settings.data.replies == "keep":
        treatment = "are kept; the drafter will do better with data.replies=regenerate"
    else:
        treatment = "are regenerated; data.replies=keep would keep them"
        if len(models) > 1:
            treatment += ", and so would that name as data.served_model if it is the target"
    for author, count in manifest.authors.items():
        notices.append(
            f"{count:,} replies were written by another model, {author}, and {treatment}"
        )

    earlier_run = settings.continue_from
    if manifest.repeated:
        notices.append(
            f"{manifest.repeated:,} records of data.path are among those of {earlier_run}, and "
            "count once"
        )
    new_records = manifest.census.records - manifest.carried - manifest.repeated
    if manifest.carried and new_records and manifest.census.held_out == manifest.inherited:
        notices.append(
            f"all held-out prompts are those of {earlier_run}; to measure the {new_records:,} new "
            "records too, raise eval.limit or set eval.path"
        )
    return notices


def spells_target(settings: Settings, model: str) -> bool:
    """Return whether a served model's name spells the target, or its adapter if it has one."""
    return names_same_model(model, settings.target.adapter or settings.target.model)


def count_list(counts: Sequence[tuple[str, int]]) -> str:
    """Name the first few (name, count) pairs, and say how many more there are."""
    named = ", ".join(f"{name} ({count:,})" for name, count in counts[:_PLACES_IN_A_NOTICE])
    unnamed_count = len(counts) - _PLACES_IN_A_NOTICE
    return f"{named}, and {unnamed_count} more" if unnamed_count > 0 else named


def passed_over_notice(places: Sequence[tuple[str, str]]) -> str:
    """Name the first few (place, reason) pairs that were not read, and count the rest."""
    named = ", ".join(f"{place} ({reason})" for place, reason in places[:_PLACES_IN_A_NOTICE])
    unnamed_count = len(places) - _PLACES_IN_A_NOTICE
    if unnamed_count > 0:
        return f"passed over: {named}, and {unnamed_count} more, which check lists"
    return f"passed over: {named}"


def skipped_as_passed_over(skipped: Sequence[Skipped]) -> list[tuple[str, str]]:
    """Turn counts of skipped records into (places, reason) pairs that quote no record."""
    return [(", ".join(entry.places), f"{entry.count:,} x {entry.reason}") for entry in skipped]
