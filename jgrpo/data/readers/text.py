"""The lines of a text file, however it was compressed, encoded and ended."""

import codecs
import contextlib
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from jgrpo.data.limits import MAX_ROW_SIZE, TOO_LARGE
from jgrpo.data.report import Report
from jgrpo.errors import InputError

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # It starts like UTF-16's, so it comes first.
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_UNDECODED = re.compile(r"[\udc80-\udcff]")
_DECODED = re.compile(r"[^\x00-\x7f\udc80-\udcff]")
# Western words have a few accents. Other scripts, read as Windows-1252, are nothing else.
_OTHER_SCRIPT = re.compile(r"[\udc80-\udcff]{4}")


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedReader | gzip.GzipFile]:
    """The file's content, unzipped if it starts like a gzip file."""
    try:
        with path.open("rb") as file:
            yield gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {path}: {cause}") from error


def read_lines(
    path: Path, encoding: str | None, report: Report, limit: int = MAX_ROW_SIZE
) -> Iterator[str]:
    """Each line with its newline. A line of over `limit` characters is refused."""
    with open_bytes(path) as file:
        encoding = encoding or _evident_encoding(file.peek(4)[:4])
        try:
            text = io.TextIOWrapper(file, encoding or "utf-8", "surrogateescape")
        except LookupError as error:
            raise InputError(f"{path}: there is no encoding {encoding!r}") from error
        number, guess = 0, _Guess(report)
        try:
            while line := text.readline(limit + 1):
                number += 1
                if len(line) > limit:
                    raise InputError(TOO_LARGE)
                if not line.isascii():
                    if not encoding:
                        line = guess.decode(line, f"{path}, line {number}")
                    elif _UNDECODED.search(line):
                        raise InputError(f"this is not valid {encoding}")
                    line = line.removeprefix("\ufeff")  # Files that were joined have several.
                yield line
        except InputError as error:
            raise InputError(f"{path}, line {number}: {error}") from None
        except UnicodeError as error:
            raise InputError(f"{path} is not valid {encoding} after line {number}") from error


def _evident_encoding(start: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    zeros = [byte == 0 for byte in start]
    if zeros in ([False, True] * 2, [True, False] * 2):
        return "utf-16-be" if zeros[0] else "utf-16-le"
    return None


class _Guess:
    """UTF-8 or Windows-1252: the first line beyond ASCII decides, and the rest must agree."""

    def __init__(self, report: Report) -> None:
        self._report = report
        self._is_utf8: bool | None = None

    def decode(self, line: str, origin: str) -> str:
        is_utf8 = not _UNDECODED.search(line)
        if self._is_utf8 not in (None, is_utf8) or (not is_utf8 and _DECODED.search(line)):
            raise InputError(
                "the file is partly UTF-8 and partly not; save it as UTF-8, or add :encoding=NAME"
            )
        if not is_utf8 and self._is_utf8 is None:
            self._report.notes.add("files that are not UTF-8, read as Windows-1252", origin)
        self._is_utf8 = is_utf8
        if is_utf8:
            return line
        with contextlib.suppress(UnicodeDecodeError):
            if not _OTHER_SCRIPT.search(line):
                return line.encode("utf-8", "surrogateescape").decode("cp1252")
        raise InputError(
            "this is neither UTF-8 nor Windows-1252; save the file as UTF-8, or add "
            ":encoding=NAME (such as cp1251 or shift_jis)"
        )
