"""One rank, forked from a process that has already imported torch and moezoo."""

import os
import runpy
import sys

import torch


def run_rank(arguments, environment, out, err, backend):
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, file in ((1, out), (2, err)):
        os.dup2(os.open(file, os.O_WRONLY | os.O_APPEND), descriptor)
    torch.set_num_threads(1)
    torch.compiler.set_stance(force_backend=backend)
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(sys.argv[0], run_name="__main__")
    else:
        sys.argv = arguments
        runpy.run_path(sys.argv[0], run_name="__main__")
