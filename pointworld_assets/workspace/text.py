"""Text to and from people: files as they save them, messages, progress, and data made inert for where it is shown."""

import io
import os
import re
import shlex
import sys
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from pointworld_assets.workspace.errors import UsageError, explain

M = TypeVar("M", bound=BaseModel)
MOST_SPEC_BYTES = 1_000_000
MOST_RECIPE_BYTES = 200_000_000
"""The limit for a YAML file that begins with `RECIPE_TITLE`, since a folder's recipe has its lists of ids in it."""
RECIPE_TITLE = "# The recipe of a dataset."
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_SPECIAL_IN_QUOTES = re.compile(r'["$`!]|\\(?![A-Za-z])')
_PUNCTUATION = re.compile(r"[!-/:-@\[-`{-~]")
# A few words cannot tell a hundred code pages apart.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "utf_16_le", "utf_16_be", "cp1252", "cp1251"]
_UNITS = ("B", "kB", "MB", "GB", "TB")
_REFRESH_SECONDS = 0.5


def read_user_file(path: Path, limit: int) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(min(os.fstat(file.fileno()).st_size or limit, limit) + 1)  # A pipe has no size.
    except OSError as error:
        raise UsageError(f"Cannot read {explain(error)}") from error
    if len(content) > limit:
        raise UsageError(f"{path} is larger than the limit of {format_bytes(limit)}. Is it the right file?")
    return content


def open_text(content: bytes, origin: object) -> io.TextIOWrapper:
    """Text that a person saved, in whatever encoding, with plain line endings."""
    from charset_normalizer import from_bytes

    matches = from_bytes(content, threshold=1, cp_isolation=_ENCODINGS, preemptive_behaviour=False)
    match = min(matches, key=lambda match: match.encoding != "utf_8" or "\0" in str(match)[:99], default=None)
    if match is None:
        raise UsageError(f"{origin} is not text. Save it as UTF-8.")
    return io.TextIOWrapper(io.BytesIO(content), "utf-8-sig" if match.encoding == "utf_8" else match.encoding)


def read_text(path: Path, limit: int) -> str:
    return open_text(read_user_file(path, limit), path).read()


def encodable(text: str) -> str:
    """JSON can hold half a surrogate pair, which no table can."""
    return text.encode(errors="replace").decode()


def for_terminal(text: object) -> str:
    """Spell out control characters, so that the text cannot move the cursor or add a line."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], str(text))


def for_shell(words: Iterable[str]) -> str:
    """SQL is full of single quotes, so double ones are used wherever a shell gives them no other meaning."""
    return " ".join(f'"{w}"' if "'" in w and not _SPECIAL_IN_QUOTES.search(w) else shlex.quote(w) for w in words)


def repeated_flag(flag: str, values: Iterable[str]) -> list[str]:
    return [word for value in values for word in (flag, value)]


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


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def some_of(names: list[str], most: int = 3, between: str = ", ") -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return between.join(names[:most]) + rest


class Listener:
    """Hears what the work reports. This base class ignores all of it."""

    def progress(self, label: str, done: int, total: int) -> None:
        """`done` and `total` are bytes."""

    def say(self, message: str) -> None:
        """A message that must not wait for the work's end."""

    def refresh(self) -> None:
        """Called now and then while other processes do the work."""


class ProgressLine(Listener):
    """One line that rewrites itself, which terminals and notebooks show alike."""

    def __init__(self) -> None:
        self._drawn = time.monotonic()
        self._width = 0

    def progress(self, label: str, done: int, total: int) -> None:
        if time.monotonic() - self._drawn > _REFRESH_SECONDS or (self._width and done >= total):
            self._write(f"{label}: {format_bytes(done)} of {format_bytes(total)}", end="\n" if done >= total else "")

    def say(self, message: str) -> None:
        self._write(for_terminal(message), end="\n")

    def _write(self, text: str, end: str) -> None:
        print(("\r" if self._width else "") + text.ljust(self._width), end=end, file=sys.stderr, flush=True)
        self._drawn, self._width = time.monotonic(), 0 if end else len(text)


def parse_yaml(content: bytes, path: object, model: type[M]) -> M:
    import yaml

    # libyaml reads a long list of ids quickly. Its own composer would crash on deep nesting, where Python's raises.
    class Loader(yaml.composer.Composer, yaml.CSafeLoader):
        def __init__(self, stream: bytes) -> None:
            yaml.CSafeLoader.__init__(self, stream)
            yaml.composer.Composer.__init__(self)

        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
            seen = set()
            for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"the key {key.value} appears twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
            return super().construct_mapping(node, deep)

    if len(content) > MOST_SPEC_BYTES and RECIPE_TITLE.encode() not in content[:1000]:
        raise UsageError(f"{path} is larger than the limit of {format_bytes(MOST_SPEC_BYTES)}. Is it the right file?")
    try:
        document = yaml.load(content, Loader)
        if not isinstance(document, dict):
            keys = [field.alias or name for name, field in model.model_fields.items()]
            raise UsageError(f"{path} must be a YAML mapping, with keys such as {some_of(keys)}.")
        return model.model_validate(document)
    except ValidationError as error:
        raise UsageError(f"{path}: {explain(error)}.") from None
    except yaml.reader.ReaderError as error:
        raise UsageError(
            f"{path} is not valid YAML at byte {error.position}: {error.reason}. Save it as UTF-8."
        ) from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None) or error
        raise UsageError(
            f"{path} is not valid YAML: {problem}" + (f" (line {mark.line + 1})." if mark else ".")
        ) from None


def as_yaml(document: Mapping[str, Any]) -> str:
    """In its own order. A text of several lines is shown as those lines."""
    import yaml

    class Dumper(yaml.CSafeDumper):
        pass

    def text(dumper: Dumper, value: str) -> yaml.ScalarNode:
        return dumper.represent_scalar("tag:yaml.org,2002:str", encodable(value), "|" if "\n" in value else None)

    Dumper.add_representer(str, text)
    return yaml.dump(dict(document), Dumper=Dumper, sort_keys=False, allow_unicode=True, width=10**6)
