"""Finds a model's multi-token prediction (MTP) layer: in its own file, or in one beside it."""

import os
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from pathlib import Path

from qpack.format_spec.base.errors import QpackError
from qpack.format_spec.base.paths import StrPath
from .architectures import architecture_of
from .architectures.hparams import Hparams
from .describe import describe_mixer
from .header import Header, UnsupportedModelError
from .model_config import MixerConfig
from .mtp_layers import mtp_tensors
from .tensor_map import match_layer, tensor_names


@dataclass(frozen=True)
class MtpConfig:
    """`header` is that of the file that holds the layer's `tensors`."""

    header: Header
    tensors: tuple[str, ...]
    mixer: MixerConfig

    def is_in(self, header: Header) -> bool:
        return self.header.path == header.path

    @property
    def nbytes(self) -> int:
        return sum(self.header.tensors[name].nbytes for name in self.tensors)


class UnusableMtpError(QpackError):
    """The model has an MTP layer, which cannot be used. The message says why."""


def find_mtp(hparams: Hparams, source: StrPath | None = None) -> MtpConfig | None:
    """The file's own layer, or else that of an `mtp-*.gguf` beside it or beside its `source`."""
    header = hparams.header
    problems = []
    if mtp_tensors(header, len(hparams.layers)):
        try:
            return describe_mtp(hparams, header)
        except UnusableMtpError as error:
            problems.append(error)
    elif any(name.startswith("mtp.") for name in header.hidden_tensors):
        problems.append(UnusableMtpError(f"{header.path} has it under Ollama's names"))
    for path in _side_files(header.path, source) if architecture_of(header).mtp else ():
        try:
            side_header = Header.read(path, None)
            if _architecture(side_header) == _architecture(header):
                return describe_mtp(hparams, side_header)
        except QpackError as error:
            problems.append(UnusableMtpError(str(error)))
    if problems:
        raise problems[0]
    return None


def describe_mtp(hparams: Hparams, holder: Header) -> MtpConfig:
    """The first MTP layer that `holder` has for this model. It serves every place of a draft."""
    record = architecture_of(hparams.header)
    if not record.mtp:
        raise UnusableMtpError(f"qpack runs none for the architecture {record.name!r}")
    if _architecture(holder) != record.name:
        raise UnusableMtpError(f"{holder.path} is for {_architecture(holder)!r}")
    index = len(hparams.layers)
    prefix = f"blk.{index}."
    tensors = {name: tensor for name, tensor in holder.tensors.items() if name.startswith(prefix)}
    settings = dict(hparams.settings)
    if "layer_types" in settings:
        settings["layer_types"] = [*settings["layer_types"], "full_attention"]
    layer = replace(
        hparams.at(index),
        header=replace(hparams.header, tensors=tensors),
        settings=settings,
    )
    try:
        sources = match_layer(layer, (*record.mtp, *record.layer))
    except UnsupportedModelError as error:
        _, reason = error.args
        raise UnusableMtpError(f"in {holder.path}, {reason}") from None
    return MtpConfig(holder, tuple(tensor_names(sources)), describe_mixer(layer))


def holds_only_mtp(header: Header) -> bool:
    names = header.tensors
    has_first_layer = any(name.startswith("blk.0.") for name in names)
    return not has_first_layer and any(".nextn." in name for name in names)


def _architecture(header: Header) -> str:
    return header.get("general.architecture", str)


def _side_files(path: str, source: StrPath | None) -> list[Path]:
    """A folder may hold several models, so the names most like this one's come first."""
    folders = [Path(path).parent]
    if source is not None:
        given = Path(os.fsdecode(source))
        folders.append(given if given.is_dir() else given.parent)
    wanted = f"mtp-{Path(path).name}".lower()
    files = sorted({file for folder in folders for file in folder.glob("mtp-*.gguf")})
    return sorted(files, key=lambda file: -SequenceMatcher(a=file.name.lower(), b=wanted).ratio())
