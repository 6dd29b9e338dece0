"""Episode, clip and shard ids."""

import re
from collections.abc import Callable, Collection, Mapping
from datetime import date
from functools import cached_property
from typing import NamedTuple
from urllib.parse import unquote

from pointworld_assets.workspace.errors import UsageError

# The user id is not always hexadecimal. No dot or slash: ids become file names and WebDataset keys.
EPISODE = r"[A-Za-z0-9_][A-Za-z0-9_-]{0,63}\+[A-Za-z0-9_-]{1,64}\+\d{4}-\d\d-\d\d-\d\dh-\d\dm-\d\ds"
SHARD = r"shard-[0-9]{6}"
FRAMES = 11
"""Of a clip."""
CLIP_KEY = re.compile(r"([0-9]{1,9}):([0-9]{1,9})")
PUBLISHED_CLIP_ID = re.compile(rf"{EPISODE}-(?:0|[1-9][0-9]{{0,8}}):[1-9][0-9]{{0,8}}", re.ASCII)
_ID = re.compile(rf"({EPISODE})(?:_flows(?:\.h5)?)?(?:-{CLIP_KEY.pattern})?", re.ASCII)
_EPISODE_IN_PATH = re.compile(rf"({EPISODE})(?:_flows)?", re.ASCII)
_KEY_AT_ONCE = re.compile(r"[-/\\]([0-9]{1,9}):([0-9]{1,9})(?![0-9])|[-_](0)[-_](10|[1-9])(?![0-9])")
_TWO_NUMBERS = re.compile(r"(?<![0-9])(?=([0-9]{1,9})([^0-9/\\]{1,6})([0-9]{1,9})(?![0-9]))")
_REST_OF_A_NAME = re.compile(r"(?!.*clip\W?_?[0-9])($|[/\\._]|-[A-Za-z])", re.IGNORECASE)
_START_STEP = 5
_LONGEST_PATH = 4096
_SCENE_PATH = re.compile(r"([\w-]+)/(success|failure)/(\d{4}-\d\d-\d\d)/([\w:$+.-]+)")


class Id(NamedTuple):
    """An episode, or with `key` (`start:end`) one of its clips."""

    episode: str
    key: str | None = None

    def __str__(self) -> str:
        return f"{self.episode}-{self.key}" if self.key else self.episode


def parse_id(text: str) -> Id | None:
    """Read an episode uuid or a clip id, with or without `_flows`."""
    match = _ID.fullmatch(text.strip())
    if not match:
        return None
    return Id(match[1], f"{int(match[2])}:{int(match[3])}" if match[2] else None)


def find_id(text: str) -> Id | None:
    """An id by itself, or the one that a path names, as `export/<uuid>/tracks.npy` does. None if it names several."""
    if parsed := parse_id(text):
        return parsed
    if len(text) > _LONGEST_PATH:
        return None
    _, *parts = _EPISODE_IN_PATH.split(unquote(text.strip()))
    episodes = set(parts[::2])
    if len(episodes) != 1:
        return None
    keys = set[str]()
    for rest in parts[1::2]:
        # Anything else is a clip's id with a mistake, which must not stand for the whole episode.
        if not (found := _keys_after_episode(rest)) and not _REST_OF_A_NAME.match(rest):
            return None
        keys |= found
    return Id(episodes.pop(), min(keys, default=None)) if len(keys) <= 1 else None


def _keys_after_episode(text: str) -> set[str]:
    """File names spell a clip's frames in many ways, so any two numbers that can be those frames are taken for them."""
    pairs = [match.groups() for match in _TWO_NUMBERS.finditer(text)]
    keys = {
        (int(start), int(end)) for start, between, end in pairs if can_be_a_clip(int(start), int(end), between == ":")
    }
    if match := _KEY_AT_ONCE.match(text):
        start, end = map(int, filter(None, match.groups()))
        keys.add((start, end))
    return {f"{start}:{end}" for start, end in keys}


def can_be_a_clip(start: int, end: int, or_short: bool = True) -> bool:
    """A short one is the only clip of an episode that has too few frames."""
    return (start % _START_STEP == 0 and end - start == FRAMES) or (or_short and start == 0 < end < FRAMES)


