"""What the tests of the benchmarks share."""

import json

from click.testing import CliRunner

from testing.models import random_blocks

TENSORS = {
    "token_embd.weight": random_blocks("Q6_K", 50, 256),
    "blk.0.attn_q.weight": random_blocks("Q4_K", 64, 256),
    "blk.0.attn_k.weight": random_blocks("Q4_K", 64, 256, seed=1),
    "blk.0.attn_norm.weight": random_blocks("F32", 256),
    "blk.0.ffn_gate_inp.weight": random_blocks("F32", 4, 256),
}
MICROSECONDS = {
    "mma16_tensorcore": 2,
    "raw_tensorcore": 3,
    "portable": 8,
    "move_bytes": 10,
    "copy_bytes": 50,
}


def invoke(command, *arguments, status=0):
    result = CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.output


def fake_peer(folder, body):
    (path := folder / "llama-bench").write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path
