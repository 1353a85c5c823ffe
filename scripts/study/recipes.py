"""Compare the default recipe with the DFlash paper's and with other flags, on a real model.

    python scripts/study/recipes.py settings/study.toml gsm8k/train.jsonl runs/study
    python scripts/study/recipes.py ... --parts --try '--train.curriculum 0' '--drafter.layers 5'

Drafters are judged by greedy decoding of two kinds of held-out prompt: GSM8K's questions, and chat
prompts that the target did not write. A ratio is the mean of the two kinds', and its interval
resamples prompts. The parts:

  long   the default's acceptance after other conversations, as a share of that without them
  reuse  what is lost by going over a few replies again and again, against all at equal steps
  paper  the seconds of the paper's recipe, at its best learning rate and on the faster peer's step,
         over ours to the same acceptance; the peers must be installed, as bench/peers.py says
  published  only if asked for: the default's gain over the best published recipe in a long run, of
         10,000 small steps in at most four epochs; `--tune` first finds that recipe's learning rate

`--try` sets other flags against the default at equal steps, and gives their seconds. Finished runs
are kept, so the same command goes on after an interruption; after a change to the code, delete the
folder's result-*.json. The last line is JSON.
"""

import argparse
import json
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import anyio
import numpy as np
from runs import PROMPT_KINDS, Result, Study, acceptance_length

from asyncdflash.drafter.defaults import design_drafter
from asyncdflash.runtime.devices import device_name

sys.path.append(str(Path(__file__).parents[1] / "bench"))
from peers import PEERS, StepShape, papers_drafter, time_peer

PAPER_FLAGS = (
    "--drafter.variant dflash --drafter.sliding-window 0 "
    "--train.optimizer adamw --train.loss decay --train.distill false"
)
PAPER_LEARNING_RATE = 7e-4
# The best published recipe: DFlash2 with Muon and D-PACE. It also has the paper's taps.
PUBLISHED_FLAGS = (
    "--drafter.variant dflash2 --drafter.sliding-window 0 --train.tuned false --train.distill false"
)
# The steps of `published` are small, so that the study's replies last for so many.
PUBLISHED_STEP_TOKENS = 2048
PUBLISHED_STEP_FLAGS = (
    f"--data.max-length {PUBLISHED_STEP_TOKENS} --train.batch-tokens {PUBLISHED_STEP_TOKENS} "
    "--train.anchors 256"
)
PUBLISHED_MAX_EPOCHS = 4
DEFAULT_PARTS = ("long", "reuse", "paper")
# The lengths of the runs on our learning curve, and of the `reuse` runs, as fractions of --steps.
CURVE_FRACTIONS = (1 / 16, 1 / 8, 1 / 4)
REUSE_FRACTIONS = (1 / 4, 1 / 2)
PEER_SAMPLE_TOKENS = 512
PEER_TIMED_STEPS = 20
BOOTSTRAP_RESAMPLES = 2000


def acceptance_ratio(runs: list[Result], baselines: list[Result]) -> list[float]:
    """Return [ratio, low, high]: the acceptance length of `runs` over that of `baselines`.

    Each list has a run for each seed. The 95% interval is from a bootstrap over prompts that keeps
    each prompt's two results together. The kinds of prompt are weighted equally.
    """
    generator = np.random.default_rng(0)
    ratios_by_kind = []
    for kind in PROMPT_KINDS:
        run_totals = np.sum([run[kind] for run in runs], axis=0)
        baseline_totals = np.sum([run[kind] for run in baselines], axis=0)
        by_prompt = np.hstack([run_totals, baseline_totals])  # [prompts, 4]
        resamples = generator.choice(by_prompt, (BOOTSTRAP_RESAMPLES, len(by_prompt))).sum(axis=1)
        # Row 0 has the real totals, and each later row those of one resample.
        totals = np.vstack([by_prompt.sum(axis=0), resamples])
        tokens, verifications, baseline_tokens, baseline_verifications = totals.T
        ratios_by_kind.append(tokens / verifications / (baseline_tokens / baseline_verifications))
    ratio, *resampled_ratios = np.mean(ratios_by_kind, axis=0)
    low, high = np.quantile(resampled_ratios, [0.025, 0.975])
    return [float(ratio), float(low), float(high)]


