"""Which run a drafter came from, wherever the drafter has been copied to.

Each export has a record with its run's id. The id is random, so it says nothing about the machine.
"""

import json
import secrets
from pathlib import Path

from asyncdflash.storage.files import write_text
from asyncdflash.storage.migrations.run_folder import is_copy_of_final_export
from asyncdflash.storage.run_dir import RunDir

EXPORT_RECORD = "asyncdflash.json"
_RECORD_FORMAT = 1


def export_record(run: RunDir) -> str:
    """Return the text of the record for this run's exports. A run without an id is given one."""
    if not run.run_id.is_file():
        write_text(run.run_id, secrets.token_hex(16))
    return json.dumps({"format": _RECORD_FORMAT, "run_id": run.run_id.read_text()}) + "\n"


def is_export_of(drafter: Path, run: RunDir) -> bool:
    """Return whether the drafter in this folder was exported by `run`.

    If either has lost its id, or is from a release that wrote none, the weights are compared.
    """
    try:
        exported_by = json.loads((drafter / EXPORT_RECORD).read_bytes())["run_id"]
        return bool(exported_by == run.run_id.read_text())
    except (OSError, ValueError, LookupError, TypeError):
        return is_copy_of_final_export(drafter, run)
