"""Push a drafter into a real vLLM under load, and compare with a vLLM that started with it.

    python scripts/verify/push.py TARGET DRAFTER gsm8k/train.jsonl

One server starts with random weights in the drafter's shape, and the other with the drafter. `vllm`
must be on the PATH. The last line is JSON, and the status is 1 if a request failed or the two
acceptance lengths differ by over 2%.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import uvloop

sys.path.append(str(Path(__file__).parents[1] / "bench"))

import pushing

MAX_DIFFERENCE = 0.02


async def compare(
    args: argparse.Namespace, random_drafter: Path, pushed_url: str, started_url: str
) -> dict[str, Any]:
    """Measure the first server before and after its pushes, and the second on the same prompts."""
    prompts = pushing.read_prompts(args.prompts)[-args.test_prompts :]
    before = await pushing.acceptance(pushed_url, prompts[: args.clients], args)
    drafters = [args.drafter, random_drafter]
    result = await pushing.push_under_load(pushed_url, drafters, prompts, args)
    await pushing.push(pushed_url, args.drafter)
    pushed = await pushing.acceptance(pushed_url, prompts, args)
    started = await pushing.acceptance(started_url, prompts, args)
    return result | {
        "acceptance_before": round(before, 3),
        "acceptance_pushed": round(pushed, 3),
        "acceptance_started": round(started, 3),
        "difference": round(pushed / started - 1, 4),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("target")
    parser.add_argument("drafter", type=lambda text: Path(text).resolve())
    parser.add_argument("prompts", type=Path, help="the last ones in this file are used")
    parser.add_argument("--logs", type=Path, help="a folder for the servers' logs")
    pushing.add_server_arguments(parser)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        logs = args.logs or Path(folder)
        random_drafter = pushing.save_random_drafter(Path(folder, "random"), like=args.drafter)
        with (
            pushing.start_vllm(args, args.target, random_drafter, logs / "pushed.log") as pushed,
            pushing.start_vllm(args, args.target, args.drafter, logs / "started.log") as started,
        ):
            pushed.wait()
            started.wait()
            result = uvloop.run(compare(args, random_drafter, pushed.url, started.url))
    print(json.dumps(result))
    sys.exit(int(result["failed_requests"] > 0 or abs(result["difference"]) > MAX_DIFFERENCE))


if __name__ == "__main__":
    main()
