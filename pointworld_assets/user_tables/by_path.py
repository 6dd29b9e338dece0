"""Gives any Python file a module name that another process can import.

A spawned pool finds a function by its module's name. Such a name spells out the file's path, and lies below this
module, so importing it first sets up the finder here.
"""

import os
import sys
from contextlib import redirect_stdout
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType

__path__: list[str] = []


def module_name(path: Path) -> str:
    return f"{__name__}.{os.fsencode(path).hex()}"


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        """From the source, since cached bytecode can miss an edit within one second."""
        with redirect_stdout(sys.stderr):  # A command's output may be JSON.
            exec(self.source_to_code(self.get_data(self.path), self.path), vars(module))


class _Finder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, spelled = name.rpartition(".")
        if package != __name__:
            return None
        file = os.fsdecode(bytes.fromhex(spelled))
        return spec_from_file_location(name, file, loader=_Loader(name, file))


sys.meta_path.append(_Finder())
