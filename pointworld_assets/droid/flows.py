"""Reads and writes `<uuid>_flows.h5`. Arrays are read only when asked for."""

import json
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache, cached_property, partial
from io import BytesIO
from pathlib import Path
from typing import Any, Generic, Protocol, Self, TypeVar, overload

import h5py
import numpy as np
from numpy.typing import NDArray

from pointworld_assets.droid.fields import CLOUD_ARRAYS, HEIGHT, ROBOT_FIELDS, WIDTH, Fields
from pointworld_assets.droid.ids import CLIP_KEY, FRAMES, frame_range, lab_of
from pointworld_assets.droid.manifest import FLOWS_SUFFIX
from pointworld_assets.workspace.errors import BlockedError, DamagedError, PointWorldError, UsageError
from pointworld_assets.workspace.images import decode_image

TRACKS = -1
"""In a declared shape: the number of tracks, which differs by clip and camera."""
MOST_ARRAY_BYTES = 100_000_000
CAMERA_GROUP = re.compile(r"camera_([A-Za-z0-9]+)_ext")
_UNREADABLE = (OSError, KeyError, ValueError, TypeError, IndexError, RuntimeError, OverflowError)

Scalar = TypeVar("Scalar", bound=np.generic)


class Records(Protocol):
    """What is known of clips besides their flows file."""

    def trajectory_rows(self, clip_id: str) -> list[int] | None: ...

    def instructions(self, uuid: str) -> list[str]: ...

    def actions(self, clip: "Clip", rows: list[int]) -> dict[str, NDArray[Any]]: ...


class _Group:
    def __init__(self, file: Path, parent: Any, name: str) -> None:
        self._path = file
        self._parent = parent
        self._name = name

    @cached_property
    def _id(self) -> Any:
        with self._reading(""):
            return h5py.h5g.open(self._parent, self._name.encode())

    @cached_property
    def names(self) -> list[str]:
        with self._reading(""):
            return sorted(_text(name) for name in self._id)

    def _reading(self, name: str) -> AbstractContextManager[None]:
        return _reading(self._path, f"{self._name}/{name}".rstrip("/"), self._parent)

    def _dtype(self, name: str, dataset: Any) -> np.dtype[Any]:
        # Confirming the declared type is far cheaper than having h5py derive one.
        declared = getattr(type(self), name, None)
        if isinstance(declared, Array) and dataset.get_type() == _memory_type(declared.dtype):
            return declared.dtype
        stored: np.dtype[Any] = dataset.dtype
        return stored

    def read(self, name: str) -> NDArray[Any]:
        # The low-level calls cost a third of h5py's usual ones, and work for any storage layout.
        with self._reading(name):
            dataset = h5py.h5d.open(self._id, name.encode())
            shape, dtype = dataset.shape, self._dtype(name, dataset)
            if math.prod(shape) * dtype.itemsize > MOST_ARRAY_BYTES:
                raise ValueError(f"it is larger than the limit of {MOST_ARRAY_BYTES:,} bytes")
            array = np.empty(shape, dtype)
            if array.size:
                dataset.read(h5py.h5s.ALL, h5py.h5s.ALL, array, _memory_type(dtype))
            return array


class Array(Generic[Scalar]):
    """Declares an array once, for the reader and for the contract check."""

    def __init__(self, dtype: type[Scalar], *shape: int) -> None:
        self.dtype = np.dtype(dtype)
        self.shape = shape

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    @overload
    def __get__(self, group: None, owner: type) -> Self: ...
    @overload
    def __get__(self, group: _Group, owner: type) -> NDArray[Scalar]: ...
    def __get__(self, group: _Group | None, owner: type) -> Self | NDArray[Scalar]:
        return self if group is None else group.read(self.name)


class Camera(_Group):
    """One camera's view of a clip."""

    scene_flows = Array(np.float16, FRAMES, TRACKS, 3)
    """World positions of the tracked points, in metres."""
    scene_colors = Array(np.uint8, FRAMES, TRACKS, 3)
    scene_normals = Array(np.int8, FRAMES, TRACKS, 3)
    """Unit normals times 127."""
    scene_visibility = Array(np.bool_, FRAMES, TRACKS)
    scene_depth_valid_mask = Array(np.bool_, FRAMES, TRACKS)
    intrinsic = Array(np.float32, 3, 3)
    extrinsic = Array(np.float32, 4, 4)
    """World to camera, in OpenCV's axes."""
    initial_depth = Array(np.uint16, HEIGHT, WIDTH)
    """Millimetres at frame 0; 0 is invalid."""

    @property
    def serial(self) -> str:
        return self._name.split("_")[1]

    def count_tracks(self) -> int:
        """It reads no array."""
        with self._reading("scene_flows"):
            return int(h5py.h5d.open(self._id, b"scene_flows").shape[1])

    @property
    def initial_jpeg(self) -> bytes:
        with self._reading("initial_rgb"):
            stored = self.read("initial_rgb")[0]
            return stored if isinstance(stored, bytes) else np.asarray(stored).tobytes()

    @property
    def initial_rgb(self) -> NDArray[np.uint8]:
        """Frame 0, decoded to (180, 320, 3)."""
        return decode_image(self.initial_jpeg)


