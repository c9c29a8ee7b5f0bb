"""The bytes that an MoE matmul reads from host memory, as the interpreter counts loads."""

import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

import qpack
from qpack.loaders.gpu import discovery
from qpack.loaders.gpu.self_tests.cache_policy import HALF_LIFE_TOKENS, Policy
from testing.interpreted_device import InterpretedDevice
from testing.models import random_blocks
from testing.products import make_artifact

_EXPERTS = 16
_CHOSEN = 4
_SLOTS = 4
_COLS = 512
_TOKENS = 12
_PROMPT = 200


def traffic() -> dict[str, float]:
    """Over the bytes of the experts that the policy misses, with a quarter of them cached."""
    device = InterpretedDevice()
    blocks = random_blocks("Q4_K", _EXPERTS, 32, _COLS)
    expert_bytes = blocks.data[0].nbytes
    policy = Policy(_SLOTS, HALF_LIFE_TOKENS)
    ids = np.random.default_rng(0).random((_PROMPT, _EXPERTS)).argsort()[:, :_CHOSEN].copy()
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(discovery, "open_gpu", lambda index: device),
        qpack.load(
            make_artifact(Path(folder), {"w": blocks}), gpu_memory=_SLOTS * expert_bytes + 2048
        ) as model,
    ):

        def experts_read(some: np.ndarray) -> float:
            before = device.memory.bus_bytes
            model["w"].matmul(np.ones((len(some), _COLS), np.float16), experts=some)
            return float((device.memory.bus_bytes - before) / expert_bytes)

        read = sum(experts_read(own[None]) for own in ids[:_TOKENS])
        misses = sum(_CHOSEN - policy.use(["w"], own.tolist()) for own in ids[:_TOKENS])
        return {"decoding": read / misses, "a prompt": experts_read(ids) / (_EXPERTS - _SLOTS)}
