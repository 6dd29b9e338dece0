"""The one place that runs the files and modules that `MEASUREMENTS` names."""

import ast
import importlib.util
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec
from pathlib import Path

from pointworld_assets.tables.measurement import Measurement, line_in, measurements_in
from pointworld_assets.workspace.digests import digest_value
from pointworld_assets.workspace.errors import UsageError, explain
from pointworld_assets.workspace.text import read_user_file

_MOST_CODE_BYTES = 10_000_000
_loaded: dict[tuple[str, bytes], list[Measurement]] = {}


def load_measurements(entry: str) -> list[Measurement]:
    """A file that changed is run again, so that a daemon sees a raised version."""
    spec = _find(entry)
    assert spec.origin
    source = read_user_file(Path(spec.origin), _MOST_CODE_BYTES)
    if (entry, source) not in _loaded:
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        with _told_plainly(entry, spec.origin):
            # Not imported: cached bytecode would hide an edit made within the same second.
            exec(compile(source, spec.origin, "exec", dont_inherit=True), vars(module))
        _loaded[entry, source] = measurements_in(module)
    if not _loaded[entry, source]:
        raise UsageError(f"MEASUREMENTS names {entry}, which has no function marked @measurement.")
    return _loaded[entry, source]


def stated_version(file: Path, name: str) -> str | None:
    """A measurement's version as its file spells it out, found without running the file."""
    with suppress(UsageError, SyntaxError, ValueError):
        for node in ast.parse(read_user_file(file, _MOST_CODE_BYTES)).body:
            if isinstance(node, ast.FunctionDef) and node.name == name:
                calls = [call for call in node.decorator_list if isinstance(call, ast.Call)]
                arguments = {given.arg: given.value for call in calls for given in call.keywords}
                if "columns" in arguments and "version" in arguments:
                    return str(ast.literal_eval(arguments["version"]))
    return None


def _find(entry: str) -> ModuleSpec:
    if os.path.isabs(entry):
        if os.path.dirname(entry) not in sys.path:  # For the modules beside it.
            sys.path.append(os.path.dirname(entry))
        spec = importlib.util.spec_from_file_location(f"measurements_{digest_value(entry)[:8]}", entry)
    else:
        with _told_plainly(entry, entry):
            spec = importlib.util.find_spec(entry)
    if not spec or not str(spec.origin).endswith(".py"):
        raise UsageError(f"MEASUREMENTS names {entry}, which is neither a .py file nor a module that Python finds.")
    return spec


@contextmanager
def _told_plainly(entry: str, file: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        place = f", line {line}" if (line := line_in(file, error)) else ""
        raise UsageError(f"Cannot load the measurements in {entry}{place}: {explain(error)}") from None
