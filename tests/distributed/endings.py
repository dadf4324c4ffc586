"""Run on two ranks: runs in which a user's function goes wrong on the second alone. The argument is their settings.

A signal reaches only the first rank, which is by then waiting for the second. Each rank prints how each run ended.
"""

import json
import os
import signal
import sys
import threading
from contextlib import suppress
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import moezoo
from moezoo.distributed import sync
from moezoo.run import saver

SETTINGS, RANK = json.loads(sys.argv[1]), int(os.environ["RANK"])
saver.TICK, saver._STUCK, sync.HEAD_START = 0.05, float("inf"), 0.2
signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
Path(f"{RANK}.pid").write_text(str(os.getpid()))


def tell(name, ending):
    print(json.dumps([name, RANK, ending]), flush=True)


def hang():
    os.kill(int(Path("0.pid").read_text()), signal.SIGTERM)
    threading.Event().wait()


def stick():
    while True:
        with suppress(BaseException):
            hang()


def at_step_3(mishap):
    calls = count(1)
    return lambda given: mishap() if RANK and next(calls) == 3 else given


def run(name, recipe="full", settings=(), **how):
    try:
        moezoo.finetune(moezoo.Recipe.load(recipe, overrides=SETTINGS | {"output.dir": name, **dict(settings)}), **how)
        tell(name, "finished")
    except (Exception, SystemExit) as error:
        tell(name, error.code if isinstance(error, SystemExit) else type(error).__name__)


seconds, saver.SECONDS = saver.SECONDS, 0 if RANK else saver.SECONDS
saver.spare_memory, saver._MAX_WAITING = lambda: 0, float("inf")
run("clock")
saver.SECONDS = seconds
run("raises", loss=at_step_3(lambda: 1 / 0))
run("exits", on_step=at_step_3(lambda: sys.exit(7)))
run("hangs", loss=at_step_3(hang))

sys.modules["mishap"] = SimpleNamespace(call=at_step_3(hang))
Path(f"reward{RANK}.py").write_text("import mishap\ndef f(prompts): return mishap.call([0.0] * len(prompts))\n")
run("reward", "grpo", {"grpo.reward": f"reward{RANK}.py:f", "grpo.max_new_tokens": 2, "data.train": "prompts.jsonl"})

saver._STUCK = 6
saver.os = SimpleNamespace(_exit=lambda status: (tell("sticks", status), os._exit(0)))
run("sticks", loss=at_step_3(stick))
