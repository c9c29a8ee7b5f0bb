"""Does to a PEFT adapter's factors what llama.cpp's converter did to the model's matrices."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from qpack.loaders.models.architectures import architecture_of
from qpack.loaders.models.architectures.record import Block
from qpack.loaders.models.tensor_map import Permutation
from qpack.loaders.operators.base import Floats
from .adapter import EMBEDDING, OUTPUT, AdapterError, BaseModel, Factors, Piece, Shape
from .peft_config import PeftConfig

# Before transformers 5, each expert was a module. Mixtral had its own names for the projections.
_SINGLE_EXPERT = re.compile(r"(.*experts)\.(\d+)\.(gate_proj|up_proj|down_proj|w[123])")
_MIXTRAL_NAMES = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}


class _Target(NamedTuple):
    """A module is some `rows` of these tensors, when they are concatenated."""

    tensors: tuple[str, ...]
    rows: range
    order: Permutation | None = None


def text_model_name(name: str) -> str:
    """A module's or parameter's name without PEFT's wrappers, or those of a multimodal model."""
    return name.replace(".base_layer", "").replace("language_model.", "")


class ModuleMap:
    """Finds the GGUF tensors of each module that an adapter targets."""

    def __init__(self, path: str, config: PeftConfig, base: BaseModel) -> None:
        self._path = path
        self._config = config
        self._base = base
        self._record = architecture_of(base.header)

    def pieces(self, module: str, a: Floats, b: Floats) -> Iterator[tuple[str, Piece]]:
        """`module`, `a` and `b` are as PEFT has saved them."""
        name = self._current_name(module)
        sources = self._base.sources
        if a.ndim != 2 or b.ndim != 2 or not a.size or len(a) != b.shape[1]:
            reason = f"its factors for {module!r} have shapes {a.shape} and {b.shape}"
            raise AdapterError(self._path, f"{reason}, which are not those of a matrix's LoRA")
        if f"{name}.down_proj" in sources:
            yield from self._all_experts(module, name, a, b)
        elif (found := _SINGLE_EXPERT.fullmatch(name)) and f"{found[1]}.down_proj" in sources:
            yield from self._single_expert(module, found, a, b)
        elif name.endswith(".kv_b_proj") and f"{name.replace('kv_b', 'k_b')}.weight" in sources:
            yield from self._latent_heads(module, name, a, b)
        elif target := self._target_of(name):
            if target.tensors[0] in self._base.tables:
                a, b = b.T, a.T
            # PEFT targets a router, which is no Linear, by the name of its parameter.
            is_router = target.tensors[0].endswith(".ffn_gate_inp.weight")
            names = [module, f"{module}.weight"] if is_router else [module]
            yield from self._split(module, target, self._scaled(names, a[None], b[None]))
        # B starts as zeros, and stays so in a module that text never reaches, such as a vision
        # tower's. Those change nothing.
        elif b.any():
            raise self._no_place(module)

    def _current_name(self, module: str) -> str:
        name = text_model_name(module).replace(".router.layer", ".router")
        if self._record.model_class == "MixtralForCausalLM":
            return name.replace(".block_sparse_moe.", ".mlp.")
        return name

    def _target_of(self, name: str) -> _Target | None:
        source = self._base.sources.get(f"{name}.weight")
        order = source.order if source else None
        if source and source.tensors:
            is_tied_output = source.kind == "matrix" and source.tensors == (EMBEDDING,)
            return self._whole((OUTPUT,) if is_tied_output else source.tensors, order)
        for block in self._record.blocks:
            layer, found, projection = name.rpartition(f".{block.name}.")
            if found and projection == block.fused:
                # A module of `qpack.hf`'s, whose rows are in the file's order.
                inputs = (f"{layer}{found}{part}.weight" for part in block.inputs)
                return self._whole(self._tensors_of(*inputs))
            fused = self._tensors_of(f"{layer}{found}{block.fused}.weight")
            if fused and projection in block.inputs:
                index = int(layer.rpartition(".")[2])
                return _Target(fused, self._rows_inside(block, projection, index), order)
        return None

    def _tensors_of(self, *parameters: str) -> tuple[str, ...]:
        sources = self._base.sources
        return tuple(name for key in parameters if key in sources for name in sources[key].tensors)

    def _whole(self, tensors: tuple[str, ...], order: Permutation | None = None) -> _Target | None:
        shapes = self._base.shapes
        if not tensors or tensors[0] not in shapes:
            return None
        return _Target(tensors, range(sum(shapes[tensor].rows for tensor in tensors)), order)

    def _rows_inside(self, block: Block, projection: str, layer: int) -> range:
        """Where a projection lies in a file that has fused it with its neighbours."""
        hparams = self._base.hparams.at(layer)
        shapes = {spec.parameter: spec.shape for spec in self._record.layer}
        sizes = [hparams[shapes[f"{block.name}.{part}.weight"].split()[0]] for part in block.inputs]
        index = block.inputs.index(projection)
        return range(sum(sizes[:index]), sum(sizes[: index + 1]))

    def _all_experts(
        self, module: str, name: str, a: Floats, b: Floats
    ) -> Iterator[tuple[str, Piece]]:
        """PEFT saves both parameters under their module's name, so only shapes tell them apart."""
        down = self._base.shapes[self._tensors_of(f"{name}.down_proj")[0]]
        is_down = (len(b), a.shape[1]) == (down.rows, down.cols)
        parameter = "down_proj" if is_down else "gate_up_proj"
        if len(a) % down.experts:
            reason = f"the rank of {module!r}, {len(a)}, is no multiple of {down.experts} experts"
            raise AdapterError(self._path, f"{reason}; is it for another model?")
        a = a.reshape(down.experts, -1, a.shape[1])
        b = b.reshape(len(b), -1, down.experts).transpose(2, 0, 1)
        if self._record.expert_gate == "swiglu_oai" and not is_down:
            # In transformers' gpt-oss, the rows of the gate and up projections alternate.
            b = np.concatenate([b[:, 0::2], b[:, 1::2]], 1)
        target = self._whole(self._tensors_of(f"{name}.{parameter}"))
        assert target is not None
        names = [f"{module.replace('.base_layer', '')}.{parameter}"]
        return self._split(module, target, self._scaled(names, a, b))

    def _single_expert(
        self, module: str, found: re.Match[str], a: Floats, b: Floats
    ) -> Iterator[tuple[str, Piece]]:
        experts, expert, projection = found.groups()
        down = self._tensors_of(f"{experts}.down_proj")
        count, width, inner = self._base.shapes[down[0]]
        if int(expert) >= count:
            raise self._no_place(module)
        gate_up = self._tensors_of(f"{experts}.gate_up_proj")
        targets = {
            "gate_proj": _Target(gate_up, range(inner)),
            "up_proj": _Target(gate_up, range(inner, 2 * inner)),
            "down_proj": _Target(down, range(width)),
        }
        target = targets[_MIXTRAL_NAMES.get(projection, projection)]
        return self._split(module, target, self._scaled([module], a[None], b[None]), int(expert))

    def _latent_heads(
        self, module: str, name: str, a: Floats, b: Floats
    ) -> Iterator[tuple[str, Piece]]:
        """The file has a matrix for each head's keys, which is transposed, and for its values."""
        keys, values = self._tensors_of(
            *(f"{name.replace('kv_b', part)}.weight" for part in ("k_b", "v_b"))
        )
        heads, latent, key_size = self._base.shapes[keys]
        head_size = key_size + self._base.shapes[values].rows
        factors = self._scaled([module], a[None], b[None])
        self._require_shape(module, factors, Shape(1, heads * head_size, latent))
        shared = np.broadcast_to(factors.a, (heads, factors.rank, latent))
        by_head = factors.b.reshape(heads, head_size, factors.rank)
        yield keys, Piece(Factors(by_head[:, :key_size].mT, shared.mT))
        yield values, Piece(Factors(shared, by_head[:, key_size:]))

    def _scaled(self, names: Sequence[str], a: Floats, b: Floats) -> Factors:
        rank = self._config.rank_of(names)
        if a.shape[1] != rank:
            reason = f"{names[0]!r} has rank {a.shape[1]}, but its configuration says {rank}"
            raise AdapterError(self._path, reason)
        return Factors(a, b * self._config.scale_of(names))

    def _split(
        self, module: str, target: _Target, factors: Factors, first_expert: int = 0
    ) -> Iterator[tuple[str, Piece]]:
        shapes = self._base.shapes
        rows = target.rows
        cols = shapes[target.tensors[0]].cols
        self._require_shape(module, factors, Shape(len(factors.a), len(rows), cols))
        a, b = factors if target.order is None else _in_file_order(factors, target.order)
        first = 0
        for tensor in target.tensors:
            start = max(first, rows.start)
            end = min(first + shapes[tensor].rows, rows.stop)
            if start < end:
                own = Factors(a, b[:, start - rows.start : end - rows.start])
                yield tensor, Piece(own, start - first, first_expert)
            first += shapes[tensor].rows

    def _require_shape(self, module: str, factors: Factors, shape: Shape) -> None:
        found = (factors.b.shape[1], factors.a.shape[2])
        if found != shape[1:]:
            raise AdapterError(
                self._path,
                f"its {module!r} is for a matrix of shape {found}, and the model's has "
                f"{shape[1:]}; is it for another model?",
            )

    def _no_place(self, module: str) -> AdapterError:
        return AdapterError(
            self._path, f"the model has no place for its {module!r}; is it for another model?"
        )


def _in_file_order(factors: Factors, order: Permutation) -> Factors:
    a, b = factors
    size = b.shape[1] if order.axis == "rows" else a.shape[2]
    starts = np.arange(0, size, len(order.places))
    sources = np.argsort(np.add.outer(starts, order.places).ravel())
    return Factors(a, b[:, sources]) if order.axis == "rows" else Factors(a[:, :, sources], b)
