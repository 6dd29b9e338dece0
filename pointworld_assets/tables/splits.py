"""Which clips are train and which are test."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from pointworld_assets.droid.ids import PUBLISHED_CLIP_ID, caseless, clip_order, episode_of, key_of, parse_id
from pointworld_assets.workspace.errors import DamagedError, PointWorldError, UsageError
from pointworld_assets.workspace.files import digest_value
from pointworld_assets.workspace.home import Home
from pointworld_assets.workspace.records import Record
from pointworld_assets.workspace.text import read_user_file

PAPER_URL = (
    "https://raw.githubusercontent.com/NVlabs/PointWorld/3872ec6ee73146aa671192ef79b5dfbedc0246e3"
    "/manifests/droid_paper_split_manifest.json"
)
PAPER_SHA256 = "24be6d7452119daa85a352b3bd61b95010ca241bd0e2b992a47f28c24ded4671"
PAPER_TEST_CLIPS = 51_040
PAPER_COPY = "release/paper_split.json"
MOST_SPLIT_BYTES = 200_000_000
_LABELLING = "release", "split.labelling"


class Split(ABC):
    is_paper = False
    excludes_some = False
    has_val = False

    @abstractmethod
    def label(self, clip_id: str) -> str:
        """`train`, `val`, `test` or `excluded`."""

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
    """Clips that are listed by id. All others are train clips, unless `include` is given and lacks them."""

    def __init__(
        self, test: Iterable[str], include: Iterable[str] | None = None, val: Iterable[str] = (), sha256: str = ""
    ) -> None:
        self.test_ids = list(test)
        self.include_ids = None if include is None else list(include)
        self.sha256 = sha256
        """Of the file that it came from."""
        self.test = _by_episode(self.test_ids)
        self.val = _by_episode(val)
        self.include = None if self.include_ids is None else _by_episode(self.include_ids)
        self.is_paper = sha256 == PAPER_SHA256
        self.excludes_some = self.include is not None
        self.has_val = bool(self.val)

    @classmethod
    def parse(cls, content: bytes, origin: object) -> "ListedSplit":
        """From a `wds_manifest.v1` file."""
        try:
            document = json.loads(content)
        except (ValueError, RecursionError) as error:
            raise UsageError(f"The split file {origin} is not JSON: {error}.") from None
        if not isinstance(document, dict) or document.get("schema_version") != "wds_manifest.v1":
            raise UsageError(f'The split file {origin} lacks "schema_version": "wds_manifest.v1".')
        if document.get("domain", "droid") != "droid":
            raise UsageError(f"The split file {origin} is for the domain {document['domain']!r}, not droid.")
        test = clip_ids_in(document.get("test_clip_keys"), f"test_clip_keys in {origin}")
        listed = document.get("include_clip_keys")
        include = None if listed is None else clip_ids_in(listed, f"include_clip_keys in {origin}")
        return cls(test, include, sha256=hashlib.sha256(content).hexdigest())

    def label(self, clip_id: str) -> str:
        episode, key = caseless(episode_of(clip_id)), key_of(clip_id)
        if self.include is not None and key not in self.include.get(episode, ()):
            return "excluded"
        if key in self.test.get(episode, ()):
            return "test"
        return "val" if key in self.val.get(episode, ()) else "train"

    def digest(self, episodes: list[str]) -> str:
        listed = [_within(self.test, episodes), None if self.include is None else _within(self.include, episodes)]
        return digest_value([*listed, _within(self.val, episodes)] if self.val else listed)

    def test_clip_count(self, episodes: list[str]) -> int:
        return len(_within(self.test, episodes))


def load_split(home: Home, setting: str | None = None) -> Split:
    """The `SPLIT` setting, or another value of it. `paper` is downloaded on first use."""
    if setting is None or (setting == "paper" and is_paper_split(home)):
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
        return ListedSplit.parse(_paper_copy(home) or _download_paper(home), PAPER_COPY)
    if not Path(setting).is_file():
        raise UsageError(f"SPLIT is {setting}, which is not a file. Give paper, a split file or episode:FRACTION.")
    return ListedSplit.parse(read_user_file(Path(setting), MOST_SPLIT_BYTES), setting)


def is_split_file(setting: str) -> bool:
    """For a value of SPLIT."""
    return setting != "paper" and not setting.startswith("episode:")


def split_on_disk(home: Home) -> Split | None:
    """As `load_split`, but None instead of a download."""
    return None if home.settings.split == "paper" and not _paper_copy(home) else load_split(home)


def is_paper_split(home: Home) -> bool:
    path = Path(home.settings.split)
    return path == Path("paper") or (path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() == PAPER_SHA256)


class _Labelling(Record):
    split: str


def note_labelling_split(home: Home) -> None:
    """For a command that labels the catalog by the present SPLIT."""
    if home.takes_notes and labelling_split(home) != home.settings.split:
        _Labelling(split=home.settings.split).save(Path(home.receipt_path(*_LABELLING)))


def labelling_split(home: Home) -> str | None:
    """The SPLIT that last labelled the catalog, unless that is a file which is gone."""
    noted = _Labelling.load_if_sound(home.receipt_path(*_LABELLING))
    return noted.split if noted and (not Path(noted.split).is_absolute() or Path(noted.split).is_file()) else None


def holds_paper_split(home: Home) -> bool:
    return bool(_paper_copy(home))


def sharing_frames(clip_ids: Iterable[str], others: Iterable[str]) -> set[str]:
    """Those of the clips that have a frame in common with one of the `others`."""
    spans: dict[str, list[tuple[int, int]]] = defaultdict(list)
    for episode, start, end in map(clip_order, others):
        spans[episode].append((start, end))

    def shares(episode: str, start: int, end: int) -> bool:
        return any(start < other_end and other_start < end for other_start, other_end in spans.get(episode, ()))

    return {clip_id for clip_id in clip_ids if shares(*clip_order(clip_id))} if spans else set()


def in_split(labels: Mapping[str, str | None], *splits: str) -> list[str]:
    return [clip_id for clip_id, label in labels.items() if label in splits]


def leaking_clips(labels: Mapping[str, str | None]) -> set[str]:
    """The train clips that share a frame with a val or test clip, and the val clips that share one with a test clip."""
    leaking = sharing_frames(in_split(labels, "train"), in_split(labels, "val", "test"))
    return leaking | sharing_frames(in_split(labels, "val"), in_split(labels, "test"))


def overlapping_test_clips(labels: Mapping[str, str]) -> int:
    """How many test clips share a frame with a train clip."""
    return len(sharing_frames(in_split(labels, "test"), in_split(labels, "train")))


def _within(clips: dict[str, set[str]], episodes: Iterable[str]) -> list[str]:
    return sorted(f"{episode}-{key}" for episode in episodes for key in clips.get(caseless(episode), ()))


def clip_ids_in(listed: object, origin: str) -> list[str]:
    """In their published spelling. It raises at anything else."""
    if not isinstance(listed, list):
        raise UsageError(f"{origin} must be a list of clip ids.")
    clip_ids = []
    for text in listed:
        if not (isinstance(text, str) and PUBLISHED_CLIP_ID.fullmatch(text)):
            parsed = parse_id(text) if isinstance(text, str) else None
            if not parsed or not parsed.key:
                raise UsageError(f"{origin} holds {text!r}, which is not a clip id.")
            text = str(parsed)
        clip_ids.append(text)
    return clip_ids


def _by_episode(clip_ids: Iterable[str]) -> dict[str, set[str]]:
    clips = defaultdict(set)
    for clip_id in clip_ids:
        clips[caseless(episode_of(clip_id))].add(key_of(clip_id))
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
