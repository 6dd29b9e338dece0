"""Settings: from a flag, else `POINTWORLD_<NAME>`, else `settings.toml` in the home folder."""

import difflib
import json
import os
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

from pydantic import BaseModel, ByteSize, ConfigDict, Field, ValidationError, field_serializer, field_validator

from pointworld_assets.workspace.errors import UsageError, explain, without_secrets
from pointworld_assets.workspace.text import read_text

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

PREFIX = "POINTWORLD_"
DEFAULT_HOME = "pointworld-data"
_SHAPING = {"trajectories", "split", "max_stride", "misfit_share", "allow_unverified", "tar_size"}
_PLACES = ("home", "source", "trajectories", "split", "restored", "history", "annotations")
_KEYWORDS = {"trajectories": "none", "annotations": "none", "split": r"paper|episode\s*:.*"}
_HUB_NAME = re.compile(r"\w[\w-]*/[\w.-]+(?<!\.json)(@\S+)?")
_HOST_AND_PORT = re.compile(r"(?:[^/]*://)?(?:[^/?#]*@)?([^/?#]*)")
_HOST = re.compile(r"(?:[\w-]{1,63}\.)*[\w-]{1,63}\.?|.*:.*")
_MOST_FILE_BYTES = 1_000_000


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    home: Path = Field(Path(DEFAULT_HOME), description="The folder that holds everything.")
    source: str = Field(
        "hf://datasets/nvidia/PointWorld-DROID",
        description="hf://datasets/OWNER/NAME[@REVISION], or a folder or bucket laid out like the repository.",
    )
    trajectories: str = Field(
        "https://storage.googleapis.com/gresearch/robotics/droid_raw/1.0.1",
        description="A URL, bucket or folder that holds LAB/OUTCOME/..., or none to go without the gate.",
    )
    annotations: str = Field(
        "hf://KarlP/droid@bcb840c3b496533e0adf548a54b51f2f00057837",
        description="A Hub repository, URL or folder that holds droid_language_annotations.json, or none.",
    )
    split: str = Field("paper", description="paper, a wds_manifest.v1 file, or episode:FRACTION.")
    restored: Path | None = Field(None, description="A flows folder restored earlier, to use in place.")
    keep: Literal["all", "training", "tables"] = Field(
        "all", description="all; training: drop flows files once exported; tables: keep no clips."
    )
    measurements: tuple[str, ...] = Field(
        (), description="Python files or modules with @measurement functions, separated by commas."
    )
    max_stride: int = Field(4, ge=1, le=64, description="The gate measures strides from 1 to this.")
    misfit_share: float = Field(0, ge=0, le=1, description="The share of misfit clips that a shard may pass with.")
    allow_unverified: bool = Field(False, description="true exports clips that have no readable trajectory.")
    tar_size: ByteSize = Field(ByteSize(10**9), ge=1 << 20, description="The largest training tar, such as 1GB.")
    disk_budget: ByteSize | None = Field(
        None, ge=10_000, description="The most data to keep in the home, such as 500GB."
    )
    downloads: int = Field(4, ge=1, description="How many shards the daemon restores at once.")
    connections: int = Field(8, ge=1, le=64, description="Ranged requests at once for one shard.")
    backfill_cron: str = Field("0 2 * * *", description="When the backfill schedule runs, as cron in UTC.")
    backfill_cap: int = Field(50, ge=1, description="The most shards that one backfill tick launches.")
    max_attempts: int = Field(5, ge=1, description="Failures after which the schedule leaves a shard alone.")
    backoff_seconds: float = Field(600, ge=0, description="The schedule's wait after a failure; it doubles each time.")
    sensor_seconds: int = Field(10, ge=1, description="The time between sensor ticks.")
    retry_seconds: float = Field(1, ge=0, description="The first wait after a network error; it doubles each time.")
    outage_seconds: float = Field(900, ge=0, description="How long a download waits for a host that answered before.")
    timeout_seconds: float = Field(60, gt=0, description="How long a server may stay silent.")
    history: Path | None = Field(None, description="Where Dagster keeps its history, if not dagster/ in the home.")
    postgres_url: str | None = Field(None, description="Postgres for Dagster's history, on a cluster.")
    redis_url: str | None = Field(None, description="Redis for handing runs to workers, on a cluster.")

    @field_validator("keep", mode="before")
    @classmethod
    def _any_case(cls, value: object) -> object:
        return value.lower() if isinstance(value, str) else value

    @field_serializer("source", "trajectories", "annotations")
    def _as_recorded(self, address: str) -> str:
        return without_secrets(address)

    @property
    def shaping(self) -> dict[str, Any]:
        """The settings that change what the tables and tars hold."""
        return self.model_dump(mode="json", include=_SHAPING)

    def was_given(self, name: str) -> bool:
        """As opposed to left at its default."""
        return name in self.model_fields_set


