"""Compiled code holds no weight, so like layers share it, and so does the next process."""

import json
import os
import subprocess
import sys

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import qpack
from qpack.hf import from_pretrained
from qpack.torch import Linear
from testing.models import random_blocks, write_gguf
from tests.support.commands import ROOT
from tests.support.language_models import logits_of, write_model

TENSORS = {
    name: random_blocks("Q4_K", 32, 256, seed=seed) for seed, name in enumerate("abcdefghijk")
}


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_one_compiled_layer_serves_every_layer(gpu, tmp_path, device):
    weights = qpack.load(write_gguf(tmp_path / "m.gguf", TENSORS), device)
    # Each token picks one column, so the answer is exact in whatever order a BLAS adds.
    counter, x = CompileCounterWithBackend("aot_eager"), torch.eye(256, device=weights.device)[::51]
    torch.compiler.reset()
    for name, blocks in list(TENSORS.items())[1:]:
        layer = torch.nn.Sequential(Linear(qpack.fuse([weights[name], weights["a"]])))
        found = torch.compile(lambda f, x: f(x), fullgraph=True, backend=counter)(layer, x)
        assert found[:, :32].tolist() == blocks.values.T[::51].tolist()
    assert counter.frame_count == 1


def test_and_every_layer_of_a_model(tmp_path):
    written = write_model(tmp_path, num_hidden_layers=3)
    model, counter = from_pretrained(written.path, "cpu")[0], CompileCounterWithBackend("aot_eager")
    model.config.use_cache = False
    torch.compiler.reset()
    for layer in model.model.layers:
        layer.compile(fullgraph=True, backend=counter)
    torch.testing.assert_close(logits_of(model), logits_of(written.reference), atol=2e-4, rtol=0)
    assert counter.frame_count == 1


COMPILE = """
import json, sys, torch, qpack
from torch._dynamo.utils import counters
weights = qpack.load(sys.argv[1], "cpu")
layers = [qpack.torch.Linear(weights[name]) for name in sys.argv[2]]
y = torch.compile(layers[-1], fullgraph=True)(torch.ones(256))
print(json.dumps([counters["inductor"]["fxgraph_cache_hit"], y.tolist()]))
"""


def test_the_compile_cache_holds_in_the_next_process(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", TENSORS)
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    for names, expected_hits in [("a", 0), ("abc", 1)]:
        command = [sys.executable, "-c", COMPILE, path, names]
        hits, y = json.loads(subprocess.check_output(command, cwd=ROOT, env=environment))
        assert hits == expected_hits
        assert y == pytest.approx(TENSORS[names[-1]].values.sum(1), abs=1e-3)
