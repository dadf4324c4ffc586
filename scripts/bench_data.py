"""Races the preparation of chat records against `datasets.map` with `apply_chat_template`, on the same cores.

It needs the dev and bench extras, and a machine that is doing nothing else. docs/performance.md gives the method.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from moezoo.data.workers import worker_count


def write_chats(source: Path, file: Path, count: int) -> None:
    """Writes GSM8K's problems with new numbers, so that no record repeats. Every fourth chat has two exchanges."""
    problems, draw = [json.loads(line) for line in source.read_text().splitlines()], random.Random(0)
    with file.open("w") as out:
        for number in range(count):
            turns = [
                {"role": role, "content": re.sub(r"\d+", lambda _: str(draw.randrange(1000)), problem[key])}
                for problem in draw.choices(problems, k=1 + (number % 4 == 0))
                for role, key in (("user", "question"), ("assistant", "answer"))
            ]
            print(json.dumps({"messages": turns}), file=out)


def ours(model: str, file: str) -> int:
    """Does all that `moezoo train` does with data before its first step."""
    import moezoo
    from moezoo.data.batching import plan_steps
    from moezoo.data.overview import read

    recipe = moezoo.Recipe.load("lora", overrides={"model.name": model})
    return sum(step.tokens for step in plan_steps(read([file], recipe)[0].examples, recipe.train))


def peer(model: str, file: str) -> int:
    """Tokenizes with `datasets.map`, batched and in a process for each core. It works out no labels."""
    import datasets
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)

    def encode(chats: list[Any]) -> dict[str, Any]:
        ids: Any = tokenizer.apply_chat_template(chats, return_dict=False)
        return {"input_ids": ids, "length": list(map(len, ids))}

    options = {"input_columns": "messages", "remove_columns": "messages", "batched": True, "num_proc": worker_count()}
    mapped = datasets.load_dataset("json", data_files=file, split="train").map(encode, **options)
    return int(mapped.data["length"].to_numpy().sum())


def measure(side: str, model: str, file: Path, cache: Path) -> tuple[float, int, int]:
    """Returns a side's seconds from launch, the peak resident memory of all its processes, and its tokens."""
    caches = {"MOEZOO_CACHE": str(cache), "HF_DATASETS_CACHE": str(cache), "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}
    command = [sys.executable, __file__, str(file), "--model", model, "--side", side]
    started, peak = time.perf_counter(), 0
    with psutil.Popen(command, env=os.environ | caches, stdout=subprocess.PIPE) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(each.memory_info().rss for each in (process, *process.children(recursive=True))))
            time.sleep(0.2)
        return time.perf_counter() - started, peak, int(process.stdout.read())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="GSM8K as JSON Lines")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--records", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--side", choices=["moezoo", "peer"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side:
        print((ours if options.side == "moezoo" else peer)(options.model, options.source))
        return
    print("| records | tokens | side | seconds | peak GB |\n| --- | --- | --- | --- | --- |")
    for count in options.records:
        with tempfile.TemporaryDirectory() as scratch:
            write_chats(Path(options.source), file := Path(scratch, "chats.jsonl"), count)
            totals = set()
            for side, title in (("moezoo", "moezoo"), ("moezoo", "moezoo, second start"), ("peer", "datasets.map")):
                seconds, peak, tokens = measure(side, options.model, file, Path(scratch, side))
                print(f"| {count:,} | {tokens:,} | {title} | {seconds:.0f} | {peak / 1e9:.2f} |", flush=True)
                totals.add(tokens)
            if len(totals) > 1:
                sys.exit("The sides differ in their tokens.")


if __name__ == "__main__":
    main()
