"""Arrays of strings are read in bulk, whatever bytes they hold."""

import random

import gguf
import pytest

import qpack
from qpack.format_spec.gguf.metadata import Metadata

# These look like lengths, hide where a text begins, or are longer than a window.
AWKWARD = [
    b"",
    b"\0",
    b"\0a",
    b"a\0",
    b"\x01\0\0\0\0\0\0\0a",
    b"a" * 256,
    b"a" * 200_000,
    b"\xff",
    "é".encode()[:1],
]


def header_with(tmp_path, strings):
    writer = gguf.GGUFWriter(tmp_path / "strings.gguf", "llama")
    writer.add_array("strings", strings)
    writer.add_string("after", "end")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return (tmp_path / "strings.gguf").read_bytes()


def words(count):
    choices = random.Random(0).choices
    return ["".join(choices("ab é東", k=1 + index % 12)).encode() for index in range(count)]


@pytest.mark.parametrize("awkward_count", [0, 9, 300])
def test_every_string_is_read_and_found(tmp_path, awkward_count):
    written = words(80_000)
    for index in range(awkward_count):
        written.insert(index * 4999 % 80_001, AWKWARD[index % len(AWKWARD)])
    expected = [string.decode(errors="surrogateescape") for string in written]
    metadata = Metadata(header_with(tmp_path, written))
    assert (metadata["strings"], metadata["after"]) == (expected, "end")

    strings = metadata.array("strings")
    last = {string: index for index, string in enumerate(expected)}
    sought = [*expected[::400], "", "\0", "a\0", "a", "a" * 256, "\udcff", "absent"]
    assert list(map(strings.find, sought)) == list(map(last.get, sought))
    assert strings.are_utf8() == (awkward_count == 0)


@pytest.mark.parametrize("kept", [0.5, 0.999])
def test_a_file_that_ends_among_its_strings_is_refused(tmp_path, kept):
    header = header_with(tmp_path, words(40_000))
    with pytest.raises(qpack.QpackError, match="truncated in its header"):
        len(Metadata(header[: int(len(header) * kept)]))
