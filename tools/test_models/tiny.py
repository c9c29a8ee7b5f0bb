"""Build a tiny random model of each architecture, with the logits that llama.cpp gives for it.

    python -m tools.test_models.tiny OUT SOURCE

llama.cpp's own converter, which is fetched into SOURCE, and its quantizer and runner make:

    OUT/NAME-F32.gguf
    OUT/NAME-Q4_K_M.gguf
    OUT/NAME.npz    ids      the prompt, a token for each byte
                    f32      the last position's logits, from NAME-F32.gguf
                    q4_k_m   the same, from the weights of NAME-Q4_K_M.gguf expanded to F32

On the quantized file itself, llama.cpp would round the activations too. OUT/other has the same for
other_settings.json. A model fails unless transformers, given the original weights, agrees with
llama.cpp. One that is already built is skipped.
"""

import contextlib
import io
import json
import logging
import sys
import tempfile
import zlib
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from transformers.convert_slow_tokenizer import bytes_to_unicode

from .llama_cpp import fetch_source, run
from .settings import BASE, BOS, EOS, TABLE, VOCAB, Settings

Logits = NDArray[np.float32]

# Longer than every window below, and than the 64 tokens that linear attention takes at a time.
PROMPT = "A ferry left the harbour at dawn, and by noon the coast was out of sight of all on deck"


def random_model(
    name: str, settings: Settings, draw: Callable[..., torch.Tensor] = torch.randn
) -> Any:
    """No norm is all ones and no bias is zero, and every layer weighs in the result."""
    given: Settings = {"model_type": name} | BASE | settings
    config = transformers.AutoConfig.for_model(**given)
    auto: Any = transformers.AutoModelForCausalLM
    model = auto.from_config(config, attn_implementation="eager").eval()
    for key, tensor in model.state_dict().items():
        # These are the constants of a hash.
        if not tensor.is_floating_point():
            continue
        generator = torch.Generator().manual_seed(zlib.crc32(f"0 {name} {key}".encode()))
        noise = draw(tensor.shape, generator=generator)
        if key.endswith(("A_log", "dt_bias")):  # a slow decay, so that the state remembers
            tensor.copy_(0.5 * noise - 1.5)
        elif key.endswith("sinks"):
            tensor.copy_(noise + 2)
        elif key.endswith(("correction_bias", "expert_bias")):  # sways the router, and no more
            tensor.copy_(0.1 * noise)
        elif key.endswith("bias"):
            tensor.copy_(0.2 * noise)
        elif name.startswith("gemma4") and key.endswith(
            "q_norm.weight"
        ):  # its only attention scale
            tensor.copy_(0.15 + 0.03 * noise)
        elif tensor.ndim == 1:
            tensor.add_(0.2 * noise)
        elif name == "gpt_oss" and key.endswith("gate_up_proj"):  # past the clamp at 7
            tensor.copy_(0.25 * noise)
        elif name == "gpt_oss" and key.endswith("down_proj"):
            tensor.copy_(0.01 * noise)
        else:
            tensor.copy_(1.2 * tensor.shape[-1] ** -0.5 * noise)
    return model


def add_byte_vocabulary(converter: Any) -> None:
    letters = bytes_to_unicode()  # type: ignore[no-untyped-call]
    writer = converter.gguf_writer
    ordinary = [letters[byte] for byte in range(256)] + ["~~"]
    special = [f"<t{i}>" for i in range(VOCAB - len(ordinary))]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(ordinary + special)
    writer.add_token_types([1] * len(ordinary) + [3] * len(special))
    writer.add_token_merges(["~ ~"])
    writer.add_bos_token_id(BOS)
    writer.add_eos_token_id(EOS)
    writer.add_add_bos_token(False)


def convert(model: Any, folder: Path, target: Path, merges_projections: bool = False) -> None:
    conversion = import_module("conversion")
    gguf = import_module("gguf")
    model.save_pretrained(folder)
    kind = conversion.get_model_class(type(model).__name__)
    kind.set_vocab = add_byte_vocabulary
    kind.no_mtp = True  # there are no MTP layers
    if not merges_projections:  # build 9222 cannot read merged ones
        kind._SHARED_INPUT_MERGES = ()
    # llama.cpp looks for Phi's real tokens in a model whose name has "phi3" in it.
    converter = kind(folder, gguf.LlamaFileType.ALL_F32, target, eager=True, model_name="tiny")
    # The converter cuts Gemma's embedding to the length of this list.
    sizes = {"model": {"vocab": list(range(VOCAB))}, "added_tokens": []}
    (folder / "tokenizer.json").write_text(json.dumps(sizes))
    with contextlib.redirect_stderr(io.StringIO()):
        converter.write()


def llama_cpp_logits(path: Path, work: Path, prompt: str = PROMPT, context: int = 256) -> Logits:
    exact = ["-fa", "off", "-ctk", "f32", "-ctv", "f32", "-t", 1, "-c", context]
    quiet = ["--no-warmup", "--tensor-filter", "^none$"]
    save = ["--save-logits", "--logits-output-dir", work]
    run("llama-debug", "-m", path, "-p", prompt, *exact, *quiet, *save)
    ids = np.fromfile(work / f"llamacpp-{path.stem}-tokens.bin", np.int32)
    if ids.tolist() != list(prompt.encode()):
        raise RuntimeError("llama.cpp read the prompt as other tokens")
    return np.fromfile(work / f"llamacpp-{path.stem}.bin", np.float32)


def build(name: str, settings: Settings, out: Path, work: Path) -> str:
    f32 = out / f"{name}-F32.gguf"
    quantized = out / f"{name}-Q4_K_M.gguf"
    ids = np.array(list(PROMPT.encode()))
    model = random_model(name, settings)
    with torch.no_grad():
        original = model(torch.tensor(ids)[None], use_cache=False).logits[0, -1].numpy()
    convert(model, work / "tiny", f32)
    logits = llama_cpp_logits(f32, work)
    error = np.linalg.norm(original - logits) / np.linalg.norm(logits)
    if not error < (3e-3 if name.startswith("gemma") else 1e-4):
        raise RuntimeError(f"transformers and llama.cpp differ by {error:.1e}")
    run("llama-quantize", f32, quantized, "Q4_K_M", 1)
    run("llama-quantize", "--allow-requantize", quantized, work / "expanded.gguf", "F32", 1)
    expanded = llama_cpp_logits(work / "expanded.gguf", work)
    np.savez(out / f"{name}.npz", ids=ids, f32=logits, q4_k_m=expanded)
    return f"transformers is within {error:.1e} of llama.cpp"


def prepare_converter(source: Path) -> None:
    fetch_source(source)
    sys.path[:0] = [str(source), str(source / "gguf-py")]
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    torch.set_num_threads(1)


def main(out: Path, source: Path) -> None:
    prepare_converter(source)
    others = json.loads(Path(__file__).with_name("other_settings.json").read_text())
    for folder, table in ((out, TABLE), (out / "other", others)):
        folder.mkdir(parents=True, exist_ok=True)
        for name, settings in table.items():
            if not (folder / f"{name}.npz").exists():
                with tempfile.TemporaryDirectory() as work:
                    print(f"{name:17} {build(name, settings, folder, Path(work))}", flush=True)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