def load_settings(**flags: object) -> Settings:
    if unknown := flags.keys() - Settings.model_fields.keys():
        raise UsageError(f"There is no setting {min(unknown)!r}. The settings are {', '.join(Settings.model_fields)}.")
    given = _given(flags)
    home = _absolute(str(given.get("home", DEFAULT_HOME)), Path.cwd())
    if home.exists() and not home.is_dir():
        raise UsageError(f"The home, {home}, is not a folder. Check --home or {PREFIX}HOME.")
    file = home / "settings.toml"
    # Paths in the file are relative to the home, so that the home can move.
    saved = _tidy(_read_file(file), home) if file.exists() else {}
    values = saved | given | {"home": home}
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        origin = "" if name in given else f" in {file}"
        cause = explain(error).removeprefix(f"{name}: ")
        raise UsageError(f"The setting {name.upper()}{origin} cannot be {values[name]!r}: {cause}.") from None


def export_flags(flags: Mapping[str, object]) -> None:
    """Put flags in the environment, where Dagster's processes find them too, and make the paths there absolute."""
    for name, value in _given(flags).items():
        os.environ[PREFIX + name.upper()] = json.dumps(value) if isinstance(value, list) else str(value)


def _given(flags: Mapping[str, object]) -> dict[str, Any]:
    known = [name.upper() for name in Settings.model_fields]
    for name in (name.removeprefix(PREFIX) for name in os.environ if name.startswith(PREFIX)):
        if name not in known and (near := difflib.get_close_matches(name, known, n=1, cutoff=0.85)):
            raise UsageError(f"{PREFIX}{name} is not a setting. Did you mean {PREFIX}{near[0]}?")
    environment = {name: os.environ.get(PREFIX + name.upper()) for name in Settings.model_fields}
    return _tidy(environment, Path.cwd()) | _tidy(flags, Path.cwd())


def _tidy(values: Mapping[str, object], base: Path) -> dict[str, Any]:
    tidy: dict[str, Any] = {}
    for name, value in values.items():
        if name == "measurements":
            value = _code_places(value, base)
        elif isinstance(value, str | Path):
            value = str(value).strip()
            if name in _KEYWORDS and re.fullmatch(_KEYWORDS[name], value, re.IGNORECASE):
                value = value.lower().replace(" ", "")
            elif name == "annotations" and _HUB_NAME.fullmatch(value) and not (base / value).exists():
                value = f"hf://{value}"
            elif name in ("source", "trajectories", "annotations") and value.lower().startswith(
                ("http://", "https://")
            ):
                require_host(value, name.upper())
            elif name in ("home", "restored", "history") and scheme_of(value):
                raise UsageError(f"{name.upper()} cannot be {value}: it must be a folder on a filesystem.")
            elif value and name in _PLACES and "://" not in value:
                value = str(_absolute(value, base))
        if value not in (None, ""):
            tidy[name] = value
    return tidy


def _code_places(value: object, base: Path) -> object:
    """Files by their absolute paths, and modules by name. In the environment they may be a JSON list."""
    if isinstance(value, str | Path) and (text := str(value).strip()):
        value = [] if text.lower() == "none" else text.split(",")
        with suppress(ValueError):
            value = json.loads(text) if text.startswith("[") else value
    if not isinstance(value, list | tuple):
        return value
    entries = filter(None, (str(entry).strip() for entry in value))
    return list(dict.fromkeys(str(_absolute(e, base)) if e.endswith(".py") or "/" in e else e for e in entries))


def scheme_of(place: object) -> str | None:
    """Such as `s3`, also where `Path` has made one slash of the two. None for a plain path."""
    match = re.match(r"([A-Za-z][A-Za-z0-9+.-]+):/", str(place))
    return match[1].lower() if match else None


def require_host(address: str, what: str) -> None:
    """An HTTP client would look up whatever stands in the host's place. The message quotes no password."""
    host_and_port = _HOST_AND_PORT.match(address)
    with suppress(ValueError):
        parts = urlsplit(f"//{host_and_port and host_and_port[1]}")
        if parts.port != 0 and _HOST.fullmatch(parts.hostname or ""):
            return
    raise UsageError(f"{what} has a malformed host or port. Write an address such as https://HOST[:PORT]/PATH.")


def _absolute(path: str, base: Path) -> Path:
    return Path(os.path.abspath(base / os.path.expanduser(path)))


def _read_file(path: Path) -> dict[str, object]:
    try:
        table = tomllib.loads(read_text(path, _MOST_FILE_BYTES))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f'{path} is not valid TOML: {error}. Write lines such as split = "episode:0.1".') from None
    values: dict[str, object] = {}
    for key, value in table.items():
        name = key.upper().removeprefix(PREFIX).lower().replace("-", "_")
        if name == "home":
            raise UsageError(f"{path} cannot set HOME, since it is found through it. Use --home or {PREFIX}HOME.")
        if name not in Settings.model_fields:
            near = difflib.get_close_matches(name, Settings.model_fields, n=1)
            raise UsageError(f"{path} has an unknown setting {key!r}." + (f" Did you mean {near[0]}?" if near else ""))
        if name in values:
            raise UsageError(f"{path} sets {name} twice. Keep one.")
        values[name] = value
    return values
