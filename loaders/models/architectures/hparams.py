"""`Hparams`, a model's hyperparameters, and getters: functions that compute one from the rest."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import EllipsisType, GenericAlias
from typing import Annotated, Any, NoReturn, TypeAlias, overload

from msgspec import Meta

from qpack.loaders.models.header import Header, Value

# Small enough that no product of sizes overflows, before the tensors' shapes confirm them.
Size = Annotated[int, Meta(ge=1, le=1 << 19)]
Count = Annotated[int, Meta(ge=0, le=1 << 19)]
Length = Annotated[int, Meta(ge=1, lt=1 << 32)]
LengthOrZero = Annotated[int, Meta(ge=0, lt=1 << 32)]
Positive = Annotated[float, Meta(gt=0, le=sys.float_info.max)]
NotNegative = Annotated[float, Meta(ge=0, le=sys.float_info.max)]

# The arguments of a transformers configuration, whose names and types differ with the model.
Settings: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class Hparams:
    """A file's header and the transformers settings derived so far, optionally for one `layer`.

    Keys are named without the architecture's prefix, and a layer's tensors without `blk.N.`.
    """

    header: Header
    settings: Settings = field(default_factory=dict)
    layer: int | None = None
    # The keys that getters have read. A key that would change the logits must be among them.
    keys_read: set[str] = field(default_factory=set)
    sizes: Mapping[str, "Getter"] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Any:
        """A setting, or one of the record's sizes."""
        return self.sizes[name](self) if name in self.sizes else self.settings[name]

    @property
    def layers(self) -> range:
        return range(self["num_hidden_layers"])

    @property
    def layer_type(self) -> str:
        if "layer_types" not in self.settings:
            return "full_attention"
        kind: str = self["layer_types"][self.layer]
        return kind

    def at(self, layer: int) -> "Hparams":
        return Hparams(self.header, self.settings, layer, self.keys_read, self.sizes)

    def all_layers(self) -> list["Hparams"]:
        return [self.at(layer) for layer in self.layers]

    def full_name(self, tensor: str) -> str:
        return tensor if self.layer is None else f"blk.{self.layer}.{tensor}"

    def has(self, tensor: str) -> bool:
        return self.full_name(tensor) in self.header.tensors

    def is_list(self, key: str) -> bool:
        return isinstance(self.header.metadata.get(self.header.arch_key_name(key)), list)

    @overload
    def arch_key(
        self, key: str, kind: type[Value], default: Value | EllipsisType = ...
    ) -> Value: ...
    @overload
    def arch_key(self, key: str, kind: object, default: object = ...) -> Any: ...

    def arch_key(self, key: str, kind: object, default: object = ...) -> Any:
        """Like `Header.get`. If the key lists a value for each layer, all must be equal."""
        self.keys_read.add(key)
        if self.is_list(key) and "num_hidden_layers" in self.settings:
            return self.common_value(key, self.per_layer(key, kind))
        return self.header.get(self.header.arch_key_name(key), kind, default)

    def list_key(self, key: str, kind: object, default: object = ...) -> list[int]:
        """A list that, unlike `per_layer`'s, has no item for each layer."""
        self.keys_read.add(key)
        values: list[int] = self.header.get(self.header.arch_key_name(key), kind, default)
        return values

    def per_layer(self, key: str, kind: object, default: object = ...) -> list[Any]:
        """Each layer's value of a key that holds either a list or one value for all."""
        if not self.is_list(key):
            return [self.arch_key(key, kind, default)] * len(self.layers)
        name = self.header.arch_key_name(key)
        values: list[Any] = self.header.get(name, GenericAlias(list, kind))
        if len(values) < len(self.layers):
            self.refuse(key, f"is wrong: it has {len(values)} values for {len(self.layers)} layers")
        return values[: len(self.layers)]

    def common_value(self, key: str, values: list[int]) -> int:
        if len(set(values)) > 1:
            self.refuse(key, f"is wrong: it differs among like layers, as {sorted(set(values))}")
        return values[0]

    def refuse(self, key: str, reason: str) -> NoReturn:
        self.header.refuse(f"its {self.header.arch_key_name(key)!r} {reason}")


Getter: TypeAlias = Callable[[Hparams], Any]


def apply(getter: object, hparams: Hparams) -> object:
    """Evaluate a getter. A constant in its place is returned as it is."""
    return getter(hparams) if callable(getter) else getter


@dataclass(frozen=True)
class Key:
    """A getter that reads one GGUF key. A `default`, if given, replaces a missing value or 0."""

    name: str
    kind: object
    default: object = ...

    def __call__(self, hparams: Hparams) -> Any:
        if self.default is ...:
            return hparams.arch_key(self.name, self.kind)
        return hparams.arch_key(self.name, self.kind, None) or apply(self.default, hparams)


def has(tensor: str) -> Getter:
    return lambda hparams: hparams.has(tensor)


def lacks(tensor: str) -> Getter:
    return lambda hparams: not hparams.has(tensor)


def any_layer_has(*tensors: str) -> Getter:
    def is_found(hparams: Hparams) -> bool:
        return any(layer.has(tensor) for layer in hparams.all_layers() for tensor in tensors)

    return is_found


def layer_is(kind: str) -> Getter:
    return lambda hparams: hparams.layer_type == kind
