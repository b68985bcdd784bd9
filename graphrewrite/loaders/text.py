"""Text files as editors save them."""

from __future__ import annotations

import codecs
import io
from pathlib import Path

from graphrewrite.errors import UsageError


def decode_text(data: bytes, errors: str = "strict") -> str:
    """UTF-8, or UTF-16 with a byte order mark, and any line ends. Raises UnicodeDecodeError."""
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return io.TextIOWrapper(io.BytesIO(data), "utf-16" if is_wide else "utf-8-sig", errors).read()


def read_text(path: Path) -> str:
    """The text of a file that the user named as an option."""
    try:
        return decode_text(path.read_bytes())
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 or UTF-16 text.") from None
