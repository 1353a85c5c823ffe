"""`speculators train`, with its schedule run by the clock. It runs in speculators' own environment.

    python -P scripts/bench/speculators_train.py --result FILE --until TIME --save FLAGS
    python -P scripts/bench/speculators_train.py --result FILE --seconds 45 FLAGS

FLAGS are those of `speculators train`. The model, the loss, the optimizers, the data loaders and
the training step are the installed package's. Four things differ from the stock command:

- Its default schedule, a warm-up of 1% and a linear decay to zero, spans the time that is given in
  place of a number of steps. So it uses all of that time, and always finishes.
- It neither validates nor saves after each epoch, which spares it that time and a second compile.
- Its fused loss kernels are called between the compiled graphs, as torch 2.11 cannot trace them.
- The sorts for its attention masks use torch's own kernel. Compiling them would take a minute or
  more of its time.

`--until` is a Unix time. `--seconds` makes a trial, which does not count its start-up, and ends
with the acceptance length on the validation split. `--save` saves the drafter as epoch 0.
"""

import argparse
import itertools
import json
import time
from contextlib import suppress
from pathlib import Path

import torch
from speculators.train import cli
from speculators.train.config import TrainConfig
from speculators.train.trainer import Trainer
from torch._inductor.ir import Sort
from torch.utils.data import DataLoader

WARM_UP_SHARE = 0.01
# These first steps compile. They have a learning rate of zero, as a warm-up's first step has.
COMPILING_STEPS = 2


class TimeIsUp(Exception):
    """Ends an epoch from within."""


class ClockedTrainer(Trainer):
    """speculators' trainer, which stops at a time in place of a number of epochs."""

    args: argparse.Namespace

    def run_training(self) -> None:
        self._keep_losses_out_of_graphs()
        self._scale_learning_rates(0)
        with suppress(TimeIsUp):
            for epoch in itertools.count():
                self.train_epoch(epoch, step_callback=self._after_step)
        ended = time.time()
        result = {
            "began": self._began,
            "ended": ended,
            "steps": self.global_step,
            "epochs": round(self.global_step / len(self.train_loader), 2),
            "step_ms": round(1000 * (ended - self._began) / (self.global_step - COMPILING_STEPS)),
        }
        if self.args.save:
            self.maybe_save_checkpoint(0)
        if self.args.seconds:
            result["acceptance_length"] = self._validation_acceptance()
        self.args.result.write_text(json.dumps(result))

    def _keep_losses_out_of_graphs(self) -> None:
        options = self.config.train_call_kwargs
        options["loss_config"] = {
            name: (torch.compiler.disable(function), weight)
            for name, (function, weight) in options["loss_config"].items()
        }
        if "tv_loss_fn" in options:
            options["tv_loss_fn"] = torch.compiler.disable(options["tv_loss_fn"])

    def _after_step(self) -> None:
        """Set the next step's learning rates, or end the training."""
        now = time.time()
        if self.global_step <= COMPILING_STEPS:
            self._began = now
            return
        deadline = self.args.until or self._began + self.args.seconds
        if self._began >= deadline:
            raise SystemExit("the time was up before the training began")
        if now >= deadline:
            raise TimeIsUp
        progress = (now - self._began) / (deadline - self._began)
        rising = progress / WARM_UP_SHARE
        falling = (1 - progress) / (1 - WARM_UP_SHARE)
        self._scale_learning_rates(min(rising, falling))

    def _scale_learning_rates(self, factor: float) -> None:
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = factor * group.setdefault("initial_lr", group["lr"])

    def _validation_acceptance(self) -> float:
        """Return speculators' own metric `eal` on the validation split.

        It keeps gradients on and starts no workers, so that nothing compiles or starts again.
        """
        stock = self.val_loader
        loader = DataLoader(
            stock.dataset, batch_sampler=stock.batch_sampler, collate_fn=stock.collate_fn
        )
        accepted = blocks = 0.0
        torch.manual_seed(0)
        for batch in loader:
            inputs = {
                name: value.to(self.local_rank) if torch.is_tensor(value) else value
                for name, value in batch.items()
            }
            with torch.autocast(self.device_type, dtype=self.config.hidden_states_dtype):
                metrics = self.model(**inputs, **self.config.train_call_kwargs)[2]
            accepted += metrics["eal_sum"].item()
            blocks += metrics["eal_total"].item()
        return round(accepted / blocks, 3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    parser.add_argument("--result", type=Path, required=True, help="a JSON file to write")
    parser.add_argument("--save", action="store_true")
    length = parser.add_mutually_exclusive_group(required=True)
    length.add_argument("--until", type=float)
    length.add_argument("--seconds", type=float)
    ClockedTrainer.args, train_flags = parser.parse_known_args()
    # Where the compiler gets no values and indices from this, it calls torch's own sort.
    Sort.create = staticmethod(lambda **_: (None, None))
    cli.Trainer = ClockedTrainer
    cli.main(TrainConfig.resolve([*train_flags, "--scheduler-type", "none"]))


if __name__ == "__main__":
    main()
