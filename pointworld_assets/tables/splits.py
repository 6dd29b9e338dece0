"""Which clips are train and which are test."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from pointworld_assets.droid.ids import PUBLISHED_CLIP_ID, caseless, clip_order, episode_of, key_of, parse_id
from pointworld_assets.workspace.errors import DamagedError, PointWorldError, UsageError
from pointworld_assets.workspace.files import digest_value
from pointworld_assets.workspace.home import Home
from pointworld_assets.workspace.text import read_user_file

PAPER_URL = (
    "https://raw.githubusercontent.com/NVlabs/PointWorld/3872ec6ee73146aa671192ef79b5dfbedc0246e3"
    "/manifests/droid_paper_split_manifest.json"
)
PAPER_SHA256 = "24be6d7452119daa85a352b3bd61b95010ca241bd0e2b992a47f28c24ded4671"
PAPER_TEST_CLIPS = 51_040
PAPER_COPY = "release/paper_split.json"
MOST_SPLIT_BYTES = 200_000_000


class Split(ABC):
    @abstractmethod
    def label(self, clip_id: str) -> str:
        """`train`, `test` or `excluded`."""

    @abstractmethod
    def digest(self, episodes: list[str]) -> str:
        """Changes only if a label within these episodes may have."""

    @abstractmethod
    def test_clip_count(self, episodes: list[str]) -> int | None:
        """None if only the flows files can tell."""

    def tests_all_of(self, episode: str) -> bool:
        return False


class EpisodeSplit(Split):
    """By a hash of the uuid alone, so that adding shards moves no clip."""

    def __init__(self, fraction: float) -> None:
        self._limit = fraction * 2**64

    def tests_all_of(self, episode: str) -> bool:
        return int.from_bytes(hashlib.sha256(episode.encode()).digest()[:8]) < self._limit

    def label(self, clip_id: str) -> str:
        return "test" if self.tests_all_of(episode_of(clip_id)) else "train"

    def digest(self, episodes: list[str]) -> str:
        return digest_value([[episode for episode in episodes if self.tests_all_of(episode)], None])

    def test_clip_count(self, episodes: list[str]) -> None:
        return None


class ListedSplit(Split):
    """A `wds_manifest.v1` file."""

    def __init__(self, content: bytes, origin: object) -> None:
        try:
            document = json.loads(content)
        except (ValueError, RecursionError) as error:
            raise UsageError(f"The split file {origin} is not JSON: {error}.") from None
        if not isinstance(document, dict) or document.get("schema_version") != "wds_manifest.v1":
            raise UsageError(f'The split file {origin} lacks "schema_version": "wds_manifest.v1".')
        if document.get("domain", "droid") != "droid":
            raise UsageError(f"The split file {origin} is for the domain {document['domain']!r}, not droid.")
        self.test = _by_episode(document.get("test_clip_keys"), f"test_clip_keys in {origin}")
        listed = document.get("include_clip_keys")
        self.include = None if listed is None else _by_episode(listed, f"include_clip_keys in {origin}")

    def label(self, clip_id: str) -> str:
        episode, key = caseless(episode_of(clip_id)), key_of(clip_id)
        if self.include is not None and key not in self.include.get(episode, ()):
            return "excluded"
        return "test" if key in self.test.get(episode, ()) else "train"

    def digest(self, episodes: list[str]) -> str:
        return digest_value(
            [_within(self.test, episodes), None if self.include is None else _within(self.include, episodes)]
        )

    def test_clip_count(self, episodes: list[str]) -> int:
        return len(_within(self.test, episodes))


def load_split(home: Home) -> Split:
    """The `SPLIT` setting. `paper` is downloaded on first use."""
    setting = home.settings.split
    if setting.startswith("episode:"):
        try:
            fraction = float(setting.removeprefix("episode:"))
        except ValueError:
            fraction = -1
        if not 0 <= fraction <= 1:
            raise UsageError(f"SPLIT cannot be {setting}: the fraction must be from 0 to 1, as in episode:0.1.")
        return EpisodeSplit(fraction)
    if setting == "paper":
        return ListedSplit(_paper_copy(home) or _download_paper(home), PAPER_COPY)
    if not Path(setting).is_file():
        raise UsageError(f"SPLIT is {setting}, which is not a file. Give paper, a split file or episode:FRACTION.")
    return ListedSplit(read_user_file(Path(setting), MOST_SPLIT_BYTES), setting)


def split_on_disk(home: Home) -> Split | None:
    """As `load_split`, but None instead of a download."""
    return None if home.settings.split == "paper" and not _paper_copy(home) else load_split(home)


def is_paper_split(home: Home) -> bool:
    path = Path(home.settings.split)
    return path == Path("paper") or (path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() == PAPER_SHA256)


def overlapping_test_clips(labels: dict[str, str]) -> int:
    """How many test clips share a frame with a train clip."""
    spans: dict[tuple[str, str], list[tuple[int, int]]] = defaultdict(list)
    for clip_id, label in labels.items():
        episode, start, end = clip_order(clip_id)
        spans[episode, label].append((start, end))
    return sum(
        any(start < other_end and other_start < end for other_start, other_end in spans.get((episode, "train"), ()))
        for (episode, label), ranges in spans.items()
        if label == "test"
        for start, end in ranges
    )


def _within(clips: dict[str, set[str]], episodes: Iterable[str]) -> list[str]:
    return sorted(f"{episode}-{key}" for episode in episodes for key in clips.get(caseless(episode), ()))


def _by_episode(listed: object, origin: str) -> dict[str, set[str]]:
    if not isinstance(listed, list):
        raise UsageError(f"{origin} must be a list of clip ids.")
    clips = defaultdict(set)
    for text in listed:
        if not (isinstance(text, str) and PUBLISHED_CLIP_ID.fullmatch(text)):
            parsed = parse_id(text) if isinstance(text, str) else None
            if not parsed or not parsed.key:
                raise UsageError(f"{origin} holds {text!r}, which is not a clip id.")
            text = str(parsed)
        clips[caseless(episode_of(text))].add(key_of(text))
    return clips


def _paper_copy(home: Home) -> bytes | None:
    path = home.root / PAPER_COPY
    content = path.read_bytes() if path.exists() else b""
    return content if hashlib.sha256(content).hexdigest() == PAPER_SHA256 else None


def _download_paper(home: Home) -> bytes:
    from pointworld_assets.transfer.network import Network

    try:
        content = Network(home.settings, "A firewall may stand in the way.").fetch(PAPER_URL, MOST_SPLIT_BYTES)
        if hashlib.sha256(content).hexdigest() != PAPER_SHA256:
            raise DamagedError(f"{PAPER_URL} does not match its pinned checksum.")
    except PointWorldError as error:
        raise PointWorldError(
            f"Cannot fetch the paper's split: {error} Or set SPLIT to a copy of that file, or to episode:0.1."
        ) from error
    if home.writable:
        home.write("split", PAPER_COPY, content)
    return content
