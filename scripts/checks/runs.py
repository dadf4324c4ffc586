"""The parts that run `moezoo train` under torchrun. Every step has the same examples, so the loss must fall."""

import json
import random
import shutil
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from checks.models import model_folder
from checks.parts import Check

Facts = dict[str, Any]

STEPS = 8
MICRO_BATCH_TOKENS = {"cuda": 8192, "cpu": 128}
LEARNING_RATES = {"lora": 2e-4, "esft": 2e-4, "full": 2e-5, "dpo": 2e-4, "grpo": 2e-3}
LOSS_TOLERANCE = {"cuda": 1e-2, "cpu": 1e-4}  # relative; in bfloat16, and in float32
ROUNDED_TOLERANCE = 2e-2  # with weights and activations in 8 bits
MEMORY_AIM = 0.1
LOG_PROB_GAP = {"cuda": 5e-2, "cpu": 1e-4}  # between sampling and training, a token
HEADER = (
    "| run | ranks | paths | loss | first step, s | later steps, s: median, most | planned GiB | measured GiB | plan's error |\n"  # noqa: E501
    + "| --- " * 9
    + "|"
)


class Run(NamedTuple):
    name: str
    recipe: str
    settings: tuple[str, ...] = ()
    model: str = "deepseek"
    ranks: int = 1
    killed_at: int = 0  # the step


def train(check: Check) -> None:
    _run_all(
        check,
        Run("qwen-lora", "lora", model="qwen"),
        Run("qwen-full", "full", ("optimizer.precision=bfloat16",), model="qwen"),
        Run("deepseek-lora", "lora", ("train.compile=true",)),  # the one run that a rehearsal compiles
        Run("deepseek-full", "full"),
    )


def resume(check: Check) -> None:
    whole = Run("whole", "lora", ("output.save_every=2",))
    _compare(check, whole, whole._replace(name="resumed", killed_at=6))


def offload(check: Check) -> None:
    _compare(check, Run("on-device", "full"), Run("offloaded", "full", ("parallel.offload=true",)))


def stream(check: Check) -> None:
    tiles = f"train.tile_tokens={MICRO_BATCH_TOKENS[check.device] * 5 // 16}"  # which end within documents
    _compare(check, Run("held", "lora"), Run("streamed", "lora", ("model.stream=true", tiles)))


def nf4(check: Check) -> None:
    _run_all(check, Run("nf4", "lora", ("model.quantize=nf4", "train.recompute=full")))


def mixers(check: Check) -> None:
    _run_all(check, *(Run(name, "lora", model=name) for name in ("delta-rule", "mamba", "sinks")))


def eight_bit(check: Check) -> None:
    packed = (Run(name, "lora", (f"model.quantize={name}",)) for name in ("int8", "fp8"))
    _compare(check, Run("unquantized", "lora"), *packed, tolerance=ROUNDED_TOLERANCE)


def esft(check: Check) -> None:
    _run_all(check, Run("esft", "esft"))


def dpo(check: Check) -> None:
    _compare(check, Run("dpo", "dpo"), Run("dpo-unshared", "dpo", ("train.share_prefixes=false",)))


def grpo(check: Check) -> None:
    (facts,) = _run_all(check, Run("grpo", "grpo", (f"grpo.reward={__file__}:low_ids", "grpo.max_new_tokens=16")))
    if facts:
        text = f"The log-probabilities of sampling and training differ by at most {facts['log_prob_gap']:.1e} a token."
        check.record(f"\n{text}", faults=[] if facts["log_prob_gap"] <= LOG_PROB_GAP[check.device] else [text])


def low_ids(completion_ids: list[list[int]]) -> list[float]:
    """Is a reward that a model with random weights can raise."""
    return [-median(ids) for ids in completion_ids]


def ranks(check: Check) -> None:
    layouts = {"fsdp": 1, "divided-experts": 2}
    sharded = (Run(name, "lora", (f"parallel.expert_degree={n}",), ranks=2) for name, n in layouts.items())
    _compare(check, Run("alone", "lora"), *sharded)


def _compare(check: Check, reference: Run, *others: Run, tolerance: float = 0) -> None:
    expected, *results = _run_all(check, reference, *others)
    for run, facts in zip(others, results, strict=True):
        if expected and facts:
            gap = max(abs(a / b - 1) for a, b in zip(facts["losses"], expected["losses"], strict=True))
            text = f"The losses of {run.name} and {reference.name} differ by at most {gap:.1e} of their size."
            check.record(f"\n{text}", faults=[] if gap <= max(tolerance, LOSS_TOLERANCE[check.device]) else [text])


def _run_all(check: Check, *runs: Run) -> list[Facts | None]:
    check.record(HEADER)
    with ThreadPoolExecutor(1 if check.serial else len(runs)) as pool:
        return list(pool.map(partial(_run, check), runs))


