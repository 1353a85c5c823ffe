"""Events for the tests of what a person sees."""

from pathlib import Path

from asyncdflash.events import (
    Acceptance,
    Busy,
    Census,
    Checked,
    Checkpointed,
    Estimated,
    Evaluated,
    ExpectedSpeedup,
    Exported,
    Generated,
    Load,
    Notice,
    Planned,
    Progress,
    Pushed,
    Received,
    RolledBack,
    Skipped,
    Stepped,
    TargetUpdated,
)

CHECKED = Checked(
    census=Census(
        records=12_000,
        samples=11_990,
        tokens=900_000,
        trained_tokens=700_000,
        to_regenerate=0,
        held_out=3,
        cut=2,
        skipped=(
            Skipped(
                cause="no reply", reason="no reply", count=7, places=("a.jsonl:4", "a.jsonl:9")
            ),
        ),
        files=(("a.jsonl", 12_000),),
        passed_over=(("[b]\x1b.zip", "not of a known format"),),
        ignored_keys=("id", "rejected"),
    ),
    example=(("Say [bold]hi[/red] :smile:\n", False), ("\x1b[2Jprivate words", True)),
    memory={"target weights": 15.26, "drafter": 2.0},
)

EVALUATED = Evaluated(
    target="org/tiny",
    drafter=Path("my runs/[red]/drafter"),
    block_size=4,
    prompts=16,
    acceptance_length=1.75,
    acceptance_by_position=(0.5, 0.2, 0.05),
    acceptance_by_draft_tokens=(1.5, 1.7, 1.75),
    acceptance=(whole := Acceptance(length=1.75, low=1.6, high=1.9, passes=400)),
    acceptance_by_context={"0-127": whole},
    acceptance_by_source={
        "a.jsonl": whole,
        "<b>.csv": Acceptance(length=3, low=None, high=None, passes=2),
    },
    best_block_size=2,
    local_speedup=0.74,
    identical=1.0,
    device="NVIDIA H100",
    verdict="It gains 1.75 tokens per verification.",
    next_step="Train longer.",
    seconds={"load": 0.2, "train": 63},
    serving={"vLLM 0.29 or newer": f"vllm serve org/tiny --speculative-config {'x' * 80}"},
)


def plan(*rows):
    """A plan by concurrency, from (clients, draft tokens, speed-up)."""
    return tuple(
        ExpectedSpeedup(concurrency=clients, draft_tokens=tokens, speedup=speedup)
        for clients, tokens, speedup in rows
    )


# The drafter pays up to 64 clients.
PLAN = plan((1, 3, 1.55), (4, 3, 1.5), (16, 2, 1.4), (64, 1, 1.125), (128, 0, 1), (256, 0, 1))
NOTHING_PAYS = plan((1, 0, 1), (16, 0, 1), (256, 0, 1))


def stepped(step: int, loss: float = 2.5) -> Stepped:
    return Stepped(
        step=step,
        steps=100,
        loss=loss,
        acceptance=1.25,
        lr=1e-3,
        grad_norm=1.0,
        tokens=512,
        seconds=1.0,
        applied=True,
    )


GENERATED = Generated(replies=Path("r.jsonl"), conversations=9, written=4, tokens=99, failed=0)

ONE_OF_EACH_EVENT = [
    TargetUpdated(step=5, version=1, folder=Path("rl/step-1"), seconds=2.5),
    Pushed(
        drafter=Path("runs/a/drafters/step-200"), url="http://127.0.0.1:8000", pause_seconds=0.1
    ),
    RolledBack(
        drafter=Path("runs/a/drafters/step-400"),
        restored=Path("runs/a/drafters/step-200"),
        acceptance_length=2.5,
        restored_acceptance_length=3.0,
    ),
    Progress(stage="generate", done=5, total=9, unit="replies"),
    Notice(message="the data has changed."),
    CHECKED,
    GENERATED,
    Planned(
        steps=1700,
        first_step=20,
        samples=11_990,
        row_length=3072,
        rows_per_step=8,
        anchors=512,
        lr=1.8e-3,
        parameters=1_048_000_000,
        graphs="manual",
        target_mode="packs, is compiled and is captured",
        sliding_window=2048,
        cut=0.01,
        curriculum=0.7,
        distills=True,
        weight_decay=0.1,
    ),
    stepped(1),
    Estimated(step=50, loss=2.5, acceptance=1.25),
    Busy(step=50, shares={"target-0": 0.4, "drafter-0": 0.98}),
    Received(samples=900, held_out=40, buffered=500, skipped={"no reply": 2}),
    Checkpointed(step=50, path=Path("runs/a/checkpoints/step-00000050")),
    Exported(step=50, drafter=Path("runs/a/drafter"), improved=True),
    EVALUATED,
    Load(
        setting="bench.server",
        concurrency=16,
        requests=99,
        tokens=9000,
        tokens_per_second=9178.0,
        latency=0.3,
        latency_p95=0.4,
        acceptance_length=2.65,
    ),
]
