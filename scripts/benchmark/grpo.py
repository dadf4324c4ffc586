"""The race of GRPO with LoRA. A step samples a group for each prompt, scores the answers, and updates once."""

import json
from typing import Any

from benchmark import worker
from benchmark.objectives import (
    Race,
    Run,
    Setup,
    now,
    our_settings,
    our_trainer,
    peer_model,
    peer_settings,
    train_peer,
    trained_values,
)

GROUP, NEW_TOKENS = 8, 32  # few enough that nearly every answer has them all, so that both sides sample as many
SAMPLING, TRAINING, CHECK = "sampling", "training", "sampled tokens"


def by_place(completions: list[Any], **_: Any) -> list[float | None]:
    """Gives no group equal rewards, as moezoo would skip that group's pass."""
    return [place % GROUP for place in range(len(completions))]


def write_inputs(setup: Setup) -> None:
    count = setup.records * (setup.steps + 1)
    problems = [json.loads(line) for line in setup.data.read_text(encoding="utf-8").splitlines()[:count]]
    if len(problems) < count:
        raise ValueError(f"{setup.data} has {len(problems)} problems, and these steps need {count}.")
    prompts = [
        {"prompt": [{"role": "user", "content": each["question"]}], "answer": each["answer"]} for each in problems
    ]
    (setup.folder / "prompts.json").write_text(json.dumps(prompts))


def ours(setup: Setup, overrides: dict[str, Any]) -> Run:
    from moezoo.data.batching import Step

    own = {"grpo.reward": f"{__file__}:by_place", "grpo.group": GROUP, "grpo.max_new_tokens": NEW_TOKENS}
    trainer = our_trainer("grpo", setup, own | overrides | {"data.train": setup.folder / "prompts.json"})
    job, grpo, size = trainer.job, trainer.objective, setup.records
    worker._reset_peak(setup.device)
    rows = []
    for number, start in enumerate(range(0, len(job.examples), size), 1):
        started, step = now(setup.device), grpo.sample(number, Step(job.examples[start : start + size], False))
        sampled, line = now(setup.device), trainer.step(number, step, grpo.micro_batches(step))
        rows.append((sampled - started, now(setup.device) - sampled, line["computed_tokens"], step.label_tokens))
    sampling, training, computed, tokens = map(sum, zip(*rows[1:], strict=True))
    seconds: dict[str, float] = {SAMPLING: sampling, TRAINING: training}
    peak = worker.peak_memory(setup.device)
    return Run(seconds, peak, job.trained_values, computed, our_settings(job), {CHECK: tokens})


def peer(setup: Setup, variant: str, reward: Any = by_place, limits: Any = None, **more: Any) -> Run:
    """`GRPOTrainer`. A variant may add the answers in a micro-batch, "recompute", "flex" and "compile"."""
    import datasets
    import torch
    import trl

    answers = setup.records * GROUP
    size = next((int(part) for part in variant.split("+") if part.isdigit()), answers)
    if answers % size:
        raise ValueError(f"{variant} does not divide a step of {answers} answers.")
    rows, limits = [], limits or {"max_completion_length": NEW_TOKENS}

    class Trainer(trl.GRPOTrainer):
        def _generate_and_score_completions(self, inputs: Any) -> Any:
            with torch.autocast(setup.device, torch.bfloat16, enabled=setup.dtype == "bfloat16"):  # as in training
                started, found = now(setup.device), super()._generate_and_score_completions(inputs)
            computed = found["prompt_ids"].numel() + found["completion_ids"].numel()
            sampled = int((found["completion_mask"] * found.get("tool_mask", 1)).sum())
            rows.append((now(setup.device) - started, computed, sampled))
            return found

    config = trl.GRPOConfig(
        **peer_settings(setup, variant),
        **limits,
        per_device_train_batch_size=size,
        gradient_accumulation_steps=answers // size,
        num_generations=GROUP,
        shuffle_dataset=False,
    )
    model, lora = peer_model(setup, variant)
    prompts = datasets.Dataset.from_list(json.loads((setup.folder / "prompts.json").read_text()))
    worker._reset_peak(setup.device)
    trainer: Any = Trainer(model, reward, config, prompts, peft_config=lora, **more)
    total = train_peer(trainer, setup.device)
    sampling, computed, tokens = map(sum, zip(*rows[1:], strict=True))
    seconds, peak = {SAMPLING: sampling, TRAINING: total - sampling}, worker.peak_memory(setup.device)
    return Run(seconds, peak, trained_values(trainer.model), computed, variant, {CHECK: tokens})


RACE = Race(
    unit="steps",
    work=lambda setup: setup.steps,
    records=2,
    speed_aim=2.0,
    memory_aim=None,
    write_inputs=write_inputs,
    ours=ours,
    overrides={"moezoo": {}, "moezoo, no sharing in training": {"train.share_prefixes": False}},
    peer=peer,
    peers=("grouped_mm+8",),
)
