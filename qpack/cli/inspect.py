"""`qpack inspect`."""

import json
import re
from collections import defaultdict
from typing import TypedDict

import click

from qpack.converter.inspect import (
    BitRun,
    ModelDescription,
    TensorDescription,
    TensorOutline,
    WeightDescription,
    describe_model,
    describe_tensor,
    describe_weight,
    whole_value,
)
from qpack.format_spec.base.errors import first_and_more
from qpack.format_spec.base.sizes import format_size
from qpack.format_spec.layouts.contracts import Contract
from qpack.format_spec.store import Store
from qpack.loaders.core.extras import MissingExtraError
from qpack.loaders.models.compatibility import can_run, why_not_on_vllm
from qpack.loaders.models.header import Header
from qpack.loaders.server.requirements import require_server
from qpack.loaders.sources import locate
from qpack.loaders.vllm.requirements import why_no_vllm
from .options import PATH, all_option, json_option, source_option
from .output.display import (
    counted,
    format_shape,
    format_support,
    print_facts,
    print_json,
    print_table,
    say,
    say_piece,
)
from .output.groups import print_groups
from .output.layers import across_layers


class Compatibility(TypedDict):
    """`servable` is the released name for running in transformers."""

    servable: bool | None
    why_not_servable: str
    can_be_served: bool | None
    why_not_served: str
    # The engine that `qpack serve` would take.
    served_by: str | None


def _parse_place(_: click.Context, __: click.Parameter, text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"\s*(\d{1,18})\s*,\s*(\d{1,18})\s*", text)
    if match is None:
        raise click.BadParameter(f"{text!r} is not ROW,COL; write it like 17,300")
    return int(match[1]), int(match[2])


@click.command()
@click.argument("file", type=PATH)
@click.option(
    "--tensor",
    "name",
    metavar="NAME",
    help="Show one tensor, and how the bits of its blocks are laid out.",
)
@click.option(
    "--at",
    metavar="ROW,COL",
    callback=_parse_place,
    help="With --tensor: show one weight's value, and where its bits are stored.",
)
@click.option("--key", metavar="NAME", help="Print one metadata value, whole.")
@all_option
@source_option
@json_option
def inspect(
    file: str,
    name: str | None,
    at: tuple[int, int] | None,
    key: str | None,
    everything: bool,
    source: str | None,
    as_json: bool,
) -> None:
    """Describe a GGUF or .qpack artifact, a tensor, one weight, or a metadata value."""
    if at is not None and name is None:
        raise click.UsageError("--at needs --tensor")
    if key is not None and name is not None:
        raise click.UsageError("give --key or --tensor, not both")
    with Store(*locate(file, source)) as store:
        if key is not None:
            _show_value(store, key, as_json)
        elif name is None:
            _show_model(store, everything, as_json)
        else:
            _show_tensor(store, name, at, as_json)


def _show_value(store: Store, key: str, as_json: bool) -> None:
    value = whole_value(store, key)
    if as_json:
        print_json({"key": key, "value": value})
        return
    if isinstance(value, list):
        text = json.dumps(value, indent=2, ensure_ascii=False)
    elif isinstance(value, str):
        text = value
    else:
        text = store.manifest.metadata[key].preview
    say_piece(text.removesuffix("\n") + "\n")


def _show_model(store: Store, everything: bool, as_json: bool) -> None:
    model = describe_model(store)
    compatibility = _compatibility(store)
    if as_json:
        print_json({**model, **compatibility})
    else:
        _print_model(model, compatibility, everything)


def _show_tensor(store: Store, name: str, at: tuple[int, int] | None, as_json: bool) -> None:
    tensor = store.tensor(name)
    description = describe_tensor(store, tensor)
    weight = None if at is None else describe_weight(store, tensor, *at)
    if as_json:
        print_json(description if weight is None else {**description, "weight": weight})
    elif weight is None:
        _print_tensor(description)
    else:
        _print_weight(description, weight)


def _compatibility(store: Store) -> Compatibility:
    runs, why_not_run = can_run(store, in_transformers=True)
    can_be_served, why_not_served = (True, "") if runs else can_run(store)
    server = None
    if can_be_served:
        try:
            require_server("qpack serve")
        except MissingExtraError as error:
            can_be_served = False
            why_not_served = str(error)
        else:
            obstacle = why_no_vllm("auto") or why_not_on_vllm(Header.of(store, str(store.path)))
            server = "builtin" if obstacle else "vllm"
    return {
        "servable": runs,
        "why_not_servable": why_not_run,
        "can_be_served": can_be_served,
        "why_not_served": why_not_served,
        "served_by": server,
    }


