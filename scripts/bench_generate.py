"""Races greedy decoding against `transformers`, in turns, on the same weights and in the same dtype."""

import argparse
import time
from statistics import median
from typing import Any

import torch
import transformers

import moezoo
from moezoo.job.choices import compute_dtype

PROMPT = "Write a long story about a lighthouse keeper."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--tokens", type=int, default=48)
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    dtype = compute_dtype(moezoo.Recipe.load("lora"), torch.device("cpu"))
    tokenizer, ours = moezoo.load_tokenizer(options.model), moezoo.from_pretrained(options.model, dtype=dtype)
    text = tokenizer.apply_chat_template([{"role": "user", "content": PROMPT}], add_generation_prompt=True)
    ids = torch.tensor([tokenizer.encode(text, add_special_tokens=False)])
    theirs: Any = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)

    def decode(side: str) -> torch.Tensor:
        if side == "moezoo":
            return moezoo.generate(ours, ids, max_new_tokens=options.tokens)
        theirs.set_experts_implementation(side)
        return theirs.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=options.tokens, do_sample=False)

    speeds: dict[str, list[float]] = {"moezoo": [], "grouped_mm": [], "eager": []}
    expected = decode("moezoo")
    for _ in range(5):
        for side, measured in speeds.items():
            started, output = time.perf_counter(), decode(side)
            measured.append((output.shape[1] - ids.shape[1]) / (time.perf_counter() - started))
            if dtype == torch.float32 and not torch.equal(output, expected):  # bfloat16 flips close calls
                raise SystemExit(f"{side} gave other tokens.")
    for side, measured in speeds.items():
        print(f"{side:<11} {median(measured):.1f} tokens/s ({min(measured):.1f} to {max(measured):.1f}), {dtype}")


if __name__ == "__main__":
    main()
