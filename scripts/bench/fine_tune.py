"""Fine-tune a target on GSM8K's worked answers, so that its drafter needs repair.

    python scripts/bench/fine_tune.py HuggingFaceTB/SmolLM2-135M-Instruct gsm8k/train.jsonl DIR

It learns from the middle of the file, away from a drafter's first questions and the last ones.
"""

import argparse
import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

BATCH_SIZE = 4
IGNORED_LABEL = -100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("target")
    parser.add_argument("answers", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--lr", type=float, default=5e-5)
    args = parser.parse_args()
    lines = args.answers.read_bytes().splitlines()
    records = [json.loads(line) for line in lines[len(lines) // 2 :]]
    max_steps = len(records) // BATCH_SIZE
    if not 1 <= args.steps <= max_steps:
        parser.error(f"--steps should be from 1 to {max_steps}, for the answers in {args.answers}")
    tokenizer = AutoTokenizer.from_pretrained(args.target)
    model = AutoModelForCausalLM.from_pretrained(args.target, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), args.lr, weight_decay=0)
    for step in range(1, args.steps + 1):
        for record in records[(step - 1) * BATCH_SIZE : step * BATCH_SIZE]:
            chat = [{"role": "user", "content": record["question"]}]
            prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
            reply = [*tokenizer(record["answer"])["input_ids"], tokenizer.eos_token_id]
            labels = torch.tensor([[IGNORED_LABEL] * len(prompt) + reply])
            loss = model(torch.tensor([prompt + reply]), labels=labels).loss
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.2f}", flush=True)
    model.to(torch.bfloat16).save_pretrained(args.folder)
    tokenizer.save_pretrained(args.folder)


if __name__ == "__main__":
    main()
