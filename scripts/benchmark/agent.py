"""The race of GRPO with a tool, on the example in recipes/calculator. Each side samples episodes of its own."""

import runpy
from pathlib import Path
from typing import Any

from benchmark import grpo
from benchmark.objectives import Run, Setup

CALCULATOR = Path(__file__).parents[2] / "recipes/calculator/calculator.py"
NEW_TOKENS, TURNS = 96, 3
# TRL has no parser for Granite's calls, and takes this description of them.
GRANITE_4 = {
    "defaults": {"role": "assistant"},
    "start_anchor": "<|start_of_role|>assistant<|end_of_role|>",
    "fields": {
        "tool_calls": {
            "open": "<tool_call>",
            "close": "</tool_call>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
        "content": {"close": "<|end_of_text|>", "content": "text"},
    },
}


def right(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    from moezoo.inference.matching import number

    return [
        float(number(each[-1].get("content") or "", wanted)) for each, wanted in zip(completions, answer, strict=True)
    ]


def _with_own_tokens(run: Run) -> Run:
    """Moves the count of sampled tokens out of what must agree, as episodes differ in length."""
    run.settings += f"; {run.same.pop(grpo.CHECK):,} sampled tokens"
    return run


def ours(setup: Setup, overrides: dict[str, Any]) -> Run:
    own = {"grpo.tools": f"{CALCULATOR}:calculate", "grpo.reward": f"{__file__}:right", "grpo.max_turns": TURNS}
    return _with_own_tokens(grpo.ours(setup, own | {"grpo.max_new_tokens": NEW_TOKENS} | overrides))


def peer(setup: Setup, variant: str) -> Run:
    import transformers

    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(setup.model, padding_side="left")
    if "<|start_of_role|>" in tokenizer.chat_template:
        tokenizer.response_template = GRANITE_4
    limits = {"max_completion_length": NEW_TOKENS, "max_tool_calling_iterations": TURNS - 1}
    tools = [runpy.run_path(str(CALCULATOR))["calculate"]]
    return _with_own_tokens(grpo.peer(setup, variant, right, limits, processing_class=tokenizer, tools=tools))


RACE = grpo.RACE._replace(
    speed_aim=2.5,
    ours=ours,
    overrides={"moezoo": {}, "moezoo, every group trains": {"grpo.reward": f"{grpo.__file__}:by_place"}},
    peer=peer,
    peers=("eager+16", "eager+8"),
)
