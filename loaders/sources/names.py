"""Parse the name of a model on the Hub: org/repo:Q4_K_M, hf://..., hf.co/... or a URL."""

import os
import re
from dataclasses import dataclass
from urllib.parse import parse_qs, unquote

from qpack.format_spec.base.errors import UsageError

SCHEME = "hf://"
_REPO = r"(?P<repo>\w[\w.-]*/\w[\w.-]*)"
_AT = r"(?:@(?P<revision>[\w.%-]+))?"
# Here a dot must come before a digit, as in 3.53bpw, so that models/llama:8b.gguf is a path.
_BARE = re.compile(rf"{_REPO}{_AT}:(?P<tag>(?:[\w+-]|\.\d)+)", re.ASCII)
_EXPLICIT = re.compile(rf"{_REPO}{_AT}(?::(?P<tag>[^/]+)|/(?P<file>.*))?", re.ASCII)
_PAGE = re.compile(
    rf"{_REPO}/(?:tree|blob|resolve|raw)/(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+)"
    r"(?:/(?P<file>.*))?",
    re.ASCII,
)
_HOST = re.compile(r"(?:https?://)?(?:www\.)?(?:hf|huggingface)\.co/", re.IGNORECASE)


@dataclass(frozen=True)
class HubName:
    """A repository, and a `tag` or a `file` or folder in it. No `revision` means main."""

    repo: str
    revision: str | None = None
    tag: str = ""
    file: str = ""

    @staticmethod
    def parse(name: object) -> "HubName | None":
        """Parse a Hub name. Returns None for anything that may be a local path, even if absent."""
        if not isinstance(name, str) or os.path.lexists(name):
            return None
        if name.startswith(SCHEME):
            if not (match := _EXPLICIT.fullmatch(name.removeprefix(SCHEME))):
                raise UsageError(f"{name} is not hf://org/repo/file or hf://org/repo:Q4_K_M")
            return _named(match, match["file"])
        if (address := _after_host(name)) is not None:
            return _from_url(name, address)
        if not (match := _BARE.fullmatch(name)):
            return None
        if os.path.lexists(folder := name.partition("/")[0]):
            raise UsageError(
                f"cannot read {name}: there is no such file in {folder}/; "
                f"for the model on the Hub, write {SCHEME}{name}"
            )
        return _named(match, None)

    def __str__(self) -> str:
        revision = f"@{self.revision.replace('/', '%2F')}" if self.revision else ""
        rest = f"/{self.file}" if self.file else f":{self.tag}" if self.tag else ""
        return f"{SCHEME}{self.repo}{revision}{rest}"


def is_bare_repo(name: str) -> bool:
    """Whether this is org/repo alone, which could as well be a mistyped path."""
    return bool(re.fullmatch(_REPO, name)) and not name.endswith((".gguf", ".qpack"))


def _after_host(name: str) -> str | None:
    """What follows the host in an address on the Hub, or on the mirror that HF_ENDPOINT names."""
    if host := _HOST.match(name):
        return name[host.end() :]
    mirror = os.environ.get("HF_ENDPOINT", "").rstrip("/")
    return name.removeprefix(f"{mirror}/") if mirror and name.startswith(f"{mirror}/") else None


def _from_url(url: str, address: str) -> HubName:
    path, _, query = address.partition("#")[0].partition("?")
    match = _PAGE.fullmatch(path) or _EXPLICIT.fullmatch(path)
    if not match or path.startswith(("datasets/", "spaces/", "collections/")):
        raise UsageError(f"{url} is not the address of a model's repository, or of a file in one")
    # The Hub's pages put the file whose details are open into the query.
    shown = parse_qs(query).get("show_file_info", [""])[0]
    return _named(match, shown or unquote(match["file"] or ""))


def _named(match: re.Match[str], file: str | None) -> HubName:
    revision = unquote(match["revision"] or "")
    tag = match.groupdict().get("tag")
    if ".." in revision or revision.startswith("/"):
        raise UsageError(f"in {SCHEME}{match[0]}, {revision!r} is no branch, tag or commit")
    return HubName(match["repo"], revision or None, tag or "", (file or "").strip("/"))
