"""`Hparams`, a view of a file's metadata, and getters: functions that compute a value from it."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, NoReturn, TypeAlias

from msgspec import Meta

from qpack.loaders.models.header import Header

# Small enough that no product of sizes overflows, before the tensors' shapes confirm them.
Size = Annotated[int, Meta(ge=1, le=1 << 19)]
Count = Annotated[int, Meta(ge=0, le=1 << 19)]
Length = Annotated[int, Meta(ge=1, lt=1 << 32)]
LengthOrZero = Annotated[int, Meta(ge=0, lt=1 << 32)]
Positive = Annotated[float, Meta(gt=0, le=sys.float_info.max)]
NotNegative = Annotated[float, Meta(ge=0, le=sys.float_info.max)]


@dataclass(frozen=True)
class Hparams:
    """A file's header and the transformers settings derived so far, optionally for one `layer`.

    Keys are named without the architecture's prefix, and a layer's tensors without `blk.N.`.
    """

    header: Header
    settings: dict[str, Any] = field(default_factory=dict)
    layer: int | None = None
    asked: set[str] = field(default_factory=set)
    sizes: Mapping[str, "Getter"] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Any:
        """A setting, or one of the record's sizes."""
        return self.sizes[name](self) if name in self.sizes else self.settings[name]

    @property
    def layers(self) -> range:
        return range(self["num_hidden_layers"])

    @property
    def layer_type(self) -> str:
        kind: str = self["layer_types"][self.layer]
        return kind

    def at(self, layer: int) -> "Hparams":
        return Hparams(self.header, self.settings, layer, self.asked, self.sizes)

    def full_name(self, tensor: str) -> str:
        return tensor if self.layer is None else f"blk.{self.layer}.{tensor}"

    def has(self, tensor: str) -> bool:
        return self.full_name(tensor) in self.header.tensors

    def is_list(self, key: str) -> bool:
        return isinstance(self.header.metadata.get(self.header.arch_key_name(key)), list)

    def arch_key(self, key: str, kind: Any, default: Any = ...) -> Any:
        """Read an architecture-prefixed key. If it lists a value per layer, all must be equal."""
        self.asked.add(key)
        if self.is_list(key) and "num_hidden_layers" in self.settings:
            return self.the_same(key, self.each_layer(key, kind))
        return self.header.arch_key(key, kind, default)

    def each_layer(self, key: str, kind: Any, default: Any = ...) -> list[Any]:
        if not self.is_list(key):
            return [self.arch_key(key, kind, default)] * len(self.layers)
        values: list[Any] = self.header.arch_key(key, list[kind])
        if len(values) < len(self.layers):
            self.refuse(key, f"is wrong: it has {len(values)} values for {len(self.layers)} layers")
        return values[: len(self.layers)]

    def the_same(self, key: str, values: list[Any]) -> Any:
        if len(set(values)) > 1:
            self.refuse(key, f"is wrong: it differs among like layers, as {sorted(set(values))}")
        return values[0]

    def refuse(self, key: str, reason: str) -> NoReturn:
        self.header.refuse(f"its {self.header.arch_key_name(key)!r} {reason}")


Getter: TypeAlias = Callable[[Hparams], Any]


def apply(getter: Any, hparams: Hparams) -> Any:
    """Evaluate a getter. A constant in its place is returned as it is."""
    return getter(hparams) if callable(getter) else getter


@dataclass(frozen=True)
class Key:
    """A getter that reads one GGUF key. A `default`, if given, replaces a missing value or 0."""

    name: str
    kind: Any
    default: Any = ...

    def __call__(self, hparams: Hparams) -> Any:
        if self.default is ...:
            return hparams.arch_key(self.name, self.kind)
        return hparams.arch_key(self.name, self.kind, None) or apply(self.default, hparams)


def has(tensor: str) -> Getter:
    return lambda hparams: hparams.has(tensor)


def lacks(tensor: str) -> Getter:
    return lambda hparams: not hparams.has(tensor)


def any_layer_has(*tensors: str) -> Getter:
    return lambda hparams: any(hparams.at(i).has(name) for i in hparams.layers for name in tensors)


def layer_is(kind: str) -> Getter:
    return lambda hparams: hparams.layer_type == kind
