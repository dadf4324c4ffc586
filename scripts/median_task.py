"""Writes a task that is small enough for a CPU, with a file for each stage of tuning and one to score them on.

The task is to answer with the median of three numbers, and nothing else. No two records have the same three.
"""

import argparse
import json
import random
from itertools import combinations
from pathlib import Path

SIZES = {"sft": 32, "pairs": 128, "problems": 256, "test": 200}


def record(numbers: tuple[int, ...], is_pair: bool, draws: random.Random) -> dict[str, str]:
    low, median, high = map(str, numbers)
    prompt = f"What is the median of {', '.join(draws.sample([low, median, high], 3))}?"
    if is_pair:
        return {"prompt": prompt, "chosen": median, "rejected": draws.choice([low, high])}
    return {"prompt": prompt, "completion": median}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder")
    folder, draws = parser.parse_args().folder, random.Random(0)
    if folder.exists():
        parser.error(f"{folder} is already there")
    folder.mkdir(parents=True)
    unused = draws.sample(list(combinations(range(10, 100), 3)), sum(SIZES.values()))
    for name, size in SIZES.items():
        records = (record(unused.pop(), name == "pairs", draws) for _ in range(size))
        (folder / f"{name}.jsonl").write_text("".join(f"{json.dumps(each)}\n" for each in records))


if __name__ == "__main__":
    main()
