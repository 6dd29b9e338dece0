"""`@measurement`: a user's function of a clip, and the checks on what it returns."""

import inspect
import math
import re
import reprlib
import sys
import traceback
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

from pointworld_assets.tables.schemas import Row
from pointworld_assets.workspace.errors import DamagedError, MeasurementError, UsageError, explain

if TYPE_CHECKING:
    from pointworld_assets.droid.flows import Clip

Function = TypeVar("Function", bound=Callable[..., Any])

_MARK = "pointworld_measurement"
_COLUMN = re.compile(r"[a-z_][a-z0-9_]{0,62}")
_SYNONYMS = {"TEXT": "VARCHAR", "INT": "INTEGER", "BOOL": "BOOLEAN"}
_ACCEPTED: dict[str, tuple[type, ...]] = {
    "DOUBLE": (float, int),
    "FLOAT": (float, int),
    "INTEGER": (int,),
    "BIGINT": (int,),
    "BOOLEAN": (bool,),
    "VARCHAR": (str,),
}
_BITS = {"INTEGER": 31, "BIGINT": 63, "FLOAT": 128, "DOUBLE": 1024}


@dataclass(frozen=True)
class Measurement:
    name: str
    function: Callable[[Any], Any]
    columns: dict[str, str]
    version: str

    @property
    def file(self) -> str:
        return str(inspect.unwrap(self.function).__code__.co_filename)

    def row(self, clip: "Clip") -> Row:
        try:
            with redirect_stdout(sys.stderr):  # A command's output may be JSON.
                returned = self.function(clip)
        except DamagedError:  # That is the data's fault, and the engine repairs it.
            raise
        except (Exception, SystemExit) as error:
            raise self._failure(clip, explain(error), line_in(self.file, error)) from None
        try:
            return {"clip_id": clip.id, **self._checked(returned)}
        except ValueError as error:
            raise self._failure(clip, str(error), None) from None

    def _checked(self, returned: object) -> Row:
        if not isinstance(returned, Mapping):
            raise ValueError(f"it returned {reprlib.repr(returned)}, not a dict of {', '.join(self.columns)}")
        if set(returned) != set(self.columns):
            raise ValueError(f"it returned the keys {reprlib.repr(list(returned))}, not {list(self.columns)}")
        return {name: _value(name, kind, returned[name]) for name, kind in self.columns.items()}

    def _failure(self, clip: "Clip", cause: str, line: int | None) -> MeasurementError:
        line = line or inspect.unwrap(self.function).__code__.co_firstlineno
        return MeasurementError(f"The measurement {self.name} failed on {clip.id} ({self.file}, line {line}): {cause}")


def measurement(
    *misplaced: object, columns: Mapping[str, str] | None = None, version: int | str = 1
) -> Callable[[Function], Function]:
    """Mark a function that takes a `Clip` and returns a dict with a value for each of `columns`.

    `columns` gives each name's SQL type. Raise `version` when the results change.
    """
    if misplaced or not isinstance(columns, Mapping) or not columns:
        raise UsageError('A measurement must name its columns, as in @measurement(columns={"travel_m": "DOUBLE"}).')
    declared = {name: _type(name, kind) for name, kind in columns.items()}

    def mark(function: Function) -> Function:
        if not inspect.isfunction(inspect.unwrap(function)):
            raise UsageError(f"@measurement goes on a function, and {function!r} is none.")
        setattr(function, _MARK, (declared, str(version)))
        return function

    return mark


def measurements_in(module: ModuleType) -> list[Measurement]:
    marked = (value for value in vars(module).values() if isinstance(getattr(value, _MARK, None), tuple))
    return [Measurement(function.__name__, function, *getattr(function, _MARK)) for function in dict.fromkeys(marked)]


def line_in(file: str, error: BaseException) -> int | None:
    """The last line of the file that the error passed through."""
    lines = [line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename == file]
    return lines[-1] if lines else None


def _type(name: object, kind: object) -> str:
    if not isinstance(name, str) or not _COLUMN.fullmatch(name):
        raise UsageError(f"A column cannot be named {name!r}. Use letters in lower case, digits and _.")
    plain, brackets, rest = str(kind).upper().partition("[]")
    plain = _SYNONYMS.get(plain, plain)
    if plain not in _ACCEPTED or rest:
        raise UsageError(f"The column {name} cannot be of type {kind!r}. Give {', '.join(_ACCEPTED)} or DOUBLE[].")
    return plain + brackets


def _value(name: str, kind: str, value: Any) -> Any:
    """Nothing is rounded or converted in silence. NaN becomes null, since SQL takes it for the largest number."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    if kind.endswith("[]") and isinstance(value, list | tuple):
        return [_value(name, kind.removesuffix("[]"), item) for item in value]
    if type(value) not in _ACCEPTED.get(kind, ()):
        raise ValueError(f"it returned {reprlib.repr(value)} for {name}, which is no {kind}")
    if kind in _BITS and 2 ** _BITS[kind] <= abs(value) < math.inf:
        raise ValueError(f"it returned {reprlib.repr(value)} for {name}, which is too large for {kind}")
    if isinstance(value, str):
        value.encode()  # Half a surrogate pair raises a ValueError here, and not when the table is written.
    return float(value) if float in _ACCEPTED[kind] else value
