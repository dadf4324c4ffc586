"""The race of distillation with LoRA, on the data's answers. The student is the first half of the teacher's blocks."""

import json
from dataclasses import replace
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

STEPS, CHECK = "steps", "first loss"
BETA = 0.5  # the peer's default


def write_inputs(setup: Setup) -> None:
    """Writes the student, and the tokens. A step's examples are sorted by length, which spares the peer padding."""
    import transformers

    import moezoo
    from moezoo.data.overview import read

    count, path = setup.records * (setup.steps + 1), setup.folder / "texts.json"
    problems = [json.loads(line) for line in setup.data.read_text(encoding="utf-8").splitlines()[:count]]
    if len(problems) < count:
        raise ValueError(f"{setup.data} has {len(problems)} problems, and these steps need {count}.")
    path.write_text(json.dumps([{key: each[key] for key in ("question", "answer")} for each in problems]))
    examples = read([str(path)], moezoo.Recipe.load("lora", overrides={"model.name": setup.model}))[0].examples
    order = sorted(range(count), key=lambda index: (index // setup.records, examples.lengths_N[index]))
    (setup.folder / "tokens.json").write_text(json.dumps(list(examples[order].records())))

    config = transformers.AutoConfig.from_pretrained(setup.model)
    config.num_hidden_layers //= 2
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[: config.num_hidden_layers]
    transformers.logging.set_verbosity_error()  # or it lists the blocks that are left out
    transformers.AutoModelForCausalLM.from_pretrained(setup.model, config=config).save_pretrained(_student(setup).model)
    transformers.AutoTokenizer.from_pretrained(setup.model).save_pretrained(_student(setup).model)


def _student(setup: Setup) -> Setup:
    return replace(setup, model=str(setup.folder / "student"))


def ours(setup: Setup, overrides: dict[str, Any]) -> Run:
    from moezoo.data.batching import Step

    settings = {"data.train": setup.folder / "tokens.json", "distill.teacher": setup.model, "distill.beta": BETA}
    trainer = our_trainer("distill", _student(setup), overrides | settings)
    job, distill, lines, ends = trainer.job, trainer.objective, [], []
    worker._reset_peak(setup.device)
    for number, start in enumerate(range(0, len(job.examples), setup.records), 1):
        step = distill.sample(number, Step(job.examples[start : start + setup.records], ends_epoch=False))
        lines.append(trainer.step(number, step, distill.micro_batches(step)))
        ends.append(now(setup.device))
    peak, computed = worker.peak_memory(setup.device), sum(line["computed_tokens"] for line in lines[1:])
    seconds, same = {STEPS: ends[-1] - ends[0]}, {CHECK: lines[0]["loss"]}
    return Run(seconds, peak, job.trained_values, computed, our_settings(job), same)


def peer(setup: Setup, variant: str) -> Run:
    """`GKDTrainer` with `lmbda=0`. A variant may add a micro-batch's examples, "recompute", "flex" and "compile"."""
    import datasets
    import torch
    import transformers
    from trl.experimental.gkd import GKDConfig, GKDTrainer

    size = next((int(part) for part in variant.split("+") if part.isdigit()), setup.records)
    if setup.records % size:
        raise ValueError(f"{variant} does not divide a step of {setup.records} examples.")
    passes, tokens, losses = setup.records // size, [], []

    class Trainer(GKDTrainer):
        def compute_loss(self, model: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
            tokens.append(inputs["input_ids"].numel())
            losses.append((loss := super().compute_loss(model, inputs, *arguments, **options)).detach())
            return loss

    def padded(rows: list[dict[str, list[int]]]) -> dict[str, torch.Tensor]:
        rows = [row | {"attention_mask": [1] * len(row["labels"])} for row in rows]
        pad, fills = torch.nn.utils.rnn.pad_sequence, {"input_ids": 0, "attention_mask": 0, "labels": -100}
        return {key: pad([torch.tensor(row[key]) for row in rows], True, fill) for key, fill in fills.items()}

    config = GKDConfig(
        **peer_settings(setup, variant),
        lmbda=0.0,
        beta=BETA,
        per_device_train_batch_size=size,
        gradient_accumulation_steps=passes,
        train_sampling_strategy="sequential",
        max_length=None,
    )
    (model, lora), (teacher, _) = peer_model(_student(setup), variant), peer_model(setup, variant)
    model.config.use_cache = teacher.config.use_cache = False
    trainer: Any = Trainer(
        model,
        teacher,
        config,
        data_collator=padded,
        train_dataset=datasets.Dataset.from_list(json.loads((setup.folder / "tokens.json").read_text())),
        processing_class=transformers.AutoTokenizer.from_pretrained(setup.model),
        peft_config=lora,
    )
    worker._reset_peak(setup.device)
    seconds = {STEPS: train_peer(trainer, setup.device)}
    peak, trained = worker.peak_memory(setup.device), trained_values(trainer.model)
    return Run(seconds, peak, trained, sum(tokens[passes:]), variant, {CHECK: float(sum(losses[:passes]))})


RACE = Race(
    unit="examples",
    work=lambda setup: setup.records * setup.steps,
    records=8,
    speed_aim=2.0,
    memory_aim=0.4,
    write_inputs=write_inputs,
    ours=ours,
    overrides={"moezoo": {}},
    peer=peer,
    peers=("grouped_mm+2", "grouped_mm+4"),
)
