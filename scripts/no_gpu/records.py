"""Makes each objective's records, so that a micro-batch computes a given number of tokens."""

from collections.abc import Iterator
from typing import Any

from moezoo.recipe import Recipe
from moezoo.spec import IGNORE

ANSWER = 8  # tokens that GRPO samples for each answer


def records(recipe: Recipe, tokens: int, micro_batches: int, length: int) -> Iterator[dict[str, Any]]:
    """Each has a first token of its own, so that only a pair or a group shares a prefix."""
    sizes = [min(length, tokens - start) for start in range(0, tokens, length)] * micro_batches
    for number, size in enumerate(sizes):
        if recipe.dpo:
            prompt = _prompt(number, size - 2 * (answer := max(1, size // 4)))
            yield {
                side: {"input_ids": prompt + [token] * answer, "labels": [IGNORE] * len(prompt) + [token] * answer}
                for token, side in enumerate(("chosen", "rejected"))
            }
        elif recipe.grpo:
            yield {"input_ids": _prompt(number, size - recipe.grpo.group * ANSWER), "answer": "1"}
        else:
            yield {"input_ids": _prompt(number, size)}


def _prompt(number: int, length: int) -> list[int]:
    return [number] + [1] * (length - 1)