def with_interval(name: str, value_low_high: list[float]) -> Result:
    """Return the JSON entries `name` and `name_interval`, rounded."""
    value, low, high = (round(number, 4) for number in value_low_high)
    return {name: value, f"{name}_interval": [low, high]}


def gain(runs: list[Result], baselines: list[Result]) -> Result:
    """Return the JSON entries for the relative gain in acceptance length over the baselines."""
    return with_interval("gain", [ratio - 1 for ratio in acceptance_ratio(runs, baselines)])


def summarise(run: Result) -> Result:
    """Return a run's acceptance length for each kind of prompt, its steps and its seconds."""
    lengths = {kind: round(acceptance_length(run[kind]), 3) for kind in PROMPT_KINDS}
    return lengths | {"steps": run["steps"], "seconds": round(run["seconds"], 1)}


def length_flags(steps: float, seed: int = 0) -> str:
    return f"--train.steps {round(steps)} --train.seed {seed}"


def mean_acceptance(run: Result) -> float:
    return float(np.mean([acceptance_length(run[kind]) for kind in PROMPT_KINDS]))


async def tune_learning_rate(study: Study, run_flags: str, first_lr: float) -> Result:
    """Return the run with the best learning rate, which it has under "lr".

    The rate is doubled and halved, until the best one lies between two that were tried.
    """
    runs_by_lr: dict[float, Result] = {}
    best_lr = first_lr
    while untried := [lr for lr in (best_lr, best_lr * 2, best_lr / 2) if lr not in runs_by_lr]:
        for lr in untried:
            runs_by_lr[lr] = await study.run(f"{run_flags} --train.lr {lr}")
        best_lr = max(runs_by_lr, key=lambda lr: mean_acceptance(runs_by_lr[lr]))
    return runs_by_lr[best_lr] | {"lr": best_lr}


def seconds_to_reach(acceptance: float, curve: list[Result]) -> float | None:
    """Read the seconds needed for this acceptance length off a curve of ever longer runs.

    The logarithm of the seconds is interpolated, and never extrapolated: the answer is at least
    the shortest run's seconds, and None if no run gets there.
    """
    best_so_far = np.maximum.accumulate([mean_acceptance(run) for run in curve])
    if best_so_far[-1] < acceptance:
        return None
    log_seconds = np.log([run["seconds"] for run in curve])
    return float(np.exp(np.interp(acceptance, best_so_far, log_seconds)))


