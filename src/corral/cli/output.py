"""Makes the command's output readable in any encoding."""

import codecs
import io
import os
import sys

from corral.core.text import in_ascii

_HANDLER = "corral.plain"


def _plain_or_utf8(error: UnicodeError) -> tuple[bytes, int]:
    assert isinstance(error, UnicodeEncodeError)
    return in_ascii(error.object[error.start : error.end]).encode(errors="replace"), error.end


def prepare_output() -> None:
    """Windows writes to a pipe in one code page, and its shells read in another, or in UTF-8.

    They agree only on ASCII, so our own symbols are spelled in that. Names with other letters are written in UTF-8.
    """
    codecs.register_error(_HANDLER, _plain_or_utf8)
    for stream in (sys.stdout, sys.stderr):
        if not isinstance(stream, io.TextIOWrapper):
            continue
        is_unicode = codecs.lookup(stream.encoding).name.startswith("utf")
        if not (is_unicode or stream.isatty() or os.environ.get("PYTHONIOENCODING")):
            stream.reconfigure(encoding="ascii", errors=_HANDLER)
        elif stream is sys.stdout:
            stream.reconfigure(errors="replace")
