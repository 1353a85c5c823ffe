"""Compare the default recipe with the first release's and the paper's, on a real model.

    git worktree add runs/release ee957a5
    python scripts/study/recipes.py settings/study.toml gsm8k/train.jsonl runs/study
    python scripts/study/recipes.py ... --parts --try '--train.curriculum 0' '--drafter.layers 3'

Drafters are judged by greedy decoding of two kinds of held-out prompt: GSM8K's questions, and chat
prompts that the target did not write. A ratio is the mean of the two kinds', and its interval
resamples prompts. The parts:

  gain   the default against the release's, run by its own code, in the seconds that its steps took
  few    the same on only a few replies
  long   the default's acceptance after other conversations, as a share of that without them
  reuse  what is lost by going over the few replies again and again, against all at equal steps
  paper  the seconds of the paper's recipe, at its best rate and on the faster peer's step, over
         ours to the same acceptance; the peers must be installed, as bench/peers.py says

`--try` sets other flags against the default at equal steps, and gives their seconds. Finished runs
are kept, so the same command goes on after an interruption; after a change to the code, delete the
folder's result-*.json. The last line is JSON.
"""

import argparse
import json
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import anyio
import numpy as np
from runs import KINDS, Result, Study, acceptance

from asyncdflash.drafter.defaults import design_drafter
from asyncdflash.runtime.devices import describe

sys.path.append(str(Path(__file__).parents[1] / "bench"))
from peers import PEERS, papers_taps, time_peer

PAPER = (
    "--drafter.variant dflash --drafter.sliding-window 0 "
    "--train.optimizer adamw --train.loss decay --train.distill false"
)
PAPERS_RATE = 7e-4
PARTS = ("gain", "few", "long", "reuse", "paper")
# The lengths on our curve, as shares of the paper's steps.
CURVE = (1 / 16, 1 / 8, 1 / 4)
REUSE = (1 / 4, 1 / 2)
PEER_SAMPLE = 512


def relative(ours: list[Result], theirs: list[Result]) -> list[float]:
    """The ratio of their acceptances, then its interval. Each list has a run for each seed."""
    generator, ratios = np.random.default_rng(0), []
    for kind in KINDS:
        totals = np.hstack([np.sum([run[kind] for run in runs], 0) for runs in (ours, theirs)])
        drawn = generator.choice(totals, (2000, len(totals))).sum(1)
        tokens, passes, their_tokens, their_passes = np.vstack([totals.sum(0), drawn]).T
        ratios.append(tokens / passes / (their_tokens / their_passes))
    whole, *drawn = np.mean(ratios, 0)
    return [float(x) for x in (whole, *np.quantile(drawn, [0.025, 0.975]))]


def reported(name: str, ratio: list[float], less: float = 0) -> Result:
    value, *interval = (round(x - less, 4) for x in ratio)
    return {name: value, f"{name}_interval": interval}


def summary(run: Result) -> Result:
    lengths = {kind: round(acceptance(run[kind]), 3) for kind in KINDS}
    return lengths | {name: round(run[name], 1) for name in ("steps", "seconds") if name in run}


def length_of(steps: float, seed: int = 0) -> str:
    return f"--train.steps {round(steps)} --train.seed {seed}"


def mean_acceptance(run: Result) -> float:
    return float(np.mean([acceptance(run[kind]) for kind in KINDS]))


async def in_equal_seconds(
    study: Study, given: argparse.Namespace, replies: int | None = None
) -> tuple[list[Result], list[Result]]:
    """Our runs and the release's. The first of ours on all replies decodes long contexts too."""
    ours, theirs = [], []
    for seed in range(given.seeds):
        seeded, released = f"--train.seed {seed}", length_of(given.steps, seed)
        theirs.append(await study.run(released, replies, checkout=given.release))
        context = 0 if replies or seed else given.context
        minutes = theirs[-1]["seconds"] / 60
        ours.append(await study.run(f"--train.minutes {minutes:.4f} {seeded}", replies, context))
    return ours, theirs


async def tune(study: Study, changes: str, rate: float) -> Result:
    """The rate is doubled and halved, until the best lies between two that were tried."""
    tried: dict[float, Result] = {}
    while untried := [lr for lr in (rate, rate * 2, rate / 2) if lr not in tried]:
        for lr in untried:
            tried[lr] = await study.run(f"{changes} --train.lr {lr}")
        rate = max(tried, key=lambda lr: mean_acceptance(tried[lr]))
    return tried[rate] | {"lr": rate}


