"""Compare the chunks that are read from a file with their checksums."""

from pathlib import Path

from qpack.format_spec.base.digests import Bytes, digest
from qpack.format_spec.base.errors import DamageError
from qpack.format_spec.base.input_file import InputFile
from .manifest import Chunks


class ManifestChecksums:
    """Checks an artifact's chunks against the checksums in its manifest."""

    def __init__(self, artifact: Path, is_weightless: bool) -> None:
        self._problem = f"is not the source of {artifact}" if is_weightless else "is damaged"

    def check(self, file: InputFile, what: str, chunks: Chunks, index: int, data: Bytes) -> None:
        if digest(data.data) != chunks.digests[index]:
            raise DamageError(
                f"{file.path} {self._problem}: chunk {index} of {what} does not match its checksum"
            )


class LoadTimeChecksums:
    """Checks a plain GGUF's chunks against checksums that are recorded while `is_recording`."""

    def __init__(self) -> None:
        self.is_recording = False
        self._recorded: dict[tuple[str, int], str] = {}

    def check(self, file: InputFile, what: str, chunks: Chunks, index: int, data: Bytes) -> None:
        if (recorded := self._recorded.get((what, index))) is None:
            file.check_unchanged()
            if self.is_recording:
                self._recorded[what, index] = digest(data.data)
        elif digest(data.data) != recorded:
            raise DamageError(
                f"{file.path} changed after it was loaded, in chunk {index} of {what}; "
                "load it again"
            )
