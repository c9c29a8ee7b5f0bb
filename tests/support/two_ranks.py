"""Runs under torchrun. Each rank saves what it computed, for test_sharding to judge.

torchrun --nproc-per-node 2 -m tests.support.two_ranks FOLDER DEVICE
"""

import os
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import qpack
from qpack.hf import from_pretrained
from qpack.loaders.gpu import discovery
from qpack.torch import ColumnParallelLinear, RowParallelLinear
from testing import standin
from testing.interpreted_device import InterpretedDevice
from testing.ptx import nvrtc
from .commands import ROOT
from .language_models import FIXTURE, IDS, logits_of, paths_of

X = torch.randn(3, 256, generator=torch.Generator().manual_seed(0))


def torchrun(*args, cwd=ROOT):
    """Two ranks, which meet on a free port of the loopback interface."""
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    result = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *meeting, *args],
        cwd=cwd,
        env=os.environ | loopback | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def input_gradient(model):
    """Of the embedded tokens. Gemma 4 needs their ids too, so a hook takes them."""
    ids = IDS.to(model.device)
    embedded = []

    def take(module, inputs, rows):
        embedded.append(rows.detach().requires_grad_())
        return embedded[0]

    with model.get_input_embeddings().register_forward_hook(take):
        return torch.autograd.grad(model(ids, labels=ids).loss, embedded)[0].cpu()


def continuation(model):
    prompt = IDS[:1, :5].to(model.device)
    mask = torch.ones_like(prompt)
    return model.generate(prompt, attention_mask=mask, max_new_tokens=6)[0].tolist()


def own_projection(model):
    """The first K, from an input that has not been through the fused module."""
    projection = getattr(model.base_model.layers[0].self_attn, "k_proj", None)
    return projection and projection(X[:, : projection.in_features].to(model.device)).cpu()


def refusal_of(action):
    try:
        action()
    except qpack.QpackError as error:
        return str(error)


def run_model(path, device):
    model, _ = from_pretrained(path, device, dtype=torch.float32, group=dist.group.WORLD)
    return {
        "paths": paths_of(model),
        "shapes": {name: weight.shape for name, weight in model.qpack.items()},
        "logits": logits_of(model),
        "outside": logits_of(model, torch.tensor([[model.config.vocab_size]])),
        "gradient": input_gradient(model),
        "tokens": continuation(model),
        "keys": own_projection(model),
    }


def run_layers(path, device):
    rows, cols = (qpack.Shard(by, dist.get_rank(), 2, 256) for by in ("rows", "cols"))
    weights = qpack.load(path, device, shards={"up*": rows, "down": cols})
    up = ColumnParallelLinear(weights["up"], weights["up_bias"])
    down = RowParallelLinear(weights["down"], weights["down_bias"])
    gathering = ColumnParallelLinear(weights["up"], weights["up_bias"], gather=True)
    mlp = torch.nn.Sequential(up, torch.nn.Tanh(), down)
    x = X.to(weights.device).requires_grad_()
    compiled = torch.compile(mlp, fullgraph=True, backend="aot_eager")
    return {
        "paths": {weights["up"].path, weights["down"].path},
        "cols": weights["down"].shape[1],
        "outputs": [layer(x).detach().cpu() for layer in (mlp, compiled)],
        "gradients": [
            torch.autograd.grad(f(x).square().sum(), x)[0].cpu() for f in (mlp, compiled)
        ],
        "gathered": gathering(x).detach().cpu(),
        "best": [gathering.argmax(x).cpu(), gathering.topk(x, 2)[1].cpu()],
        "best sums": [down.argmax(up(x).tanh()).cpu(), down.topk(up(x).tanh(), 2)[1].cpu()],
        "unsplit": refusal_of(lambda: ColumnParallelLinear(weights["down"], gather=True)),
    }


def run_kernels(folder, device):
    if device == "cpu":
        interpreter = InterpretedDevice()
        discovery.open_gpu = lambda index: interpreter
    model, _ = from_pretrained(folder / "fixture.qpack", "cuda", group=dist.group.WORLD)
    return {"paths": paths_of(model), "logits": logits_of(model, IDS[:1, :4])}


def main(folder, device):
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" and not standin.is_installed() else "gloo")
    results = {
        path.parent.name: run_model(path, device) for path in sorted(folder.glob("*/*.gguf"))
    }
    if (folder / "layers.gguf").exists():
        results["fixture"] = run_model(FIXTURE, device)
        results["layers"] = run_layers(folder / "layers.gguf", device)
        if device == "cuda" or nvrtc.is_installed():
            results["kernels"] = run_kernels(folder, device)
    torch.save(results, folder / f"rank{dist.get_rank()}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
