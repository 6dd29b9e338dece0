"""Recipes and specs as YAML. What YAML would read otherwise than people mean it is refused, with its line."""

import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, TypeVar

import yaml
from pydantic import BaseModel, BeforeValidator, ValidationError

from pointworld_assets.workspace.errors import UsageError, explain
from pointworld_assets.workspace.text import encodable, format_bytes, some_of

M = TypeVar("M", bound=BaseModel)
MOST_SPEC_BYTES = 1_000_000
MOST_RECIPE_BYTES = 200_000_000
"""The limit for a YAML file that begins with `RECIPE_TITLE`, since a folder's recipe has its lists of ids in it."""
RECIPE_TITLE = "# The recipe of a dataset."
_TAG = "tag:yaml.org,2002:"
_OTHER_BASE = re.compile(r"[+-]?0[0_]*[1-7]_*[0-7][0-7_]*|.*:.*")
"""A number that YAML reads in base 8 or 60, and that has another value in base 10."""


def _no_truth_value(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("it takes a number, and not true or false")
    return value


Whole = Annotated[int, BeforeValidator(_no_truth_value)]
"""Pydantic would read `shuffle: true` as a buffer of 1, which does not shuffle."""


class _Loader(yaml.composer.Composer, yaml.CSafeLoader):
    """libyaml reads a long list of ids quickly. Its own composer would crash on deep nesting, where Python's raises."""

    def __init__(self, stream: bytes) -> None:
        yaml.CSafeLoader.__init__(self, stream)
        yaml.composer.Composer.__init__(self)


class _Dumper(yaml.CSafeDumper):
    def text(self, value: str) -> yaml.ScalarNode:
        return self.represent_scalar(f"{_TAG}str", encodable(value), "|" if "\n" in value else None)

    def blank(self, _: None) -> yaml.ScalarNode:
        return self.represent_scalar(f"{_TAG}null", "")


class _BlankDumper(_Dumper):
    pass


_Dumper.add_representer(str, _Dumper.text)
_BlankDumper.add_representer(type(None), _Dumper.blank)


def parse_yaml(content: bytes, path: object, model: type[M]) -> M:
    if len(content) > MOST_SPEC_BYTES and RECIPE_TITLE.encode() not in content[:1000]:
        raise UsageError(f"{path} is larger than the limit of {format_bytes(MOST_SPEC_BYTES)}. Is it the right file?")
    keys = [field.alias or name for name, field in model.model_fields.items()]
    try:
        loader = _Loader(content)
        root = loader.get_single_node()
        if not isinstance(root, yaml.MappingNode):
            raise UsageError(f"{path} must be a YAML mapping, with keys such as {some_of(keys)}.")
        for node, mistake in _mistakes(root, "", set()):
            raise UsageError(f"{path}, line {node.start_mark.line + 1}: {mistake}")
        document = loader.construct_document(root)
    except yaml.reader.ReaderError as error:
        raise UsageError(
            f"{path} is not valid YAML at byte {error.position}: {error.reason}. Save it as UTF-8."
        ) from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None) or error
        raise UsageError(
            f"{path} is not valid YAML: {problem}" + (f" (line {mark.line + 1})." if mark else ".")
        ) from None
    try:
        return model.model_validate(document)
    except ValidationError as error:
        first = error.errors()[0]
        is_unknown_key = first["type"] == "extra_forbidden" and len(first["loc"]) == 1
        near = difflib.get_close_matches(str(first["loc"][0]), keys, n=1) if is_unknown_key else []
        line = _line_of(root, first["loc"])
        place = f" (line {line})" if line else ""
        raise UsageError(f"{path}: {explain(error)}{place}." + (f" Did you mean {near[0]}?" if near else "")) from None


def _mistakes(node: yaml.Node, name: str, visited: set[yaml.Node]) -> Iterator[tuple[yaml.Node, str]]:
    """`name` is the key that the node stands under. An alias leads to a node that was visited before."""
    if isinstance(node, yaml.ScalarNode):
        if node.tag == f"{_TAG}null" and not node.value:
            yield node, f"{name} has no value. Give one, or delete the line."
        elif node.tag in (f"{_TAG}int", f"{_TAG}float") and _OTHER_BASE.fullmatch(node.value):
            advice = "Write a number with no zero in front and no colon, and a text in quotation marks."
            yield node, f"{name} is {node.value}, which YAML reads as another number. {advice}"
        return
    if node in visited:
        return
    visited.add(node)
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            yield from _mistakes(item, name, visited)
        return
    names = set()
    for key, value in (pair for pair in node.value if isinstance(pair[0], yaml.ScalarNode)):
        if _spelled(key) in names:
            yield key, f"the key {key.value} appears twice. Keep one."
        names.add(_spelled(key))
        yield from _mistakes(value, key.value, visited)


def _spelled(key: yaml.Node) -> str:
    """A recipe takes `per-episode` for `per_episode`."""
    return str(key.value).replace("-", "_")


def _line_of(node: yaml.Node, location: Sequence[int | str]) -> int | None:
    """Of the innermost part of pydantic's location that the file has."""
    line = None
    for part in location:
        if isinstance(node, yaml.MappingNode):
            found = [(key, value) for key, value in node.value if _spelled(key) == part]
        elif isinstance(node, yaml.SequenceNode):
            found = [(item, item) for number, item in enumerate(node.value) if number == part]
        else:
            break
        for start, value in found:
            line, node = start.start_mark.line + 1, value
    return line


def as_yaml(document: Mapping[str, Any], blanks: bool = False) -> str:
    """In its own order. A text of several lines is shown as those lines. With `blanks`, None is left blank."""
    dumper = _BlankDumper if blanks else _Dumper
    return yaml.dump(dict(document), Dumper=dumper, sort_keys=False, allow_unicode=True, width=10**6)
