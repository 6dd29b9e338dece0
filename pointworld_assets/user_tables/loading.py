"""The one place that runs a user's measurement files. Code that has changed is run again."""

import importlib.util
import os
import sys
from contextlib import redirect_stdout
from typing import NamedTuple

from pointworld_assets.tables.measurement_code import Code, read_code
from pointworld_assets.user_tables.by_path import module_name
from pointworld_assets.user_tables.measurements import Measurement, line_in, measurements_in
from pointworld_assets.workspace.errors import UsageError, explain


class LoadedFile(NamedTuple):
    code: Code
    measurements: list[Measurement]


_loaded: dict[str, LoadedFile] = {}


def load_measurements(entry: str) -> LoadedFile:
    """`entry` is a file or a module in MEASUREMENTS. What it imports is imported as by any Python program."""
    code = read_code(entry)
    if earlier := _loaded.get(entry):
        if earlier.code.digest == code.digest:
            return earlier
        _forget_modules(earlier.code)
    name, path = entry, code.path
    if os.path.isabs(entry):
        name = module_name(path)
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))
    _require_its_own_modules(entry, code)
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        with redirect_stdout(sys.stderr):  # A command's output may be JSON.
            exec(compile(code.tree, path, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        place = f", line {line}" if (line := line_in(str(path), error)) else ""
        raise UsageError(f"Cannot load the measurements in {entry}{place}: {explain(error)}") from None
    if not (measurements := measurements_in(module)):
        raise UsageError(f"MEASUREMENTS names {entry}, which has no function marked @measurement.")
    _loaded[entry] = LoadedFile(code, measurements)
    return _loaded[entry]


def _forget_modules(code: Code) -> None:
    """A notebook would go on with the modules as they were before the edit."""
    for name, file in code.modules.items():
        if getattr(sys.modules.get(name), "__file__", None) != str(file):
            continue
        del sys.modules[name]
        package, _, last = name.rpartition(".")
        if package in sys.modules:
            vars(sys.modules[package]).pop(last, None)
    importlib.invalidate_caches()


def _require_its_own_modules(entry: str, code: Code) -> None:
    """Python has one module of a name, so the second measurement would get the first one's."""
    for other in sorted(_loaded.keys() - {entry}):
        modules = _loaded[other].code.modules
        for name in sorted(code.modules.keys() & modules.keys()):
            ours, theirs = code.modules[name], modules[name]
            if ours.resolve() != theirs.resolve():
                raise UsageError(
                    f"{entry} imports {ours}, but {other} has loaded {theirs} under the same name. Rename one of them."
                )


def why_unloadable(entry: str) -> str | None:
    """As far as that shows without running it."""
    try:
        read_code(entry)
    except UsageError as error:
        return str(error)
    return None
