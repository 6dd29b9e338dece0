"""Text as people save it, and text from the data made inert for where it is shown."""

import codecs
import re
from pathlib import Path

from pointworld_assets.workspace.errors import UsageError, explain

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_PUNCTUATION = re.compile(r"[!-/:-@\[-`{-~]")
_UNITS = ("B", "kB", "MB", "GB", "TB")


def read_user_file(path: Path, limit: int) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(limit + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {explain(error)}") from error
    if len(content) > limit:
        raise UsageError(f"{path} is larger than the limit of {format_bytes(limit)}. Is it the right file?")
    return content


def decode_text(content: bytes) -> str:
    """Decode UTF-8, UTF-16 or Windows-1252, with any byte order mark and line ending."""
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = content.decode("utf-16", "replace")
    else:
        try:
            text = content.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = content.decode("cp1252", "replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def for_terminal(text: object) -> str:
    """Spell out control characters, so that the text cannot move the cursor or add a line."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], str(text))


def for_markdown(text: object) -> str:
    # The word joiner keeps renderers from turning a bare address into a link.
    plain = re.sub(r"(://|www\.|@)", lambda match: f"{match[0][:-1]}\u2060{match[0][-1]}", for_terminal(text))
    return _PUNCTUATION.sub(r"\\\g<0>", plain)


def for_spreadsheet(text: str) -> str:
    """Prefix what a spreadsheet would run as a formula."""
    formula = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    return ("'" if formula else "") + "\n".join(for_terminal(line) for line in text.split("\n"))


def format_bytes(count: float) -> str:
    for unit in _UNITS:
        if abs(count) < 999.5 or unit == _UNITS[-1]:
            break
        count /= 1000
    return f"{count:.3g} {unit}"


def some_of(names: list[str], most: int = 3) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
