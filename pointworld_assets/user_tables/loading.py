"""The one place that runs a user's measurement files. A file that has changed is run again."""

import importlib.util
import os
import sys
from contextlib import redirect_stdout
from typing import NamedTuple

from pointworld_assets.tables.user_table import code_digest, code_file, syntax_tree
from pointworld_assets.user_tables.by_path import module_name
from pointworld_assets.user_tables.measurements import Measurement, line_in, measurements_in
from pointworld_assets.workspace.errors import UsageError, explain


class LoadedFile(NamedTuple):
    code_digest: str
    measurements: list[Measurement]


_loaded: dict[str, LoadedFile] = {}


def load_measurements(entry: str) -> LoadedFile:
    """`entry` is a file or a module in MEASUREMENTS. What it imports is imported as by any Python program."""
    path, tree = code_file(entry), syntax_tree(entry)
    if entry in _loaded and _loaded[entry].code_digest == code_digest(tree):
        return _loaded[entry]
    name = entry
    if os.path.isabs(entry):
        name = module_name(path)
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        with redirect_stdout(sys.stderr):  # A command's output may be JSON.
            exec(compile(tree, path, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        place = f", line {line}" if (line := line_in(str(path), error)) else ""
        raise UsageError(f"Cannot load the measurements in {entry}{place}: {explain(error)}") from None
    if not (measurements := measurements_in(module)):
        raise UsageError(f"MEASUREMENTS names {entry}, which has no function marked @measurement.")
    _loaded[entry] = LoadedFile(code_digest(tree), measurements)
    return _loaded[entry]


def why_unloadable(entry: str) -> str | None:
    """As far as that shows without running it."""
    try:
        syntax_tree(entry)
    except UsageError as error:
        return str(error)
    return None