def peer_step_seconds(study: Study, our_run: Result) -> float:
    """Return the seconds of the faster peer's step, with as many tokens and anchors as ours."""
    paper_drafter = {"variant": "dflash", **papers_drafter(study.spec)}
    config = design_drafter(study.spec, study.settings.drafter.model_copy(update=paper_drafter))
    samples = our_run["tokens"] // PEER_SAMPLE_TOKENS
    shape = StepShape(samples, PEER_SAMPLE_TOKENS, anchors=our_run["anchors"] // samples)
    # The peers run in another process, so that they share no state of torch with us.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:

        def time_in_pool(peer: str) -> Result:
            target = study.settings.target.model
            return pool.submit(time_peer, peer, target, config, shape, PEER_TIMED_STEPS).result()

        timings = [study.cached(peer, partial(time_in_pool, peer)) for peer in PEERS]
    return min(timing["step_ms"] for timing in timings) / 1000


def papers_shape_flags(study: Study) -> str:
    """Return the flags for the published drafters' shape."""
    shape = papers_drafter(study.spec)
    taps = ",".join(str(tap) for tap in shape["taps"])
    return (
        f"--drafter.taps {taps} --drafter.layers {shape['layers']} "
        f"--drafter.intermediate-size {shape['intermediate_size']}"
    )


async def compare_with_published(study: Study, steps: int, tunes: bool) -> Result:
    """Train the default and the best published recipe for equal `steps`, and return our gain.

    The published one has the default's learning rate, or if it `tunes`, its own best.
    """
    epochs = steps * PUBLISHED_STEP_TOKENS / study.count_tokens()
    if epochs > PUBLISHED_MAX_EPOCHS:
        sys.exit(f"{steps:,} steps are {epochs:.1f} epochs; raise the recipe's data.self_prompts")
    shared_flags = f"{length_flags(steps)} {PUBLISHED_STEP_FLAGS}"
    published_flags = f"{shared_flags} {PUBLISHED_FLAGS} {papers_shape_flags(study)}"
    default = await study.run(shared_flags)
    if tunes:
        published = await tune_learning_rate(study, published_flags, default["lr"])
    else:
        published = await study.run(f"{published_flags} --train.lr {default['lr']}")
    return gain([default], [published]) | {
        "epochs": round(epochs, 2),
        "default": summarise(default) | {"lr": default["lr"]},
        "published": summarise(published) | {"lr": published["lr"]},
    }


async def compare_with_paper(study: Study, steps: int) -> Result:
    """Train the paper's recipe for `steps`, and find how much sooner the default gets as far."""
    curve = [await study.run(length_flags(steps * fraction)) for fraction in CURVE_FRACTIONS]
    paper_seconds = steps * peer_step_seconds(study, curve[0])
    paper_flags = f"{PAPER_FLAGS} {papers_shape_flags(study)} --train.steps {steps}"
    paper = await tune_learning_rate(study, paper_flags, PAPER_LEARNING_RATE)
    our_seconds = seconds_to_reach(mean_acceptance(paper), curve)
    return {
        "seconds_vs_paper": round(paper_seconds / our_seconds, 2) if our_seconds else None,
        "paper": summarise(paper) | {"lr": paper["lr"], "seconds": round(paper_seconds, 1)},
        "curve": [summarise(run) for run in curve],
    }


async def run_study(args: argparse.Namespace) -> Result:
    """Run the parts of the study that the command line asks for, and return all their figures."""
    study = Study(args.recipe, args.questions, args.folder)
    await study.write_replies()
    figures: Result = {}
    for tried_flags in args.tried_flags:
        lengths = [length_flags(args.steps, seed) for seed in range(args.seeds)]
        tried = [await study.run(f"{length} {tried_flags}") for length in lengths]
        default = [await study.run(length) for length in lengths]
        figures[tried_flags] = gain(tried, default) | summarise(tried[0])
    if "long" in args.parts:
        run = await study.run(length_flags(args.steps), context=args.context)
        figures |= with_interval("long_context_share", acceptance_ratio([run["long"]], [run]))
        figures["repetition"] = {"short": run["repetition"], "long": run["long"]["repetition"]}
    if "reuse" in args.parts:
        for fraction in REUSE_FRACTIONS:
            length = length_flags(args.steps * fraction)
            on_few = await study.run(length, replies=args.few)
            on_all = await study.run(length)
            runs = {"few": summarise(on_few), "all": summarise(on_all)}
            figures[f"reuse_{on_few['steps']}"] = gain([on_few], [on_all]) | runs
    if "paper" in args.parts:
        figures |= await compare_with_paper(study, args.steps)
    if "published" in args.parts:
        figures["published"] = await compare_with_published(study, args.published_steps, args.tune)
    return figures | {"device": device_name(study.device)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("recipe", type=Path, help="the settings that all runs share")
    parser.add_argument("questions", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("folder", type=Path, help="where the replies and the results are kept")
    parser.add_argument(
        "--parts", nargs="*", choices=(*DEFAULT_PARTS, "published"), default=DEFAULT_PARTS
    )
    parser.add_argument("--try", dest="tried_flags", nargs="+", default=[], metavar="FLAGS")
    parser.add_argument("--steps", type=int, default=1600)
    parser.add_argument("--published-steps", type=int, default=10_000)
    parser.add_argument("--tune", action="store_true", help="the learning rate of `published`")
    parser.add_argument("--seeds", type=int, default=2, help="for each of --try")
    parser.add_argument("--few", type=int, default=3000, help="the replies of `reuse`")
    parser.add_argument("--context", type=int, default=6000, help="tokens before a long prompt")
    print(json.dumps(anyio.run(run_study, parser.parse_args())))


if __name__ == "__main__":
    main()
