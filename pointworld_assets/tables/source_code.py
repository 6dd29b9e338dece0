"""What can be told of a user's measurements from their files, without running them."""

import ast
import importlib.util
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path

from pointworld_assets.workspace.errors import UsageError
from pointworld_assets.workspace.files import digest_value
from pointworld_assets.workspace.text import read_user_file

_MOST_CODE_BYTES = 10_000_000


class SourceCode:
    """An entry of MEASUREMENTS, and its helpers: the modules in the same folder that it imports, directly or not."""

    def __init__(self, entry: str) -> None:
        self.entry = entry
        if os.path.isabs(entry):
            self.module, self.file = f"measurements_{digest_value(entry)[:8]}", Path(entry)
            self.folder = self.file.parent
        else:
            self.module, self.folder = entry, _folder_of(entry)
            self.file = self._file_of(entry) or Path()
        if self.file.suffix != ".py":
            raise UsageError(f"MEASUREMENTS names {entry}, which is neither a .py file nor a module that Python finds.")

    @cached_property
    def helpers(self) -> dict[str, Path]:
        """By module name."""
        return self._imported_by(tree_of(self.file).body, self.module)

    def stated_version(self, name: str) -> str | None:
        """If the file spells it out."""
        with suppress(UsageError, ValueError):
            for call in (call for function in self._functions(name) for call in function.decorator_list):
                arguments = {given.arg: given.value for given in getattr(call, "keywords", ())}
                if "columns" in arguments and "version" in arguments:
                    return str(ast.literal_eval(arguments["version"]))
        return None

    def fingerprint(self, name: str) -> str:
        """Of a measurement's function and all that it names. Comments, layout and other functions do not count."""
        statements = tree_of(self.file).body
        used = [statement for function in self._functions(name) for statement in _code_in(function)] or list(statements)
        names = {"*"}.union(*map(_names_in, used))
        rest = [statement for statement in statements if statement not in (*used, *self._functions(name))]
        while more := [statement for statement in rest if not names.isdisjoint(_names_set_by(statement))]:
            used, rest = used + more, [statement for statement in rest if statement not in more]
            names.update(word for statement in more for word in _names_in(statement))
        helpers = sorted(self._imported_by(used, self.module).items())
        own = [statement for statement in used if not isinstance(statement, ast.Import | ast.ImportFrom)]
        return digest_value([ast.unparse(node) for node in (*own, *(tree_of(path) for _, path in helpers))])

    def _functions(self, name: str) -> list[ast.FunctionDef]:
        return [node for node in tree_of(self.file).body if isinstance(node, ast.FunctionDef) and node.name == name]

    def _imported_by(self, statements: Iterable[ast.stmt], module: str) -> dict[str, Path]:
        found: dict[str, Path] = {}
        waiting = list(_imports(statements, _package_of(module, self.file)))
        while waiting:
            if (name := waiting.pop()) not in found and (path := self._file_of(name)) and self._is_users(name, path):
                found[name] = path
                waiting += _imports(tree_of(path).body, _package_of(name, path))
        return found

    def _is_users(self, module: str, path: Path) -> bool:
        top = module.partition(".")[0]
        is_library = self.folder.name.endswith("-packages") and top != self.module.partition(".")[0]
        return path != self.file and top != "pointworld_assets" and not is_library

    def _file_of(self, module: str) -> Path | None:
        stem = os.path.join(self.folder, *module.split("."))
        return next((Path(path) for path in (f"{stem}/__init__.py", f"{stem}.py") if os.path.isfile(path)), None)


def source_of(path: Path) -> bytes:
    return read_user_file(path, _MOST_CODE_BYTES)


def tree_of(path: Path) -> ast.Module:
    return _parsed(source_of(path), path)


@lru_cache(1024)
def _parsed(source: bytes, path: Path) -> ast.Module:
    try:
        return ast.parse(source, path)
    except (SyntaxError, ValueError, RecursionError) as error:
        place = f", line {error.lineno}" if isinstance(error, SyntaxError) else ""
        cause = f"{type(error).__name__}: {getattr(error, 'msg', error)}"
        raise UsageError(f"Cannot load the measurements in {path}{place}: {cause}") from None


def _folder_of(module: str) -> Path:
    """The folder that holds its outermost package. Finding that runs no code."""
    with suppress(ImportError, ValueError):
        if spec := importlib.util.find_spec(module.partition(".")[0]):
            return Path(next(iter(spec.submodule_search_locations or ()), str(spec.origin))).parent
    return Path(os.devnull)


def _package_of(module: str, path: Path) -> str:
    return module if path.name == "__init__.py" else module.rpartition(".")[0]


def _imports(statements: Iterable[ast.stmt], package: str) -> Iterator[str]:
    """Each module that may be meant, and the packages above it."""
    for node in (node for statement in statements for node in ast.walk(statement)):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                names = [f"{base}.{alias.name}" for alias in node.names]
        for parts in (name.split(".") for name in names):
            yield from (".".join(parts[:length]) for length in range(1, len(parts) + 1))


def _code_in(function: ast.FunctionDef) -> list[ast.stmt]:
    defaults = [ast.Expr(value) for value in (*function.args.defaults, *function.args.kw_defaults) if value]
    return [*defaults, *function.body[bool(ast.get_docstring(function)) :]]


def _names_in(statement: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}


def _names_set_by(statement: ast.AST) -> set[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    if isinstance(statement, ast.alias):
        return {statement.asname or statement.name.partition(".")[0]}
    if isinstance(statement, ast.Name | ast.Subscript | ast.Attribute) and isinstance(statement.ctx, ast.Store):
        return _names_in(statement)
    return {name for part in ast.iter_child_nodes(statement) for name in _names_set_by(part)}
