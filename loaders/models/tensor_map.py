"""Maps each parameter of a model to the GGUF tensors that fill it, for transformers and vLLM."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import dropwhile
from typing import Literal

from qpack.loaders.core.parts import Shard, Slice
from .architectures import architecture_of
from .architectures.hparams import Hparams
from .architectures.tensor_specs import Change, Kind, TensorSpec
from .header import Header
from .mtp_layers import mtp_tensors

_MAY_HAVE_BIAS = ("matrix", "router", "experts")
# Beside a matrix, these calibrate 4-bit activations and an 8-bit KV cache. qpack has neither.
_CALIBRATIONS = ("input_scale", "k_scale", "v_scale")


@dataclass(frozen=True)
class Permutation:
    """For each row or column in transformers' order, its index in the GGUF tensor.

    `places` repeats if the axis is longer: for RoPE's interleaving, it covers one head.
    """

    places: tuple[int, ...]
    axis: Literal["rows", "cols"] = "rows"
    is_for_rope: bool = False


@dataclass(frozen=True)
class Source:
    """The `slices` of GGUF tensors that fill one parameter, concatenated by rows.

    `order` undoes a permutation by llama.cpp's converter. With no slices, the parameter is either
    filled with `default`, or is a projection stored "inside" its block's fused matrix.
    `scaled` lists the tensors whose products are multiplied by the tensor that `scale_of` names.
    """

    slices: tuple[Slice, ...]
    kind: Kind | Literal["inside"]
    change: Change | None = None
    default: float | None = None
    order: Permutation | None = None
    scaled: tuple[str, ...] = ()

    @property
    def tensors(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(piece.tensor for piece in self.slices))

    def cut(self, shard: Shard) -> "Source":
        """A copy that takes only `shard` of each of its tensors."""
        return replace(self, slices=tuple(Slice(name, shard) for name in self.tensors))


def match_tensors(hparams: Hparams) -> dict[str, Source]:
    """Map transformers' parameter names to GGUF tensors. Refuses missing, extra or misshapen ones.

    Shapes, transposes and row order stay as in the file. If the file fuses a block's input
    projections, the parameter is named after `Block.fused`, a module that transformers may lack.
    """
    header = hparams.header
    sources = _match(header, _specs(hparams), ignored=mtp_tensors(header, len(hparams.layers)))
    for parameter, order in _permutations(hparams):
        sources[parameter] = replace(sources.get(parameter, Source((), "inside")), order=order)
    return sources


def match_layer(layer: Hparams, specs: Sequence[TensorSpec]) -> dict[str, Source]:
    """Like `match_tensors`, for a header that has only this layer's tensors."""
    return _match(layer.header, [(layer, "", spec) for spec in _applying(specs, layer)], set())


def tensor_names(sources: Mapping[str, Source]) -> list[str]:
    """All the tensors that these sources read, each once."""
    names = [name for source in sources.values() for name in source.tensors]
    names += [scale_of(name) for source in sources.values() for name in source.scaled]
    return list(dict.fromkeys(names))


def _match(
    header: Header, specs: Iterable[tuple[Hparams, str, TensorSpec]], ignored: set[str]
) -> dict[str, Source]:
    sources: dict[str, Source] = {}
    shapes: dict[str, tuple[int, ...]] = {}
    for scope, path, spec in specs:
        tensor = scope.full_name(spec.tensor)
        parameter = path + spec.parameter
        if spec.kind == "unused":
            ignored |= {tensor, scale_of(tensor), *_calibrations_of(tensor)}
        elif spec.default is not None and tensor not in header.tensors:
            sources[parameter] = Source((), spec.kind, default=spec.default)
        else:
            shapes[tensor] = tuple(scope[size] for size in spec.shape.split())
            if spec.kind != "rope":
                earlier = sources[parameter].slices if parameter in sources else ()
                sources[parameter] = Source((*earlier, Slice(tensor)), spec.kind, spec.change)
    for parameter, source in sources.items():
        if source.kind not in ("matrix", "experts"):
            continue
        scaled = []
        for tensor in source.tensors:
            if tensor == "token_embd.weight":
                continue
            ignored.update(_calibrations_of(tensor))
            scale = scale_of(tensor)
            # A scale that has a spec, as in Gemma 4's router, is applied there.
            if scale in header.tensors and scale not in shapes:
                scaled.append(tensor)
                shapes[scale] = shapes[tensor][:-2] or (1,)
        sources[parameter] = replace(source, scaled=tuple(scaled))
    _require_tensors(header, shapes, ignored)
    return sources


