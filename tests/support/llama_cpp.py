"""llama.cpp's answers for the tiny models, and for changed copies of them."""

import inspect
import json
import shutil
import subprocess

import gguf
import numpy as np
import pytest
import torch

import qpack
from qpack.loaders.decoding.model_file import ModelFile
from testing.models import Blocks, add_blocks
from testing.products import relative_error
from tools.test_models import settings
from .commands import ROOT
from .inputs import missing
from .tiny_architectures import DENSE_AND_MOE, HYBRIDS, tiny_file

NAMES = [*DENSE_AND_MOE, *HYBRIDS]
# Built from this table, into the subfolder "other".
_TABLE = ROOT / "tools" / "test_models" / "other_settings.json"
OTHERS = [f"other/{name}" for name in json.loads(_TABLE.read_text())]
RECORDED = [f"recorded/{name}" for name in settings.RECORDED]
RECORDED_OTHERS = [f"recorded/{name}" for name in settings.RECORDED_OTHERS]
ENGINE_ONLY = ["recorded/qwen4_exp_text", "recorded/inkling2_loop_text"]
# These have classes in transformers that none of NAMES has.
MORE_CLASSES = ["other/granitemoeshared", "other/lfm2_moe", "recorded/lfm3"]
# Without these, llama.cpp keeps its cache in 16 bits.
EXACTLY = ["-fa", "off", "-ctk", "f32", "-ctv", "f32", "-c", 256, "--no-warmup"]


class Tiny:
    """A recorded model has answers for three prompts, of which `prompt` 0 is the shortest."""

    def __init__(self, name, prompt=0):
        self._name = name
        file = f"{name.split('/')[-1]}.npz"
        if name.startswith("recorded/"):
            self._quantized = "Q4_0"
            recorded = np.load(ROOT / "fixtures" / "logits" / file)
            self._answers = {kind: recorded[kind][prompt] for kind in ("f32", "q4_0")}
            self._answers["ids"] = recorded["ids"][: recorded["lengths"][prompt]]
        else:
            self._quantized = "Q4_K_M"
            self._answers = np.load(tiny_file(name).with_name(file))
        self.ids = torch.from_numpy(self._answers["ids"])[None]
        # llama.cpp looks GELU up in a float16 table.
        self.tolerance = 3e-3 if "gemma" in name else 1e-4

    def path(self, kind=None):
        return tiny_file(self._name, kind or self._quantized)

    def logits(self, kind=None):
        return self._answers[(kind or self._quantized).lower()]

    def error(self, logits, kind=None):
        return relative_error(np.asarray(logits), self.logits(kind))

    def changed(self, folder, keys=None, change=None, architecture=None):
        """A copy of the F32 file. `keys` are the architecture's, but for those after a "/".

        None leaves a key out. `change` edits the dictionary of tensors, where one is an array,
        `Blocks`, or its bytes and their type. `architecture` gives it another name.
        """
        reader = gguf.GGUFReader(self.path("F32"))
        name = reader.fields["general.architecture"].contents()
        old_prefix = f"{name}."
        name = architecture or name
        keys = {k[1:] if k[0] == "/" else f"{name}.{k}": v for k, v in (keys or {}).items()}
        folder.mkdir(exist_ok=True)
        writer = gguf.GGUFWriter(path := folder / "changed.gguf", name)
        for old_key, field in reader.fields.items():
            key = old_key.replace(old_prefix, f"{name}.")
            if not (key in keys or key.startswith("GGUF.") or key == "general.architecture"):
                writer.add_key_value(key, field.contents(), *field.types)
        for key, value in keys.items():
            if value is not None:
                kind = gguf.GGUFValueType.get_type(value)
                is_count = kind == gguf.GGUFValueType.INT32
                writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if is_count else kind)
        tensors = {tensor.name: np.array(tensor.data) for tensor in reader.tensors}
        if change:
            change(tensors)
        for key, item in tensors.items():
            if isinstance(item, Blocks):
                add_blocks(writer, key, item)
                continue
            data, kind = item if isinstance(item, tuple) else (item, None)
            writer.add_tensor(key, np.ascontiguousarray(data), raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path

    def ask_llama_cpp(self, path, *options):
        """The last logits of the same prompt, from another file."""
        prompt = bytes(self.ids[0].tolist()).decode()
        saving = ["--tensor-filter", "^none$", "--save-logits", "--logits-output-dir", path.parent]
        run_llama_cpp("debug", "-m", path, "-p", prompt, "-t", 1, *EXACTLY, *saving, *options)
        return np.fromfile(path.parent / f"llamacpp-{path.stem}.bin", np.float32)


def open_llm(path):
    """In the context in which llama.cpp gives its answers, since LongRoPE depends on that."""
    file = ModelFile(path)
    return qpack.LLM(file, "cpu", min(256, file.config.context), activations="exact")


def run_llama_cpp(tool, *arguments):
    if not shutil.which(f"llama-{tool}"):
        pytest.skip(missing(f"llama-{tool}"))
    command = [f"llama-{tool}", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-1000:]
    return done.stdout.decode()


@torch.no_grad()
def logits_after_a_cache(model, ids):
    """The last ones, from a prompt, three tokens at once, and then one."""
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    cache = None
    for some in ids.to(model.device).tensor_split([-4, -1], 1):
        outputs = model(some, use_cache=True, logits_to_keep=1, **{name: cache})
        cache = getattr(outputs, name)
    return outputs.logits[0, -1].float().cpu()