def _run(check: Check, run: Run) -> Facts | None:
    """Trains, and records the run's row. Returns None if it did not reach its end."""
    if run.killed_at:
        _launch(check, run)
    status = _launch(check, run._replace(killed_at=0))
    log, folder = Path(f"{run.name}.log").read_text(errors="replace").splitlines(), Path(run.name)
    if status:
        causes = [line for line in log if line.startswith("error: ") or "Error" in line.partition(": ")[0]]
        causes += [line for line in log if line.startswith("[rank") and "Error: " in line]
        cause = next((line for line in causes if "ChildFailedError" not in line), f"status {status}; see check.log")
        check.record(f"| {run.name} | {run.ranks} | failed |", faults=[f"{run.name}: {cause}"])
        return None
    steps = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    facts = json.loads(Path(f"{run.name}.json").read_text()) | {
        "losses": [-step["reward"] if "reward" in step else step["loss"] for step in steps],
        "log_prob_gap": max(step.get("log_prob_gap", 0) for step in steps),
        "seconds": [step["seconds"] for step in steps],
        "measured_gib": max(step["peak_gib"] for step in steps),
        "has_result": any(folder.glob("final/*.safetensors")),
        "warnings": [line for line in log if line.startswith("warning: ")],
    }
    shutil.rmtree(folder)
    faults = [f"{run.name}: {fault}" for fault in faults_of(run, facts, check.on_gpu)]
    check.record(_row(run, facts), faults=faults, **{run.name: facts})
    return facts


def faults_of(run: Run, facts: Facts, on_gpu: bool) -> Iterator[str]:
    losses, first = facts["losses"], facts["steps_taken"][0]
    if len(losses) != STEPS or not losses[-1] < losses[0]:
        yield f"the loss should fall over {STEPS} steps, and was {losses}"
    if not facts["has_result"]:
        yield "final/ has no weights"
    if run.killed_at and not 1 < first < run.killed_at:
        yield f"it went on from step {first}, and not from a checkpoint"
    tuned = {"compiled", "FlexAttention", *["grouped experts"] * facts["has_grouped_gemms"]}
    if on_gpu and (missing := tuned - set(facts["paths"])):
        yield f"it left the tuned path, and lacks: {', '.join(sorted(missing))}. {' '.join(facts['warnings'])}"


def _row(run: Run, facts: Facts) -> str:
    (first, *later), error = facts["seconds"], facts["planned_gib"] / facts["measured_gib"] - 1
    cells = (
        run.name,
        f"{facts['ranks']} on {facts['backend']}",
        ", ".join(facts["paths"]),
        f"{facts['losses'][0]:.3f} to {facts['losses'][-1]:.3f}",
        f"{first:.1f}",
        f"{median(later):.2f}, {max(later):.2f}",
        f"{facts['planned_gib']:.2f}",
        f"{facts['measured_gib']:.2f}",
        f"{error:+.0%}{f' (aim {MEMORY_AIM:.0%}, missed)' * (abs(error) > MEMORY_AIM)}",
    )
    return f"| {' | '.join(cells)} |"


def _launch(check: Check, run: Run) -> int:
    tokens, data = MICRO_BATCH_TOKENS[check.device], Path(f"{run.name}.jsonl")
    examples = [_record(run.recipe, ids) for ids in _examples(tokens)]
    data.write_text("".join(json.dumps(record) + "\n" for record in examples))
    settings = [f"model.device={check.device}", f"train.steps={STEPS}", f"train.batch_examples={len(examples)}"]
    settings += [f"train.micro_batch_tokens={tokens}", f"optimizer.lr={LEARNING_RATES[run.recipe]}"]
    settings += [] if check.on_gpu else ["train.compile=false", "model.dtype=float32"]
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={run.ranks}",
    ]
    rank = ["-m", "checks.rank", check.device, f"{run.name}.json", str(run.killed_at)]
    command = ["train", run.recipe, f"--model={model_folder(check, run.model)}", f"--data={data}", "--resume"]
    command += [f"--output={run.name}", *(f"--set={each}" for each in (*settings, *run.settings))]
    with Path(f"{run.name}{'-killed' * bool(run.killed_at)}.log").open("w") as log:
        return subprocess.run([sys.executable, *torchrun, *rank, *command], stdout=log, stderr=log).returncode


def _record(recipe: str, ids: list[int]) -> dict[str, Any]:
    if recipe != "dpo":
        return {"input_ids": ids}
    prompt, answer = ids[: len(ids) // 2], ids[len(ids) // 2 :]
    answers = {"chosen": answer, "rejected": [token ^ 1 for token in answer]}
    return {key: {"input_ids": prompt + each, "labels": [-100] * len(prompt) + each} for key, each in answers.items()}


def _examples(tokens: int) -> Iterator[list[int]]:
    """Yields examples of uneven length that nearly fill two micro-batches, with half of the rehearsal's vocabulary."""
    draw, left = random.Random(0), 2 * tokens - tokens // 16
    while left > 1:
        length = min(left, draw.randint(tokens // 64, tokens // 8))
        left -= length
        yield [draw.randrange(256) for _ in range(length)]