def seconds_to(wanted: float, curve: list[Result]) -> float | None:
    """Between two of the curve's runs, or at most its shortest. None if it never gets there."""
    best = np.maximum.accumulate([mean_acceptance(run) for run in curve])
    if best[-1] < wanted:
        return None
    return float(np.exp(np.interp(wanted, best, np.log([run["seconds"] for run in curve]))))


def peer_seconds(study: Study, shape: Result) -> float:
    """The faster peer's step, on as many tokens and anchors, away from our torch's state."""
    paper = {"variant": "dflash", "taps": papers_taps(study.spec.depth)}
    plain = study.base.drafter.model_copy(update=paper)
    config, rows = design_drafter(study.spec, plain), shape["tokens"] // PEER_SAMPLE
    work = (study.base.target.model, config, rows, shape["anchors"] // rows, PEER_SAMPLE, 20)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        timed = [
            study.once(x, lambda x=x: pool.submit(time_peer, x, *work).result()) for x in PEERS
        ]
    return min(each["step_ms"] for each in timed) / 1000


async def beside_paper(study: Study, steps: int) -> Result:
    curve = [await study.run(length_of(steps * share)) for share in CURVE]
    step = peer_seconds(study, curve[0])
    taps = ",".join(map(str, papers_taps(study.spec.depth)))
    paper = await tune(study, f"{PAPER} --drafter.taps {taps} --train.steps {steps}", PAPERS_RATE)
    ours = seconds_to(mean_acceptance(paper), curve)
    return {
        "seconds_vs_paper": ours and round(steps * step / ours, 2),
        "paper": summary(paper) | {"lr": paper["lr"], "seconds": round(steps * step, 1)},
        "curve": [*map(summary, curve)],
    }


async def compare(given: argparse.Namespace) -> Result:
    study, found = Study(given.recipe, given.questions, given.folder), Result()
    await study.write_replies()
    for changes in given.others:
        lengths = [length_of(given.steps, seed) for seed in range(given.seeds)]
        other = [await study.run(f"{length} {changes}") for length in lengths]
        default = [await study.run(length) for length in lengths]
        found[changes] = reported("gain", relative(other, default), 1) | summary(other[0])
    for part, name, replies in (("gain", "gain", None), ("few", "gain_few_replies", given.few)):
        if part in given.parts:
            ours, theirs = await in_equal_seconds(study, given, replies)
            found |= reported(name, relative(ours, theirs), 1)
            found[f"{name}_runs"] = {
                "ours": [*map(summary, ours)],
                "release": [*map(summary, theirs)],
            }
    if "long" in given.parts:
        (ours, *_), _ = await in_equal_seconds(study, given)
        found |= reported("long_context_share", relative([ours["long"]], [ours]))
        found["repetition"] = {"short": ours["repetition"], "long": ours["long"]["repetition"]}
    for share in REUSE if "reuse" in given.parts else ():
        length = length_of(given.steps * share)
        few, every = await study.run(length, given.few), await study.run(length)
        loss = reported("gain", relative([few], [every]), 1)
        found[f"reuse_{few['steps']}"] = loss | {"few": summary(few), "all": summary(every)}
    if "paper" in given.parts:
        found |= await beside_paper(study, given.steps)
    return found | {"device": describe(study.device)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("recipe", type=Path, help="what all runs share")
    parser.add_argument("questions", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--release", type=Path, default="runs/release", help="its checkout")
    parser.add_argument("--parts", nargs="*", choices=PARTS, default=PARTS)
    parser.add_argument("--try", dest="others", nargs="+", default=[], metavar="FLAGS")
    parser.add_argument("--steps", type=int, default=1600)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--few", type=int, default=3000, help="replies")
    parser.add_argument("--context", type=int, default=6000, help="tokens before a long prompt")
    given = parser.parse_args()
    if {*given.parts} - {"reuse", "paper"} and not (given.release / "asyncdflash").is_dir():
        parser.error(f"--release: first run git worktree add {given.release} ee957a5")
    print(json.dumps(anyio.run(compare, given)))


if __name__ == "__main__":
    main()
