"""An episode that reads like a flows file, though its clips come from tars or from a snapshot."""

from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pointworld_assets.droid.fields import Fields, by_camera
from pointworld_assets.droid.flows import Camera, Clip, Episode, field_names
from pointworld_assets.droid.ids import FRAMES, frame_range, key_of, lab_of
from pointworld_assets.training.decode import decode_field, stem
from pointworld_assets.training.tars import Payload
from pointworld_assets.workspace.errors import PointWorldError

Loaders = dict[str, Callable[[], Any]]
Reader = Callable[[str, Collection[str]], list[Payload]]


class StoredFields(NamedTuple):
    members: list[str]
    joints: Mapping[str, bytes]
    """Joint arrays, for those that tars lack."""


def decode_payloads(payloads: Iterable[Payload]) -> Fields:
    """Arrays, and JPEGs as bytes."""
    contents = ((payload.field, np.frombuffer(payload.content, np.uint8).copy()) for payload in payloads)
    return {stem(field): decode_field(field, content, images=False) for field, content in contents}


def decode_joints(content: bytes) -> NDArray[np.float32]:
    return np.frombuffer(content, "<f4").reshape(FRAMES, 7).copy()


class _Stored:
    _loaders: Loaders

    @cached_property
    def names(self) -> list[str]:
        return sorted(self._loaders)

    def read(self, name: str) -> Any:
        if name not in self._loaders:
            raise PointWorldError(f"Training tars do not hold {name}. Open the clip through its home.")
        return self._loaders[name]()


class _StoredCamera(_Stored, Camera):
    def __init__(self, name: str, loaders: Loaders) -> None:
        self._name = name
        self._loaders = loaders

    @property
    def initial_jpeg(self) -> bytes:
        return bytes(self.read("initial_rgb"))


class _StoredClip(_Stored, Clip):
    def __init__(self, episode: Episode, key: str, stored: StoredFields, read: Reader) -> None:
        self.episode, self.key, self.id = episode, key, f"{episode.uuid}-{key}"
        self.start, self.end = frame_range(key)

        def load(member: str) -> Any:
            return decode_payloads(read(self.id, [member]))[stem(member)]

        self._loaders = {name: partial(decode_joints, content) for name, content in stored.joints.items()}
        self._loaders |= {stem(member): partial(load, member) for member in stored.members}

    @property
    def cameras(self) -> dict[str, Camera]:
        cameras = (_StoredCamera(name, loaders) for name, loaders in by_camera(self._loaders).items())
        return {camera.serial: camera for camera in cameras}


class StoredEpisode(Episode):
    def __init__(
        self,
        uuid: str,
        attributes: dict[str, Any],
        clips: dict[str, StoredFields],
        read: Reader,
        hidden: Collection[str] = (),
        absent: Iterable[str] = (),
    ) -> None:
        self._hidden = hidden
        self._absent = set(map(key_of, absent))
        self.uuid, self.lab, self.attributes = uuid, lab_of(uuid), attributes
        self.clip_keys = list(map(key_of, clips))
        self._clips = clips
        self._read = read

    def clip(self, key: str) -> Clip:
        if key in self._absent:
            self._read(f"{self.uuid}-{key}", [])  # It says what fetching the clip would cost.
        return super().clip(key)

    def close(self) -> None:
        """It holds nothing open."""

    def _open_clip(self, key: str) -> Clip:
        return _StoredClip(self, key, self._clips[f"{self.uuid}-{key}"], self._read)


def serials_in(fields: Collection[str]) -> list[str]:
    """Of the cameras that have some of these tar members."""
    return [group.split("_")[1] for group in by_camera(dict.fromkeys(map(stem, fields)))]


def is_whole_clip(fields: Collection[str]) -> bool:
    """Whether these are a clip's tar members, with none renamed or dropped."""
    serials = serials_in(fields)
    return bool(serials) and set(fields) == set(field_names(serials))