class Clip(_Group):
    """Frames `start` to `end` of an episode. A shorter clip repeats its last frame up to 11."""

    joint_positions = Array(np.float32, FRAMES, 7)
    joint_velocities = Array(np.float32, FRAMES, 7)
    joint_torques = Array(np.float32, FRAMES, 7)
    gripper_pose = Array(np.float32, FRAMES, 7)
    """x y z, then the quaternion x y z w."""
    gripper_positions = Array(np.float32, FRAMES)
    gripper_open = Array(np.bool_, FRAMES, 1)

    def __init__(self, episode: "Episode", key: str) -> None:
        episode._require_clip(key)
        super().__init__(episode.path, episode._h5.id, key)
        self.episode = episode
        self.key = key
        self.id = f"{episode.uuid}-{key}"
        self.start, self.end = frame_range(key)

    @property
    def cameras(self) -> dict[str, Camera]:
        """By serial."""
        groups = filter(None, map(CAMERA_GROUP.fullmatch, self.names))
        return {group[1]: Camera(self._path, self._id, group[0]) for group in groups}

    @property
    def trajectory_rows(self) -> list[int] | None:
        """The row of the raw recording for each of the 11 frames. None for an unverified clip."""
        return self._records.trajectory_rows(self.id)

    @property
    def instructions(self) -> list[str]:
        """DROID's language instructions for its episode: none to three."""
        return self._records.instructions(self.episode.uuid)

    @property
    def actions(self) -> dict[str, NDArray[Any]]:
        """The commands of every row from the first frame's to the last frame's, and whether each was `sent`."""
        if (rows := self.trajectory_rows) is None:
            raise PointWorldError(f"{self.id} is unverified, so its rows in the recording are not known.")
        return self._records.actions(self, rows)

    @property
    def _records(self) -> Records:
        if not self.episode.records:
            raise UsageError(f"A flows file does not hold that. Open {self.id} through Dataset.")
        return self.episode.records

    def __repr__(self) -> str:
        return f"<Clip {self.id}>"

    def _repr_png_(self) -> bytes:
        """What Jupyter shows."""
        from pointworld_assets.droid.pictures import clip_png

        return clip_png(self.id, read_fields(self))


class Episode:
    """An open flows file. `hidden` names the clips that the gate refuses. With `content`, `path` only names it."""

    records: Records | None = None

    def __init__(
        self, path: Path | str, *, uuid: str | None = None, hidden: Collection[str] = (), content: BytesIO | None = None
    ) -> None:
        self.path = Path(path)
        self.uuid = uuid or self.path.name.removesuffix(FLOWS_SUFFIX)
        self.lab = lab_of(self.uuid)
        self._hidden = hidden
        if not content and not self.path.exists():
            raise PointWorldError(f"{self.path} does not exist.")
        with _reading(self.path, "the file"):
            # No locks: the file never changes, and may be on a read-only mount that has none.
            self._h5 = h5py.File(content or self.path, "r", locking=False)
            keys = [key for key in self._h5 if _is_clip_key(key) and f"{self.uuid}-{key}" not in hidden]
        self.clip_keys: list[str] = sorted(keys, key=frame_range)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._h5.close()

    @property
    def clips(self) -> list[Clip]:
        """In numeric order."""
        return [self._open_clip(key) for key in self.clip_keys]

    def clip(self, key: str) -> Clip:
        self._require_clip(key)
        return self._open_clip(key)

    def _require_clip(self, key: str) -> None:
        if (clip_id := f"{self.uuid}-{key}") in self._hidden:
            raise BlockedError(f"The gate refuses {clip_id}. `pointworld-assets lineage {clip_id}` says why.")
        if key not in self.clip_keys:
            raise PointWorldError(f"{self.uuid} has no clip {key}. It has: {', '.join(self.clip_keys) or 'none'}.")

    def _open_clip(self, key: str) -> Clip:
        return Clip(self, key)

    @cached_property
    def attributes(self) -> dict[str, Any]:
        """The root attributes that can be read, as plain values, less `user`, which is a person's name."""
        found = {}
        with _reading(self.path, "the attributes", self._h5.id):
            for name in (name for name in self._h5.attrs if name != "user"):
                with suppress(*_UNREADABLE):
                    found[_text(name)] = _plain(self._h5.attrs[name])
        return found

    @property
    def task(self) -> str:
        return str(self.attributes.get("current_task", ""))

    @property
    def scene_path(self) -> str:
        return str(self.attributes.get("scene_path", ""))

    @property
    def success(self) -> bool | None:
        stated = str(self.attributes.get("success")).lower()
        return {"true": True, "1": True, "false": False, "0": False}.get(stated)

    @property
    def canonical_timestamps(self) -> list[int]:
        """Milliseconds, one per canonical frame; empty if the file has no usable clock."""
        stored = self.attributes.get("canonical_timestamps", [])
        try:
            times = np.array(json.loads(stored) if isinstance(stored, str) else stored, np.int64)
        except (ValueError, TypeError, OverflowError):
            return []
        return list(times.tolist()) if times.ndim == 1 else []


