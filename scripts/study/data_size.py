"""How acceptance grows with the data: train on parts of a finished run's replies.

    python scripts/study/data_size.py runs/gsm8k 27:3 9:3 3:3 9:9 --eval.limit 128

Each of `N:E` is one in N of the replies, for E epochs. The other flags are those of `asyncdflash
run`. Every drafter has the run's settings and row shape, and decodes its held-out prompts. The runs
go side by side on one card, so their times mean nothing. The last line is JSON.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path


def outcome(run: Path) -> dict[str, object]:
    report = json.loads((run / "report.json").read_text())
    events = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    (plan,) = (x for x in events if x["event"] == "planned")
    return {
        **{name: plan[name] for name in ("samples", "steps", "row_length", "anchors")},
        "trained_tokens": sum(x["tokens"] for x in events if x["event"] == "stepped"),
        **{name: report["acceptance"][name] for name in ("length", "low", "high")},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    parser.add_argument("run", type=Path)
    parser.add_argument("parts", nargs="+", metavar="N:E")
    given, flags = parser.parse_known_args()
    found = {"whole": (whole := outcome(given.run))}
    # The file has the short replies first, as they ended.
    lines = (given.run / "replies.jsonl").read_bytes().splitlines(keepends=True)
    random.Random(0).shuffle(lines)
    with tempfile.TemporaryDirectory() as folder:
        jobs = {}
        for number, part in enumerate(given.parts):
            share, epochs = part.split(":")
            data, output = Path(folder, f"{number}.jsonl"), Path(folder, f"run-{number}")
            data.write_bytes(b"".join(lines[: len(lines) // int(share)]))
            command = [
                *(sys.executable, "-m", "asyncdflash", "run", "--output", output, "--data", data),
                *("--recipe", given.run / "settings.toml", "--train.epochs", epochs),
                *("--eval.path", given.run / "held-out.jsonl", "--data.replies", "keep"),
                *("--data.max-length", whole["row_length"], "--train.anchors", whole["anchors"]),
            ]
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
            jobs[part] = output, subprocess.Popen([*map(str, command), *flags], **quiet)
        for part, (output, job) in jobs.items():
            said = job.communicate()[1]
            found[part] = {"failed": said[-500:]} if job.returncode else outcome(output)
            print(part, found[part], flush=True)
    print(json.dumps(found))


if __name__ == "__main__":
    main()
