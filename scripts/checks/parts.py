"""The table of parts, and what a part is given. `python -m checks.parts NAME SETTING` runs one."""

import json
import pkgutil
import sys
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

LIMIT = 225  # seconds for a part, so that the default set's two rounds end within 8 minutes


class Part(NamedTuple):
    about: str
    function: str  # in this package. It takes a Check, and then the arguments
    arguments: tuple[str, ...] = ()
    round: int | None = None  # of the default set. A round's parts run side by side, and any other part runs alone
    limits: int = 1  # how many times the usual limit it may take


PARTS = {
    "train": Part("LoRA and full fine-tunes of both models under torchrun, on the tuned path", "runs:train", round=1),
    "kernels": Part("the device's kernels give the CPU's result", "tools:tests", ("test_device.py",), round=1),
    "resume": Part("a run that is killed and resumed matches one that is not", "runs:resume", round=2),
    "offload": Part("an offloaded run matches one on the device", "runs:offload", round=2),
    "stream": Part("a run that streams its weights in tiles matches one that holds them", "runs:stream", round=2),
    "nf4": Part("LoRA learns over 4-bit weights", "runs:nf4", round=2),
    "esft": Part("a few experts learn", "runs:esft", round=2),
    "decode": Part("decoding with a cache picks the tokens of a plain forward pass", "decoding:decode", round=2),
    "doctor": Part("moezoo doctor finds no problem", "tools:doctor", round=2),
    "journeys": Part("every command gives the CPU's result", "tools:tests", ("test_journeys.py",), limits=8),
    "mixers": Part("LoRA learns through the delta rule, Mamba-2 and attention sinks", "runs:mixers"),
    "8-bit": Part("LoRA over int8 and FP8 weights has the losses of LoRA over plain ones", "runs:eight_bit"),
    "dpo": Part("DPO learns to prefer the chosen answers", "runs:dpo"),
    "grpo": Part("GRPO raises its reward, and trains on the probabilities that it sampled from", "runs:grpo"),
    "qwen-peer": Part("Qwen2-57B-A14B races transformers with PEFT", "races:peer", ("qwen",)),
    "deepseek-peer": Part("DeepSeek-V2-Lite races transformers with PEFT", "races:peer", ("deepseek",)),
    "ranks": Part("FSDP2 and expert parallelism on two ranks match one process", "runs:ranks"),
    "qwen-twin": Part("Qwen2-57B-A14B races its dense twin", "races:twin", ("qwen",)),
    "deepseek-twin": Part("DeepSeek-V2-Lite races its dense twin", "races:twin", ("deepseek",)),
}
_recording = threading.Lock()


@dataclass(frozen=True)
class Check:
    """A part runs in a folder of its own. Its *.log files are kept, and the folder above is shared with the others."""

    device: str
    serial: bool
    peers: list[str]

    @property
    def on_gpu(self) -> bool:
        return self.device == "cuda"

    def record(self, text: str, *, faults: list[str] | None = None, **figures: Any) -> None:
        """Adds Markdown to the report at once, to outlast a crash or the time limit. A fault fails the part."""
        with _recording, Path("records.jsonl").open("a") as file:
            print(json.dumps({"text": text, "faults": faults or [], "figures": figures}), file=file)


if __name__ == "__main__":
    part = PARTS[sys.argv[1]]
    pkgutil.resolve_name(f"checks.{part.function}")(Check(**json.loads(sys.argv[2])), *part.arguments)
