"""Writes a task that is small enough for a CPU, with a file for each stage of tuning and one to score them on.

The task is to answer with the tens digit of a number, and nothing else. No two records have the same number.
"""

import argparse
import json
import random
from itertools import permutations
from pathlib import Path

SIZES = {"sft": 16, "pairs": 64, "problems": 160, "test": 200}


def record(digits: tuple[str, ...], is_pair: bool, draws: random.Random) -> dict[str, str]:
    *higher, tens, ones = digits
    answers = {"chosen": tens, "rejected": draws.choice([*higher, ones])} if is_pair else {"completion": tens}
    return {"prompt": f"What is the tens digit of {''.join(digits)}?"} | answers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder")
    folder, draws = parser.parse_args().folder, random.Random(0)
    if folder.exists():
        parser.error(f"{folder} is already there")
    folder.mkdir(parents=True)
    unused = draws.sample(list(permutations("123456789", 5)), sum(SIZES.values()))
    for name, size in SIZES.items():
        records = (record(unused.pop(), name == "pairs", draws) for _ in range(size))
        (folder / f"{name}.jsonl").write_text("".join(f"{json.dumps(each)}\n" for each in records))


if __name__ == "__main__":
    main()