def _permutations(hparams: Hparams) -> Iterator[tuple[str, Permutation]]:
    """The parameters whose rows or columns llama.cpp's converter has permuted."""
    record = architecture_of(hparams.header)
    for index in hparams.layers:
        layer = hparams.at(index)
        path = f"{record.layers_path}.{index}"
        for name in record.interleaved:
            halves = (*range(0, layer["head"], 2), *range(1, layer["head"], 2))
            yield f"{path}.self_attn.{name}.weight", Permutation(halves, is_for_rope=True)
        for reorder in record.reorders:
            if (places := reorder.order(layer)) is not None:
                yield f"{path}.{reorder.parameter}", Permutation(tuple(places), reorder.axis)


def bias_of(parameter: str) -> str:
    """The name of a parameter's bias. Expert weights lack the `.weight` suffix, and get `_bias`."""
    if parameter.endswith(".weight"):
        return f"{parameter.removesuffix('weight')}bias"
    return f"{parameter}_bias"


def scale_of(tensor: str) -> str:
    """The name of a matrix's second scale. Expert weights have one value for each expert."""
    return f"{tensor.removesuffix('weight')}scale"


def _calibrations_of(tensor: str) -> list[str]:
    return [tensor.removesuffix("weight") + end for end in _CALIBRATIONS]


def _specs(hparams: Hparams) -> Iterator[tuple[Hparams, str, TensorSpec]]:
    """Every spec that applies to this file, with the hparams and the module path of its layer."""
    record = architecture_of(hparams.header)
    for spec in _applying(record.top, hparams):
        yield hparams, "", spec
    for layer in hparams.all_layers():
        for spec in _applying(record.layer, layer):
            yield layer, f"{record.layers_path}.{layer.layer}.", spec


def _applying(specs: Sequence[TensorSpec], scope: Hparams) -> list[TensorSpec]:
    """The specs whose conditions hold, and then those of their biases."""
    chosen = [spec for spec in specs if all(condition(scope) for condition in spec.when)]
    biases = [_bias(spec) for spec in chosen if spec.kind in _MAY_HAVE_BIAS]
    # Of the tensors that fill one parameter, either all have a bias or none does.
    biased = {bias.parameter for bias in biases if bias.needs_bias or scope.has(bias.tensor)}
    return chosen + [bias for bias in biases if bias.parameter in biased]


def _bias(spec: TensorSpec) -> TensorSpec:
    shape = spec.shape.rpartition(" ")[0]
    return replace(
        spec,
        tensor=bias_of(spec.tensor),
        parameter=bias_of(spec.parameter),
        shape=shape,
        kind="values",
    )


def _require_tensors(
    header: Header, shapes: Mapping[str, tuple[int, ...]], ignored: set[str]
) -> None:
    if missing := sorted(shapes.keys() - header.tensors.keys()):
        header.refuse(f"it lacks {_listed(missing)}")
    if unused := [name for name in header.tensors if name not in shapes and name not in ignored]:
        header.refuse(f"{architecture_of(header).name!r} has no use for {_listed(unused)}")
    for name, shape in shapes.items():
        tensor = header.tensors[name]
        if _without_leading_ones(tensor.shape) != _without_leading_ones(shape):
            header.refuse(f"{name!r} has shape {tensor.shape}, but its metadata implies {shape}")
        if not tensor.type.decodable:
            header.refuse(f"{name!r} is {tensor.type.name}, which qpack cannot decode")
        if not all(factor > 0 for factor in header.rope_factors.get(name, ())):
            header.refuse(f"not all of {name!r} are positive")


def _without_leading_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    """ggml ignores leading dimensions of size one."""
    return tuple(dropwhile(lambda size: size == 1, shape))


def _listed(names: Sequence[str]) -> str:
    most = 4
    more = f" and {len(names) - most} more" if len(names) > most else ""
    noun = "tensors" if len(names) > 1 else "tensor"
    shown = ", ".join(repr(name) for name in names[:most])
    return f"the {noun} {shown}{more}"
