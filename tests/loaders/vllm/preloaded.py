"""Imported once by the process from which `servers.forked` forks each `qpack serve`."""

import os
import sys

import torch
import vllm.entrypoints.cli.serve
import vllm.v1.engine.async_llm
import vllm.v1.engine.core
import vllm.v1.worker.cpu.standalone_model_runner  # noqa: F401

from qpack.cli import main
from tests.support.vllm_runs import speed_up_starts

speed_up_starts()
# vLLM compiles a few helpers even in eager mode, which each server would do anew.
torch.compiler.set_stance("force_eager")


def serve(words, log, environment):
    os.setsid()
    os.chdir(log.parent)
    os.environ.update(environment)
    with log.open("a") as output:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())
    main.main(["serve", *words])
