"""The race of DPO with LoRA. Each side first takes the starting model's log-probabilities, and then its steps."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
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

STARTING, STEPS, CHECK = "starting model", "steps", "summed log-probability"


def write_inputs(setup: Setup) -> None:
    """A problem's own answer is chosen, and the next problem's is rejected, so that a pair shares only its prompt.

    A step's pairs are sorted by length, which spares the peer some padding.
    """
    import moezoo
    from moezoo.data.overview import read

    count, path = setup.records * (setup.steps + 1), setup.folder / "texts.json"
    problems = [json.loads(line) for line in setup.data.read_text(encoding="utf-8").splitlines()[: count + 1]]
    if len(problems) <= count:
        raise ValueError(f"{setup.data} has {len(problems)} problems, and these steps need {count + 1}.")
    texts = [
        {"question": problem["question"], "answer": each["answer"]}
        for index, problem in enumerate(problems[:count])
        for each in problems[index : index + 2]
    ]
    path.write_text(json.dumps(texts))
    examples = read([str(path)], moezoo.Recipe.load("lora", overrides={"model.name": setup.model}))[0].examples
    rows = [{"input_ids": ids.tolist(), "labels": labels.tolist()} for ids, labels in examples]
    pairs = [{"chosen": one, "rejected": other} for one, other in zip(rows[::2], rows[1::2], strict=True)]
    longest = [max(len(side["input_ids"]) for side in pair.values()) for pair in pairs]
    order = sorted(range(count), key=lambda index: (index // setup.records, longest[index]))
    (setup.folder / "pairs.json").write_text(json.dumps([pairs[index] for index in order]))


def ours(setup: Setup, overrides: dict[str, Any]) -> Run:
    from moezoo.data.batching import Step

    trainer = our_trainer("dpo", setup, overrides | {"data.train": setup.folder / "pairs.json"})
    job, dpo, size = trainer.job, trainer.objective, setup.records
    worker._reset_peak(setup.device)
    ends = []

    def clocked(pairs: Any) -> Any:
        found = dpo.log_probabilities(pairs)
        ends.append(now(setup.device))
        return found

    with TemporaryDirectory() as folder:  # of its own, or it would read an earlier run's results
        dpo.references.keep([job.examples[:size], job.examples[size:]], clocked, Path(folder), has_checkpoint=False)
    computed = []
    for number, start in enumerate(range(0, len(job.examples), size), 1):
        step = Step(job.examples[start : start + size], ends_epoch=False)
        computed.append(trainer.step(number, step, dpo.micro_batches(step))["computed_tokens"])
        ends.append(now(setup.device))
    seconds = {STARTING: ends[1] - ends[0], STEPS: ends[-1] - ends[2]}
    peak, same = worker.peak_memory(setup.device), {CHECK: dpo.references.of(job.examples).sum().item()}
    return Run(seconds, peak, job.trained_values, sum(computed[1:]), our_settings(job), same)


def peer(setup: Setup, variant: str) -> Run:
    """`DPOTrainer`. A variant may add the pairs in a micro-batch, "recompute", "flex" and "compile"."""
    import datasets
    import trl

    size = next((int(part) for part in variant.split("+") if part.isdigit()), setup.records)
    if setup.records % size:
        raise ValueError(f"{variant} does not divide a step of {setup.records} pairs.")
    passes, ends, tokens = setup.records // size, [], []

    class Trainer(trl.DPOTrainer):
        def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
            return dataset  # it has its tokens

        def compute_ref_log_probs(self, model: Any, inputs: Any) -> Any:
            found = super().compute_ref_log_probs(model, inputs)
            ends.append(now(setup.device))
            return found

        def compute_loss(self, model: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
            tokens.append(inputs["input_ids"].numel())
            return super().compute_loss(model, inputs, *arguments, **options)

    datasets.disable_progress_bars()
    pairs = datasets.Dataset.from_list(list(map(_split, json.loads((setup.folder / "pairs.json").read_text()))))
    config = trl.DPOConfig(
        **peer_settings(setup, variant),
        per_device_train_batch_size=size,
        gradient_accumulation_steps=passes,
        train_sampling_strategy="sequential",
        precompute_ref_log_probs=True,
        max_length=None,
        pad_to_multiple_of=None,
    )
    model, lora = peer_model(setup, variant)
    worker._reset_peak(setup.device)
    trainer: Any = Trainer(model, args=config, train_dataset=pairs, peft_config=lora)
    seconds = {STARTING: ends[-1] - ends[passes - 1], STEPS: train_peer(trainer, setup.device)}
    total = sum(sum(trainer.train_dataset[f"ref_{side}_logps"]) for side in ("chosen", "rejected"))
    peak, trained = worker.peak_memory(setup.device), trained_values(trainer.model)
    return Run(seconds, peak, trained, sum(tokens[passes:]), variant, {CHECK: total})


def _split(pair: dict[str, dict[str, list[int]]]) -> dict[str, list[int]]:
    """Returns a pair as TRL holds it. What follows an answer's last label is learned by neither side."""
    learned = {key: [at for at, label in enumerate(side["labels"]) if label != -100] for key, side in pair.items()}
    answers = {f"{key}_ids": pair[key]["input_ids"][places[0] : places[-1] + 1] for key, places in learned.items()}
    return {"prompt_ids": pair["chosen"]["input_ids"][: learned["chosen"][0]], **answers}


RACE = Race(
    unit="pairs",
    work=lambda setup: setup.records * setup.steps,
    records=4,
    speed_aim=3.0,
    memory_aim=0.5,
    write_inputs=write_inputs,
    ours=ours,
    overrides={"moezoo": {}, "moezoo, no sharing": {"train.share_prefixes": False}},
    peer=peer,
    peers=("grouped_mm+2",),
)
