"""Small JSON files that carry a format version and their own checksum."""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError
from typing_extensions import Self

from pointworld_assets.workspace.errors import DamagedError, NewerFormatError
from pointworld_assets.workspace.files import digest_bytes, write_atomic

FORMAT = 1
"""What a file states while every release can read it, as with tars' indexes and loaders' states."""
HOME_FORMAT = 2
"""What receipts and snapshots state. It is the newest that this release reads."""
_OPENING = b'{"checksum":"%s",'
_OPENING_LENGTH = len(_OPENING % digest_bytes(b"").encode())


class Model(BaseModel):
    model_config = ConfigDict(
        defer_build=True, ser_json_inf_nan="constants", ser_json_bytes="base64", val_json_bytes="base64"
    )

    def stored(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_unset=True)


class Record(Model):
    format: int = FORMAT

    def to_bytes(self) -> bytes:
        body = self.model_dump_json().encode()[1:] + b"\n"
        return _OPENING % digest_bytes(body).encode() + body

    @classmethod
    def from_bytes(cls, content: bytes, origin: Path | str) -> Self:
        try:
            if content[:_OPENING_LENGTH] == _OPENING % digest_bytes(content[_OPENING_LENGTH:]).encode():
                record = cls.model_validate_json(content)
                require_known_format(record.format, origin)
                return record
        except ValidationError:
            pass
        # A later format may be sealed or shaped otherwise.
        require_known_format(_stated_format(content), origin)
        raise DamagedError(f"{origin} is damaged: its content does not match its checksum.")

    def save(self, path: Path) -> None:
        write_atomic(path, self.to_bytes())

    @classmethod
    def load(cls, path: Path | str) -> Self | None:
        try:
            with open(path, "rb", buffering=0) as file:
                return cls.from_bytes(file.read(), path)
        except FileNotFoundError:
            return None

    @classmethod
    def load_if_sound(cls, path: Path | str) -> Self | None:
        """For records that are made again when lost."""
        try:
            return cls.load(path)
        except DamagedError:
            return None


def require_known_format(version: object, origin: Path | str) -> None:
    if isinstance(version, int) and version > HOME_FORMAT:
        raise NewerFormatError(
            f"{origin} has format version {version}, which is newer than this release reads ({HOME_FORMAT}). "
            "Upgrade pointworld-assets."
        )


def _stated_format(content: bytes) -> object:
    try:
        return json.loads(content).get("format")
    except (ValueError, AttributeError):
        return None
