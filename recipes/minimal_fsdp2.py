"""A whole sharded fine-tune in one file, on moezoo's public interface. Copy it, and change the loop.

torchrun --nproc-per-node 8 minimal_fsdp2.py MODEL DATA OUTPUT [--steps N] [--lr LR]

DATA is JSON Lines, with "prompt" and "completion", "question" and "answer", "messages", "text" or "input_ids".
The loss is the cross-entropy alone. The model also returns `aux_loss`, the balance loss of the rows that it was given.
"""

import argparse
import json
import os
import random
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import moezoo

BATCH = 16  # examples in a step, on all the ranks together
IGNORE = -100
Example = tuple[list[int], list[int]]  # token ids, and their labels


def encode(record: dict[str, Any], tokenizer: Any) -> Example:
    """Labels a chat's last answer, and every token of anything else."""
    for prompt, answer in (("prompt", "completion"), ("question", "answer")):
        if prompt in record and answer in record:
            turns = {"user": record[prompt], "assistant": record[answer]}
            record = {"messages": [{"role": role, "content": text} for role, text in turns.items()]}
    if "messages" not in record:
        ids = record.get("input_ids") or [*tokenizer.encode(record["text"]), tokenizer.eos_token_id]
        return ids, record.get("labels", ids)
    asked = tokenizer.apply_chat_template(record["messages"][:-1], add_generation_prompt=True)
    whole = tokenizer.apply_chat_template(record["messages"])
    start = next((n for n, (a, b) in enumerate(zip(asked, whole, strict=False)) if a != b), len(asked))
    before, after = (tokenizer.encode(text, add_special_tokens=False) for text in (whole[:start], whole[start:]))
    return before + after, [IGNORE] * len(before) + after


def pack(examples: list[Example]) -> dict[str, torch.Tensor]:
    """Lays examples end to end in one row. Attention and the label shift stop at the ends of each."""
    examples = examples or [([0], [IGNORE])]  # a rank with no example still takes part in the collectives
    return {
        "input_ids": torch.tensor([[token for ids, _ in examples for token in ids]]),
        "labels": torch.tensor([[label for _, labels in examples for label in labels]]),
        "document_ids": torch.tensor([[number for number, (ids, _) in enumerate(examples) for _ in ids]]),
    }


def train(name: str, data: Path, output: Path, steps: int | None, lr: float, device: str) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    tokenizer, lines = moezoo.load_tokenizer(name), data.read_bytes().splitlines()
    examples = [encode(json.loads(line), tokenizer) for line in lines if line.strip()]
    if not examples:
        raise moezoo.MoezooError(f"{data} has no records.")
    random.Random(0).shuffle(examples)
    batches = [examples[start : start + BATCH] for start in range(0, len(examples), BATCH)]

    # Each block is sharded with FSDP2, and each rank reads only its own slices of the weights.
    mesh = init_device_mesh(device, (ranks,))
    model = moezoo.from_pretrained(name, mesh=mesh, dtype=torch.float32, recompute="selective").train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr, weight_decay=0)

    for step in range(steps or len(batches)):
        batch = batches[step % len(batches)]
        labelled = sum(label != IGNORE for _, labels in batch for label in labels[1:])
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = model(**pack(batch[rank::ranks]), num_items_in_batch=labelled).loss
        (loss * ranks).backward()  # FSDP averages the ranks' gradients, and these shares must add up
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(loss := loss.detach())
        if rank == 0:
            print(f"step {step + 1} loss {loss.item():.6f}", flush=True)
    moezoo.save_pretrained(model, output)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a hub id or a folder")
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path, help="a new folder, for a Hugging Face model")
    parser.add_argument("--steps", type=int, help="by default, one epoch")
    parser.add_argument("--lr", type=float, default=1e-5)
    options = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("start it with torchrun")
    if options.output.exists() and any(options.output.iterdir()):  # or it would be refused only after training
        parser.error(f"{options.output} is not empty")
    if on_gpu := torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpu else "gloo")
    try:
        train(options.model, options.data, options.output, options.steps, options.lr, "cuda" if on_gpu else "cpu")
    except moezoo.MoezooError as error:
        parser.exit(2, f"error: {error}\n")
    dist.destroy_process_group()
