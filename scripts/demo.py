"""Teaches Granite to file support tickets in a fixed format, and shows it before and after.

The 56 examples in recipes/tickets-*.jsonl are model-written.
"""

import json
import shlex
import subprocess
import sys
from datetime import datetime
from pathlib import Path

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
TRAIN, HELD_OUT = "recipes/tickets-train.jsonl", "recipes/tickets-eval.jsonl"
ROOT = Path(__file__).parent.parent


def moezoo(*arguments: str) -> str:
    print(f"\n$ moezoo {shlex.join(arguments)}", flush=True)
    ran = subprocess.run([sys.executable, "-m", "moezoo", *arguments], cwd=ROOT, stdout=subprocess.PIPE, text=True)
    if ran.returncode:
        sys.exit(ran.returncode)
    print(ran.stdout, end="")
    return ran.stdout.strip()


def try_out(model: str, prompt: str) -> str:
    loss = json.loads(moezoo("eval", model, "--data", HELD_OUT, "--json"))["loss"]
    answer = moezoo("generate", model, "--prompt", prompt, "--max-new-tokens", "24")
    return f"held-out loss {loss:.3f}, answer {answer!r}"


def main() -> None:
    prompt = json.loads((ROOT / HELD_OUT).read_text().splitlines()[0])["prompt"]
    run = f"runs/demo-{datetime.now():%Y%m%d-%H%M%S}"
    before = try_out(MODEL, prompt)
    settings = ("--set", "train.batch_tokens=512", "--set", "optimizer.lr=5e-4")
    moezoo("train", "lora", "--model", MODEL, "--data", TRAIN, "--output", run, *settings)
    after = try_out(run, prompt)
    print(f"\nprompt   {prompt}\nbefore   {before}\nafter    {after}\nadapter  {run}/final, in PEFT's format")


if __name__ == "__main__":
    main()
