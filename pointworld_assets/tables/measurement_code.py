"""Reads a measurement's code without running it, to tell its version and whether it was edited."""

import ast
import importlib.util
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from pointworld_assets.workspace.errors import UsageError
from pointworld_assets.workspace.files import digest_value
from pointworld_assets.workspace.text import read_user_file

_MOST_CODE_BYTES = 10_000_000
_OURS = __name__.partition(".")[0]
_INSTALLED = ("site-packages", "dist-packages")


class Code(NamedTuple):
    path: Path
    tree: ast.Module
    modules: dict[str, Path]
    """The user's own modules that it imports, directly or through each other."""
    digest: str
    """Of the file and those modules. Comments and layout do not count."""


class _Source(NamedTuple):
    tree: ast.Module
    digest: str
    imports: list[str]
    """Each name that may be a module it imports. A relative one has its leading dots."""


def stated_version(entry: str, name: str) -> str | None:
    """None unless the function's decorator spells it out."""
    tree = _read(_code_file(entry)).tree
    functions = (node for node in tree.body if isinstance(node, ast.FunctionDef) and node.name == name)
    for call in (call for function in functions for call in function.decorator_list):
        arguments = {given.arg: given.value for given in getattr(call, "keywords", ())}
        if "columns" in arguments and isinstance(version := arguments.get("version"), ast.Constant):
            return str(version.value)
    return None


def read_code(entry: str) -> Code:
    """`entry` is a file or a module in MEASUREMENTS."""
    path = _code_file(entry)
    source = _read(path)
    package = "" if os.path.isabs(entry) else _package_of(entry, path)
    root = path.parents[package.count(".") + 1 if package else 0]
    modules, digests = dict[str, Path](), {}
    waiting = list(_imported(source, package))
    while waiting:
        name = waiting.pop()
        outermost = name.partition(".")[0]
        is_a_library = outermost == _OURS or (root.name in _INSTALLED and outermost != package.partition(".")[0])
        if is_a_library or name in modules or not (file := _module_file(root.joinpath(*name.split(".")))):
            continue
        modules[name] = file
        with suppress(UsageError):  # Python reports it, if the import is ever run.
            imported = _read(file)
            digests[name] = imported.digest
            waiting += _imported(imported, _package_of(name, file))
    return Code(path, source.tree, modules, digest_value([source.digest, sorted(digests.items())]))


def _code_file(entry: str) -> Path:
    """Looking up only a module's outermost package runs no code."""
    path = Path(entry)
    if not path.is_absolute():
        outermost, *inner = entry.split(".")
        with suppress(ImportError, ValueError):
            if spec := importlib.util.find_spec(outermost):
                stem = Path(next(iter(spec.submodule_search_locations or ()), str(spec.origin)), *inner)
                path = stem if stem.is_file() else _module_file(stem) or path
    if path.suffix != ".py" or not path.is_absolute():
        raise UsageError(f"MEASUREMENTS names {entry}, which is neither a .py file nor a module that Python finds.")
    return path


def _module_file(stem: Path) -> Path | None:
    return next(filter(os.path.isfile, (stem / "__init__.py", Path(f"{stem}.py"))), None)


def _package_of(module: str, file: Path) -> str:
    return module if file.name == "__init__.py" else module.rpartition(".")[0]


def _imported(source: _Source, package: str) -> Iterator[str]:
    """Absolute names, with the packages above them."""
    for name in source.imports:
        with suppress(ImportError):
            parts = importlib.util.resolve_name(name, package).split(".")
            yield from (".".join(parts[:end]) for end in range(1, len(parts) + 1))


def _read(path: Path) -> _Source:
    try:
        return _parsed(read_user_file(path, _MOST_CODE_BYTES), path)
    except (SyntaxError, ValueError, RecursionError) as error:
        place = f", line {error.lineno}" if isinstance(error, SyntaxError) else ""
        cause = f"{type(error).__name__}: {getattr(error, 'msg', error)}"
        raise UsageError(f"Cannot load the measurements in {path}{place}: {cause}") from None


@lru_cache(1024)
def _parsed(content: bytes, path: Path) -> _Source:
    tree, imports = ast.parse(content, path), []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            prefix = "." * node.level + (f"{node.module}." if node.module else "")
            imports += [prefix + alias.name for alias in node.names]
    return _Source(tree, digest_value(ast.unparse(tree)), imports)
