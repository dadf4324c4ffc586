"""One rank, forked from a process that has already imported torch and moezoo."""

import gc
import os
import runpy
import sys

import torch


def run_rank(arguments, environment, out, err, backend):
    gc.freeze()  # a collection would copy every page that the imports filled
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, file in ((1, out), (2, err)):
        os.dup2(os.open(file, os.O_WRONLY | os.O_APPEND), descriptor)
    torch.set_num_threads(1)
    torch.compiler.set_stance(force_backend=backend)
    run, sys.argv = (runpy.run_module, arguments[1:]) if arguments[0] == "-m" else (runpy.run_path, arguments)
    try:
        run(sys.argv[0], run_name="__main__")
    except Exception:
        sys.excepthook(*sys.exc_info())  # as the interpreter would: torch's hook starts each line with the rank
        sys.exit(1)
