"""Tells URLs from local paths, and keeps their credentials out of messages."""

from __future__ import annotations

import os
import re
from urllib.parse import quote, unquote

_HIDDEN = "***"
_SCHEME = r"[A-Za-z][A-Za-z0-9+.-]+"
# fsspec chains file systems with two colons, as in `simplecache::s3://bucket/model`.
_URL_START = re.compile(rf"(?:{_SCHEME}::)*{_SCHEME}://")
# `pathlib` leaves only one slash after the scheme.
# A password may hold a slash or an at sign, so it reaches to the last at sign. What Azure puts in
# front of one is a container.
_USER = re.compile(
    r"(?:(?<=://)|(?<=\w:/)(?!/))(?:[^\s/:@]*:\S*|(?<!abfs://)(?<!abfss://)(?<!az://)[^\s/@]+)(?=@)"
)
_QUERY = re.compile(r"(://[^\s?]*\?)([^\s'\"]*[^\s'\".,:)])")
_SHORTEST_SECRET = 4


def is_url(path: str | os.PathLike[str]) -> bool:
    return _URL_START.match(os.fspath(path)) is not None


def schemes(url: str) -> list[str]:
    """Those of all file systems in a chain."""
    return re.findall(rf"(?:^|::)({_SCHEME})(?=::|://)", url)


def localized(path: str | os.PathLike[str]) -> str | os.PathLike[str]:
    """A `file://` URL as the path that it stands for; anything else as it is."""
    return re.sub(r"^(?:file|local)://", "", os.fspath(path)) if is_url(path) else path


def joined(url: str, name: str) -> str:
    path, mark, query = url.partition("?")
    return f"{path.rstrip('/')}/{name}{mark}{query}"


def redacted(text: str | os.PathLike[str]) -> str:
    """The text without the user, password and query of any URL in it."""
    return _QUERY.sub(rf"\1{_HIDDEN}", _USER.sub(_HIDDEN, os.fspath(text)))


def without_secrets_of(url: str, text: str) -> str:
    """As `redacted`, for a driver's message, which may quote any piece of the URL on its own."""
    secrets = [*_USER.findall(url), *(query for _, query in _QUERY.findall(url))]
    pieces = {piece for secret in secrets for piece in re.split(r"[:/@&=]", secret)}
    words = {*secrets, *(piece for piece in pieces if len(piece) >= _SHORTEST_SECRET)}
    spellings = {form for word in words for form in (word, unquote(word), quote(word, safe=""))}
    for spelling in sorted(spellings, key=len, reverse=True):
        text = re.sub(re.escape(spelling), _HIDDEN, text, flags=re.IGNORECASE)
    return redacted(text)
