"""Races greedy decoding against `transformers`, in turns, on the same weights and in the same dtype.

With --data, it decodes many prompts to their ends, which `transformers` gets as one padded batch.
"""

import argparse
import json
import sys
import time
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

from moezoo.cli import tune

tune()  # for both sides, and before torch is imported

import torch  # noqa: E402
import transformers  # noqa: E402
from torch.nn.utils.rnn import pad_sequence  # noqa: E402

import moezoo  # noqa: E402
from moezoo.hf.source import stop_tokens  # noqa: E402
from moezoo.hf.tensors import DTYPES  # noqa: E402
from moezoo.inference import cache  # noqa: E402
from moezoo.kernels.gemm import native_dtype  # noqa: E402

PROMPT = "Write a long story about a lighthouse keeper."
OURS, UNSHARED = "moezoo", "moezoo, no sharing"


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--data", type=Path, help='JSON Lines with a "question" in each, as GSM8K has')
    parser.add_argument("--prompts", type=int, default=32, help="how many of them")
    parser.add_argument("--tokens", type=int, help="the most in an answer: by default 48, or with --data 512")
    parser.add_argument("--rounds", type=int, help="by default 5, or with --data 1")
    parser.add_argument("--dtype", choices=DTYPES, help="by default, the device's own")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--peers", nargs="+", default=["grouped_mm", "eager"], help="the experts of transformers")
    return parser.parse_args()


def read_prompts(options: argparse.Namespace) -> list[list[int]]:
    tokenizer, questions = moezoo.load_tokenizer(options.model), [PROMPT]
    if options.data:
        questions = [json.loads(line)["question"] for line in options.data.read_text().splitlines()[: options.prompts]]
    chats = ([{"role": "user", "content": question}] for question in questions)
    texts = (tokenizer.apply_chat_template(chat, add_generation_prompt=True) for chat in chats)
    return [tokenizer.encode(text, add_special_tokens=False) for text in texts]


def through_stop(ids: list[int], stops: list[int]) -> list[int]:
    return ids[: next((place + 1 for place, token in enumerate(ids) if token in stops), None)]


def main() -> None:
    options = arguments()
    transformers.logging.disable_progress_bar()
    limit, rounds = options.tokens or (512 if options.data else 48), options.rounds or (1 if options.data else 5)
    dtype, prompts = DTYPES.get(options.dtype) or native_dtype(options.device), read_prompts(options)
    ours = moezoo.from_pretrained(options.model, dtype=dtype, device=options.device)
    theirs: Any = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype).to(options.device)
    stops = stop_tokens(theirs.generation_config.to_dict())
    padded = pad_sequence(list(map(torch.tensor, prompts)), True, -1, "left").to(options.device)
    ids, mask = padded.clamp(min=0), (padded >= 0).long()

    def decode(side: str, tokens: int) -> list[list[int]]:
        if side in options.peers:
            theirs.set_experts_implementation(side)
            output = theirs.generate(ids, attention_mask=mask, max_new_tokens=tokens, do_sample=False)
        else:
            with patch.object(cache, "MIN_SHARED", cache.MIN_SHARED if side == OURS else sys.maxsize):
                output = moezoo.generate(ours, ids, attention_mask=mask, max_new_tokens=tokens)
        return [through_stop(row, stops) for row in output[:, ids.shape[1] :].tolist()]

    computed = sum(len(part.ids) for part in {part for path in cache.split_shared(prompts) for part in path})
    total = sum(map(len, prompts))
    print(f"{len(prompts)} prompts of {total} tokens, of which sharing saves {1 - computed / total:.0%}; {dtype}")
    speeds: dict[str, list[float]] = {side: [] for side in (OURS, *[UNSHARED] * (computed < total), *options.peers)}
    answers = {side: decode(side, 2) for side in speeds}  # which reads the weights, and builds the kernels
    for _ in range(rounds):
        for side, measured in speeds.items():
            started, answers[side] = time.perf_counter(), decode(side, limit)
            measured.append(sum(map(len, answers[side])) / (time.perf_counter() - started))
    best = max(median(speeds[side]) for side in options.peers)
    for side, measured in speeds.items():
        lengths, same = list(map(len, answers[side])), sum(map(list.__eq__, answers[side], answers[OURS]))
        print(
            f"{side:<19} {median(measured):.1f} tokens/s ({min(measured):.1f} to {max(measured):.1f}), "
            f"{median(measured) / best:.2f} of the best peer; {sum(lengths)} new tokens, at most {max(lengths)} in a "
            f"row; {same} answers equal moezoo's"
        )
    if dtype == torch.float32 and any(each != answers[OURS] for each in answers.values()):  # bfloat16 flips close calls
        raise SystemExit("The sides gave different tokens.")


if __name__ == "__main__":
    main()
