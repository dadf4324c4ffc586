"""What the races against TRL's trainers have in common: their settings, their results, and the peer's model."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

LR = 1e-6  # low enough that the routing stays as it is


@dataclass(frozen=True)
class Setup:
    model: str
    data: Path  # as given, with a "question" and an "answer" in each record
    folder: Path  # for the race's inputs, which both sides read
    device: str
    dtype: str
    records: int  # in a step
    steps: int  # that are timed. One more comes first, to warm up


@dataclass
class Run:
    seconds: dict[str, float]  # of all the timed steps, by phase
    peak: int  # bytes
    trained: int  # parameters
    computed: int  # tokens in the timed steps' training passes
    settings: str
    same: dict[str, float] = field(default_factory=dict)  # figures on which the sides must agree


class Race(NamedTuple):
    unit: str
    work: Callable[[Setup], float]  # units in the timed steps
    records: int  # in a step, by default
    speed_aim: float
    memory_aim: float | None
    write_inputs: Callable[[Setup], None]
    ours: Callable[[Setup, dict[str, Any]], Run]
    overrides: dict[str, dict[str, Any]]  # of the recipe, for each side of moezoo
    peer: Callable[[Setup, str], Run]
    peers: Sequence[str]  # the variants to try, by default


def now(device: str) -> float:
    import torch

    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def trained_values(model: Any) -> int:
    return sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)


def our_trainer(recipe: str, setup: Setup, overrides: dict[str, Any]) -> Any:
    """Sets up `moezoo train` on its default settings, apart from the size of a step."""
    import moezoo
    from moezoo.distributed.world import World, pick_device
    from moezoo.train.setup import load, prepare
    from moezoo.train.step import Trainer

    settings = {"model.name": setup.model, "model.device": setup.device, "model.dtype": setup.dtype}
    common = {"optimizer.lr": LR, "train.batch_examples": setup.records, "train.steps": setup.steps + 1}
    loaded = moezoo.Recipe.load(recipe, overrides=settings | common | overrides)
    return Trainer(load(prepare(loaded, World(pick_device(setup.device)))))


def our_settings(job: Any) -> str:
    compiled = "compiled" if job.model.may_compile else "eager"
    return ", ".join([compiled, f"recompute {job.plan.settings.recompute}", *job.paths])


def peer_model(setup: Setup, variant: str) -> tuple[Any, Any]:
    """Returns the model and PEFT's config, with moezoo's rank and targets. A variant names the experts' kernel."""
    import peft
    import torch
    import transformers

    experts, *extras = variant.split("+")
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(
        setup.model,
        dtype=getattr(torch, setup.dtype),
        experts_implementation=experts,
        attn_implementation="flex_attention" if "flex" in extras else None,
    )
    for parameter in model.parameters():  # lets go of the mapped file, which counts as memory
        parameter.data = parameter.data.to(setup.device, copy=True)
    for layer in model.model.layers if "compile" in extras else ():
        layer.compile()
    linears = [name for name, each in model.named_modules() if isinstance(each, torch.nn.Linear)]
    linears = [name for name in linears if name.endswith(("_proj", "put_linear"))]
    stacks = [name for name, parameter in model.named_parameters() if parameter.ndim == 3 and "experts" in name]
    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules=linears, target_parameters=stacks)
    return model.to(setup.device), config


def peer_settings(setup: Setup, variant: str) -> dict[str, Any]:
    """Returns the arguments that the configs of TRL's trainers have in common."""
    return {
        "output_dir": str(setup.folder / variant),
        "use_cpu": setup.device == "cpu",
        "bf16": setup.dtype == "bfloat16",
        "learning_rate": LR,
        "optim": "adamw_torch_fused",
        "max_steps": setup.steps + 1,
        "gradient_checkpointing": "recompute" in variant.split("+"),
        "router_aux_loss_coef": 0,  # as under moezoo's LoRA
        "save_strategy": "no",
        "logging_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def train_peer(trainer: Any, device: str) -> float:
    """Runs a trainer to its end, and returns the seconds of all its steps but the first."""
    import peft.helpers
    import transformers

    ends = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(now(device))

    trainer.add_callback(Clock())
    trainer.remove_callback(transformers.PrinterCallback)
    # Under autocast, widening each input for LoRA's float32 weights would be wasted work.
    with peft.helpers.disable_input_dtype_casting(trainer.model):
        trainer.train()
    return ends[-1] - ends[0]
