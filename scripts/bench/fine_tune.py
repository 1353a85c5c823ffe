"""Fine-tune a target on GSM8K's worked answers, so that its drafter needs repair.

    python scripts/bench/fine_tune.py HuggingFaceTB/SmolLM2-135M-Instruct gsm8k/train.jsonl DIR

It learns from the middle of the file, away from a drafter's first questions and the last ones.
"""

import argparse
import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

BATCH = 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("target")
    parser.add_argument("answers", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--lr", type=float, default=5e-5)
    given = parser.parse_args()
    lines = given.answers.read_bytes().splitlines()
    records = [json.loads(line) for line in lines[len(lines) // 2 :]]
    if not 1 <= given.steps <= (most := len(records) // BATCH):
        parser.error(f"--steps is {given.steps}, but {given.answers} has answers for 1 to {most}")
    tokenizer = AutoTokenizer.from_pretrained(given.target)
    model = AutoModelForCausalLM.from_pretrained(given.target, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), given.lr, weight_decay=0)
    for step in range(1, given.steps + 1):
        for record in records[(step - 1) * BATCH : step * BATCH]:
            asked = [{"role": "user", "content": record["question"]}]
            prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
            reply = [*tokenizer(record["answer"])["input_ids"], tokenizer.eos_token_id]
            labels = torch.tensor([[-100] * len(prompt) + reply])
            loss = model(torch.tensor([prompt + reply]), labels=labels).loss
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.2f}", flush=True)
    model.to(torch.bfloat16).save_pretrained(given.folder)
    tokenizer.save_pretrained(given.folder)


if __name__ == "__main__":
    main()