def is_whole_file(path: Path) -> bool:
    """An HDF5 file records its own length, and does not open if it is shorter."""
    with suppress(OSError), path.open("rb") as file, h5py.File(file):  # By name, HDF5 would reuse an open handle.
        return True
    return False


def _is_clip_key(name: str | bytes) -> bool:
    return bool(CLIP_KEY.fullmatch(_text(name)))


def declared_arrays(owner: type) -> list[Array[Any]]:
    return [value for value in vars(owner).values() if isinstance(value, Array)]


def field_readers(clip: Clip) -> Iterator[tuple[str, Callable[[], NDArray[Any] | bytes]]]:
    """Each field's name, in order, with what reads it."""
    names = sorted(["initial_rgb", *(array.name for array in declared_arrays(Camera))])
    for serial, camera in clip.cameras.items():
        for name in names:
            attribute = "initial_jpeg" if name == "initial_rgb" else name
            yield f"camera_{serial}_ext_{name}", partial(getattr, camera, attribute)
    for name in ROBOT_FIELDS:
        yield name, partial(clip.read, name)


def read_fields(clip: Clip) -> Fields:
    return {name: read() for name, read in field_readers(clip)}


def field_names(serials: Iterable[str]) -> list[str]:
    """The tar members of a clip with these cameras."""
    arrays = [f"{array.name}.npy" for array in declared_arrays(Camera)]
    views = [f"camera_{serial}_ext_{name}" for serial in serials for name in (*arrays, "initial_rgb.jpg")]
    return [*views, *(f"{name}.npy" for name in ROBOT_FIELDS)]


def _memory_type(dtype: np.dtype[Any]) -> Any:
    """None lets h5py work it out, as it must where the type carries metadata."""
    return None if dtype.metadata else _plain_memory_type(dtype)


@cache
def _plain_memory_type(dtype: np.dtype[Any]) -> Any:
    return h5py.h5t.py_create(dtype)


@contextmanager
def _reading(path: Path, what: str, handle: Any = None) -> Iterator[None]:
    if handle is not None and not handle.valid:
        raise UsageError(f"{path.name} is closed. Read arrays inside the `with` block, or open the episode again.")
    try:
        yield
    except _UNREADABLE as error:
        raise DamagedError(f"{path} is not a readable flows file: cannot read {what} ({error}).") from error


def _text(value: bytes | str) -> str:
    return (value if isinstance(value, bytes) else value.encode(errors="replace")).decode(errors="replace")


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, bytes | str):
        return _text(value)
    return value if isinstance(value, int | float) else None


def write_clip(
    file: Any, key: str, robot: Mapping[str, Any], cameras: Mapping[str, Mapping[str, Any]], gzip_tracks: bool = False
) -> None:
    """`cameras` holds each camera group's arrays, and its JPEG as bytes."""
    clip = file.create_group(key)
    clip.attrs["demo_length"] = FRAMES
    for name, array in robot.items():
        _write(clip, name, array)
    for group_name, arrays in cameras.items():
        group = clip.create_group(group_name)
        for name, array in arrays.items():
            _write(group, name, array, gzip=name == "initial_depth" or (gzip_tracks and name in CLOUD_ARRAYS))


def _write(group: Any, name: str, value: Any, gzip: bool = False) -> None:
    if isinstance(value, bytes):
        dataset = group.create_dataset(name, (1,), h5py.vlen_dtype(np.uint8))
        dataset[0] = np.frombuffer(value, np.uint8)
    else:
        dataset = group.create_dataset(name, data=value, compression="gzip" if gzip else None)
    dataset.attrs["write_complete"] = True


def copy_clips(episode: Episode, target: Path, keys: set[str], task: str | None, success: bool | None) -> None:
    """Whatever else the file holds is copied too, as far as it can be read.

    The file may be of an older package, which had the same clips but another `task` or `success`.
    """
    with h5py.File(target, "w", locking=False) as copy:
        for name in episode._h5.attrs:
            with suppress(*_UNREADABLE):
                copy.attrs[name] = episode._h5.attrs[name]
        if task not in (None, episode.task):
            copy.attrs["current_task"] = task
        if success not in (None, episode.success):
            copy.attrs["success"] = success
        for name in episode._h5:
            if name in keys:
                episode._h5.copy(name, copy)
            elif not _is_clip_key(name):
                with suppress(KeyError, RuntimeError):
                    _copy_other(episode._h5, name, copy, keys)


def _copy_other(file: Any, name: str, copy: Any, keys: set[str]) -> None:
    """Groups such as has_gripper_movement hold an attribute per clip. A copy of a copy has the same bytes."""
    if not any(map(_is_clip_key, attributes := file[name].attrs)):
        file.copy(name, copy)
        return
    file.copy(name, copy, without_attrs=True)
    for key in (key for key in attributes if key in keys or not _is_clip_key(key)):
        with suppress(*_UNREADABLE):
            copy[name].attrs[key] = attributes[key]