def _print_model(model: ModelDescription, compatibility: Compatibility, everything: bool) -> None:
    target = model["target"]
    sources = model["sources"]
    bits = model["bits_per_weight"]
    kind = f"{model['kind']} artifact, format {model['version']}" if target else "GGUF"
    source = ", ".join(sources) if everything else first_and_more(sources)
    runs = format_support(compatibility["servable"], compatibility["why_not_servable"])
    served = format_support(compatibility["can_be_served"], compatibility["why_not_served"])
    if compatibility["why_not_served"] == compatibility["why_not_servable"]:
        # A model that cannot run at all has its reason once.
        served = served.partition(":")[0]
    print_facts(
        {
            "model": model["name"],
            "architecture": model["architecture"],
            "parameters": _format_parameters(model["parameters"]),
            "bits a weight": f"{bits:.2f}" if bits else bits,
            "context length": _format_tokens(model["context_length"]),
            "vocabulary": _format_tokens(model["vocabulary"]),
            "chat template": "yes" if model["chat_template"] else "no",
            "runs in transformers": runs,
            "can be served": served,
            "served by": compatibility["served_by"],
            "file": model["file"],
            "kind": f"{kind}, {format_size(model['bytes'])}",
            "target": f"{target.arch}, {target.family} tiles" if target else None,
            "runs on": model["serves"],
            "requires": ", ".join(model["requires"] or ()),
            "source": source if target or len(sources) > 1 else None,
            "contents": f"{counted(len(model['tensors']), 'tensor')}, "
            f"{counted(len(model['metadata']), 'metadata key')}",
        }
    )
    if everything and model["metadata"]:
        say()
        say("Metadata")
        print_table(None, model["metadata"].items(), indent=2)
    if model["groups"]:
        say()
        print_groups(model["groups"])
    _print_tensors(model["tensors"], is_artifact=bool(target), apart=everything)


def _format_parameters(count: int) -> str:
    for unit, word in ((10**9, "billion"), (10**6, "million")):
        if count >= unit:
            return f"{count / unit:,.1f} {word} ({count:,})"
    return f"{count:,}"


def _format_tokens(count: int | None) -> str:
    return "not stated" if count is None else counted(count, "token")


def _print_tensors(tensors: list[TensorOutline], is_artifact: bool, apart: bool) -> None:
    treated_alike = defaultdict(list)
    for tensor in tensors:
        sizes = (tensor["shape"], tensor["layout_bytes"])
        treated_alike[tensor["type"], _transforms(tensor)].append((tensor["name"], sizes))
    for (type_name, transforms), named in treated_alike.items():
        rows = []
        for label, sizes_by_layer in across_layers(named, apart):
            shape, nbytes = sizes_by_layer[0]
            each = "each" if len(sizes_by_layer) > 1 else ""
            rows.append((label, format_shape(shape), format_size(nbytes), each))
        say()
        say(f"{type_name}, transforms: {transforms}" if is_artifact else type_name)
        print_table(None, rows, right={1, 2}, indent=2)


def _transforms(tensor: TensorOutline) -> str:
    return ", ".join(map(str, tensor["transforms"])) or "none"


def _print_tensor(tensor: TensorDescription) -> None:
    padded = tensor["padded_shape"] != tensor["shape"]
    print_facts(
        {
            "tensor": tensor["name"],
            "type": tensor["type"],
            "shape": format_shape(tensor["shape"]),
            "padded to": format_shape(tensor["padded_shape"]) if padded else None,
            "layout": tensor["layout"],
            "reason": tensor["reason"],
            "transforms": _transforms(tensor),
            "size": f"{tensor['layout_bytes']:,} bytes ({tensor['source_bytes']:,} in the source), "
            f"{counted(tensor['chunks'], 'chunk')}",
            "checksum": tensor["digest"],
        }
    )
    if tensor["contract"]:
        say()
        _print_contract(tensor["contract"])


def _print_contract(contract: Contract) -> None:
    fields = [f"{field.name} ({field.count} x {field.bits} bits)" for field in contract.fields]
    print_facts(
        {
            "contract": contract.digest,
            "tile": f"{contract.rows} x {contract.cols} weights in {contract.tile_bytes} bytes",
            "padding": f"rows to a multiple of {contract.row_multiple}",
            "alignment": counted(contract.alignment, "byte"),
            "fields": ", ".join(fields),
        }
    )
    for index, plane in enumerate(contract.planes):
        strips = f", in {plane.strips} strips" if plane.strips > 1 else ""
        say()
        say(f"Plane {index}: {plane.nbytes} bytes a tile, tiles ordered by {plane.order}{strips}")
        rows = [
            (piece.field, ",".join(map(str, piece.origin)), piece.at, piece.modes)
            for piece in plane.pieces
        ]
        header = ["field", "from n,k,b", "at bit", "modes (axis:size:stride)"]
        print_table(header, rows, right={1, 2}, indent=2)


def _print_weight(tensor: TensorOutline, weight: WeightDescription) -> None:
    print_facts(
        {
            "weight": f"{tensor['name']}[{weight['row']}, {weight['col']}]",
            "value": f"{weight['value']:.9g}",
            "formula": weight["formula"],
            "stored as": f"{tensor['type']}, {weight['stored_layout']}",
            "chunk": weight["chunk"],
            "offsets in": weight["offsets_in"],
            "block at byte": weight["block_offset"],
        }
    )
    rows = []
    for name, field in weight["fields"].items():
        label = (name, f"{field['value']:.9g}")
        for place in field["places"]:
            rows.append((*label, *_place(place)))
            label = ("", "")
    if rows:
        say()
        print_table(["field", "value", "byte", "bits (low first)"], rows, right={1, 2})


def _place(place: BitRun) -> tuple[int, str]:
    first = place["bit"]
    last = place["bit"] + place["bits"] - 1
    return place["byte"], f"{first}-{last}" if last > first else str(first)
