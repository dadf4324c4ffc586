"""Runs the command line, and does to its own process what the library must not: tuning, signals and exit statuses."""

import ctypes
import logging
import multiprocessing
import os
import platform
import re
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from moezoo.cli.commands import program
from moezoo.console import is_reporter, print_error
from moezoo.errors import MoezooError
from moezoo.signals import handled_by

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4


def main() -> None:
    with own_process():
        program(sys.argv[1:], prog_name="moezoo")


def tune() -> None:
    """Configures the allocators and oneDNN, unless the user has. Call it before torch is imported."""
    # oneDNN generates a kernel for each bfloat16 shape, and by default keeps too few for uneven expert groups.
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "16384")
    # Triton warns that this default is to change. Setting it keeps today's rounding.
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
    # Token counts vary at every pass, and segments of fixed sizes would fragment a GPU's memory.
    if sys.platform == "linux" and not any(re.fullmatch(r"PYTORCH_\w*ALLOC_CONF", name) for name in os.environ):
        os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        libc = ctypes.CDLL(None)
        if os.environ.get("WORLD_SIZE", "1") == "1":
            # Page faults on large fresh tensors can cost a quarter of a step, so freed memory is kept for reuse.
            libc.mallopt(_M_MMAP_MAX, 0)
        else:  # FSDP's buffers would leave that heap in pieces, and near twice the size
            libc.mallopt(_M_MMAP_THRESHOLD, 2**22)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)  # never


class _SignalExit(SystemExit):
    """Ends the process as an exception, so that a half-written folder is removed."""


def _exit_on(number: int, frame: object) -> NoReturn:
    raise _SignalExit(128 + number)


@contextmanager
def own_process() -> Iterator[None]:
    tune()
    # Saving gathers divided experts in two stages, and torch warns of that on every rank.
    logging.getLogger("torch.distributed.tensor._redistribute").addFilter(lambda r: "sequential" not in str(r.msg))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a script's background job starts with it ignored
    try:
        with handled_by(_exit_on):
            yield
    except _SignalExit as ended:
        if multiprocessing.active_children() or sum(not thread.daemon for thread in threading.enumerate()) > 1:
            with suppress(OSError):
                sys.stdout.flush()
            os._exit(ended.args[0])  # Python would wait for these workers, which a user's function may have left
        raise
    except (MoezooError, OSError) as error:  # the system names the path and the cause of what it refuses
        if _is_mine_to_report(error):
            print_error(error)
        sys.exit(2)


def _is_mine_to_report(error: Exception) -> bool:
    """Decides which rank prints an error. The others wait, as torchrun ends all as soon as one has ended."""
    if is_reporter(error, int(os.environ.get("RANK", 0))):
        return True
    reporter = getattr(error, "reporter", None)
    signal.signal(signal.SIGTERM, lambda *_: os._exit(2))
    time.sleep(10 if reporter is None else 4)
    return reporter is None  # it came before the ranks had met, and the node's first rank did not have it