def scene_in(text: str) -> str | None:
    """The part of a path that names an episode in raw DROID and its other editions, in one spelling."""
    match = _SCENE_PATH.search(text.replace("\\", "/"))
    return match and re.sub(r":|\$1", "_", f"{match[1].lower()}/{match[2]}/{match[3]}/{match[4]}")


def episode_path(scene_path: str) -> str | None:
    """`<lab>/<outcome>/<date>/<folder>`, or None if the path is shorter than that."""
    parts = scene_path.rstrip("/").split("/")[-4:]
    return "/".join(parts) if len(parts) == 4 else None


def caseless(published_id: str) -> str:
    """DROID's own files spell some labs in another letter case, so ids are compared in this form."""
    lab, plus, rest = published_id.partition("+")
    return lab.lower() + plus + rest if plus else published_id


class Spelling:
    """Spells ids as the release does. `scene_paths` gives each episode's, and is only called if one is needed."""

    def __init__(self, uuids: Collection[str], scene_paths: Callable[[], Mapping[str, str | None]] = dict) -> None:
        self._uuids = uuids
        self._scene_paths = scene_paths

    def __call__(self, text: str) -> str:
        """What is no known id stays as it is."""
        if not (parsed := find_id(text)):
            return self._by_scene.get(scene, text) if (scene := scene_in(text)) else text
        if parsed.episode not in self._uuids:
            parsed = parsed._replace(episode=self._known(parsed.episode))
        return text if (spelled := str(parsed)) == text else spelled  # A long list must not be held twice.

    def knows(self, published_id: str) -> bool:
        return episode_in(published_id) in self._uuids

    def _known(self, episode: str) -> str:
        """A file's name may have a word before the lab, as raw DROID's `metadata_<uuid>.json` does."""
        lab, plus, rest = caseless(episode).partition("+")
        bare = lab.replace("-", "_").rpartition("_")[2]
        return self._by_caseless.get(lab + plus + rest) or self._by_caseless.get(bare + plus + rest, episode)

    @cached_property
    def _by_caseless(self) -> dict[str, str]:
        return {caseless(uuid): uuid for uuid in self._uuids}

    @cached_property
    def _by_scene(self) -> dict[str | None, str]:
        return {scene_in(path): uuid for uuid, path in self._scene_paths().items() if path}


def parse_clip_id(text: str) -> tuple[str, str]:
    parsed = parse_id(text)
    if not parsed or not parsed.key:
        raise UsageError(f"{text!r} is not a clip id. One looks like AUTOLab+0d4edc83+2023-10-21-19h-03m-59s-5:16.")
    return parsed.episode, parsed.key


def clip_id_in(sample_key: str) -> str | None:
    """A mixture adds a suffix to a key that follows itself. None for a sample that is no clip."""
    parsed = parse_id(sample_key.partition("~")[0])
    return str(parsed) if parsed and parsed.key else None


def id_of_sample(sample_key: str) -> str:
    """Its clip's id, or its key if it is no clip."""
    return clip_id_in(sample_key) or sample_key


def frame_range(key: str) -> tuple[int, int]:
    start, end = key.split(":")
    return int(start), int(end)


def clip_order(clip_id: str) -> tuple[str, int, int]:
    """Sorts clips by episode, then by frames as numbers."""
    episode, _, key = clip_id.rpartition("-")
    return episode, *frame_range(key)


def episode_of(clip_id: str) -> str:
    return clip_id.rpartition("-")[0]


def episode_in(published_id: str) -> str:
    """Of a clip id or an episode uuid."""
    return episode_of(published_id) if ":" in published_id else published_id


def key_of(clip_id: str) -> str:
    return clip_id.rpartition("-")[2]


def lab_of(episode: str) -> str:
    return episode.partition("+")[0]


def date_of(episode: str) -> date | None:
    try:
        return date.fromisoformat(episode.rpartition("+")[2][:10])
    except ValueError:
        return None


def shard_number(shard_id: str) -> int:
    return int(shard_id.removeprefix("shard-"))
