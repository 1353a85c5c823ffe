"""A drafter trained with images against one trained on text alone, at equal GPU seconds.

    python scripts/bench/pictures.py PICTURES
    python scripts/bench/image_drafter.py PICTURES --seconds 40

The first drafter's replies are regenerated, and it trains for `--seconds`. The other gets the same
total. Text is quicker to answer, so it trains for longer. It has the same questions about the same
content, given as text, unless `--text` names other prompts. Loading and compiling are left out.

Both are measured on the held-out prompts with images. Other flags are those of `asyncdflash run`.
The last line is JSON.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import anyio

import asyncdflash
from asyncdflash import Coordinator, Evaluated, Generated, Progress, Settings, Stepped
from asyncdflash.cli import flags

DEFAULTS = {
    "target.model": "HuggingFaceTB/SmolVLM-256M-Instruct",
    # Four tiles and the whole picture, in 320 tokens. The model's own default has up to 17 tiles.
    "data.image_args": {"size": {"longest_edge": 1024}},
    "generate.max_new_tokens": 192,
    "generate.temperature": 0,
    "eval.max_new_tokens": 192,
    "eval.limit": 256,
}
# A run's own evaluation is not used.
BRIEF_EVALUATION = {"eval.limit": 1, "eval.max_new_tokens": 2}


class Arm:
    """The run of one of the two drafters, and the seconds that it has spent."""

    def __init__(self, given: dict[str, Any], data: Path, output: Path) -> None:
        own = {"data.path": [data], "data.replies": "regenerate", "output": output}
        self._given = given | BRIEF_EVALUATION | own
        self._generate_seconds = 0.0
        self._last_progress_time = 0.0
        self.figures: dict[str, Any] = {}

    async def generate(self) -> None:
        self._note(await asyncdflash.generate(Settings(**self._given), self._note))

    async def train(self, seconds: float) -> None:
        """Write any replies that are still missing, and train for this long."""
        async with Coordinator(Settings(**self._given, **{"train.minutes": seconds / 60})) as run:
            async for event in run:
                self._note(event)
        print(self.figures, flush=True)

    def _note(self, event: asyncdflash.Event) -> None:
        if isinstance(event, Progress) and event.stage == "generate":
            # The last event without tokens comes once the engine has compiled.
            now = anyio.current_time()
            if event.tokens:
                self._generate_seconds += now - self._last_progress_time
            self._last_progress_time = now
        elif isinstance(event, Generated) and event.written:
            seconds = round(self._generate_seconds, 1)
            self.figures |= {"reply_tokens": event.tokens, "generate_seconds": seconds}
        elif isinstance(event, Stepped):
            self.figures["steps"] = event.step
        elif isinstance(event, Evaluated):
            self.figures["train_seconds"] = round(event.seconds["train"], 1)


async def compare(args: argparse.Namespace, given: dict[str, Any], folder: Path) -> dict[str, Any]:
    with_images = Arm(given, args.pictures / "images.jsonl", folder / "images")
    await with_images.train(args.seconds)
    total = with_images.figures["generate_seconds"] + args.seconds
    with_text = Arm(given, args.text or args.pictures / "text.jsonl", folder / "text")
    await with_text.generate()
    await with_text.train(total - with_text.figures["generate_seconds"])
    figures = {"images": with_images.figures, "text": with_text.figures}
    measured = {
        "drafter.model": str(folder / "images" / "drafter"),
        "eval.compare": [str(folder / "text" / "drafter")],
        "eval.path": [args.pictures / "held-out.jsonl"],
    }
    result = await asyncdflash.evaluate(Settings(**given | measured))
    (text,) = result.comparisons
    text_length = result.acceptance_length - text.difference
    figures["images"]["acceptance"] = round(result.acceptance_length, 3)
    figures["text"]["acceptance"] = round(text_length, 3)
    gain, *interval = (
        None if difference is None else round(difference / text_length, 3)
        for difference in (text.difference, text.low, text.high)
    )
    return figures | {"prompts": result.prompts, "gain": gain, "interval": interval}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    parser.add_argument("pictures", type=Path, help="the folder that pictures.py wrote")
    parser.add_argument("--seconds", type=float, default=40, help="of training with images")
    parser.add_argument("--text", type=Path, help="other prompts for the drafter without images")
    parser.add_argument("--folder", type=Path, help="keep the two runs in this new folder")
    args, setting_flags = parser.parse_known_args()
    given = DEFAULTS | flags.parse_settings(setting_flags)
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(anyio.run(compare, args, given, args.folder or Path(scratch))))


if __name__ == "__main__":
    main()
