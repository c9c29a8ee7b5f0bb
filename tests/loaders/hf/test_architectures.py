"""Each record, against the logits that llama.cpp gives for a tiny model of its architecture."""

import ast
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

import qpack
from qpack.format_spec.layouts.types import RECORDS
from qpack.hf import from_pretrained
from qpack.loaders.hf.architectures import ARCHITECTURES
from tests.support.commands import ROOT
from tests.support.language_models import logits_of, write_model
from tests.support.products import relative_error

GRANITE = {"logit_scale": 6.0, "residual_scale": 0.6, "embedding_scale": 12.0}


@pytest.mark.parametrize("name", ["granite", "llama", "qwen3"])
@pytest.mark.parametrize("kind", ["F32", "Q4_K_M"])
def test_the_logits_are_llama_cpp_s(name, kind):
    if "QPACK_TEST_ARCHITECTURES" not in os.environ:
        pytest.skip("QPACK_TEST_ARCHITECTURES names no folder of models with their logits")
    folder = Path(os.environ["QPACK_TEST_ARCHITECTURES"])
    model, _ = from_pretrained(folder / f"{name}-{kind}.gguf", "cpu")
    expected = np.load(folder / f"{name}.npz")
    found = logits_of(model, torch.from_numpy(expected["ids"])[None])[0, -1]
    assert relative_error(found.numpy(), expected[kind.lower()]) < 1e-4


@pytest.mark.parametrize(
    "keys, settings",
    [
        (
            GRANITE | {"attention.scale": 0.08},
            {
                "attention_multiplier": 0.08,
                "residual_multiplier": 0.6,
                "embedding_multiplier": 12.0,
            },
        ),
        ({"logit_scale": 6.0, "residual_scale": 0.0}, {"attention_multiplier": 32**-0.5}),
    ],
    ids=["all four", "absent or zero"],
)
def test_granite_s_multipliers(tmp_path, keys, settings):
    metadata = {f"granite.{key}": value for key, value in keys.items()}
    written = write_model(tmp_path, "granite", metadata=metadata, logits_scaling=6.0, **settings)
    found = logits_of(from_pretrained(written.path, "cpu")[0])
    torch.testing.assert_close(found, logits_of(written.reference), atol=2e-4, rtol=0)


def test_a_granite_without_rope_is_refused(tmp_path):
    metadata = {"granite.logit_scale": 6.0, "granite.rope.scaling.finetuned": False}
    with pytest.raises(qpack.QpackError, match=r"rope\.scaling\.finetuned' is not True"):
        from_pretrained(write_model(tmp_path, "granite", metadata=metadata).path, "cpu")


def test_only_their_records_name_a_type_or_an_architecture():
    # The workloads are a certain model; some of GGUF's tokenizers have an architecture's name;
    # and a name on the Hub has a type in its example.
    allowed = (
        "layouts/types/",
        "hf/architectures/",
        "bench/random_model.py",
        "hf/tokenizer/",
        "hub/names.py",
    )
    types = re.compile("|".join(RECORDS), re.IGNORECASE)
    listing = [
        "git",
        "ls-files",
        "--",
        "format_spec/*.py",
        "converter",
        "loaders/*.py",
        "qpack/*.py",
    ]
    paths = subprocess.check_output(listing, cwd=ROOT, text=True).split()
    assert len(paths) > 100
    for path in (path for path in paths if not any(part in path for part in allowed)):
        tree = ast.parse((ROOT / path).read_bytes())
        texts = [node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)]
        assert not [t for t in map(str, texts) if t in ARCHITECTURES or types.search(t)], path
