"""The one way that an episode passes from its package into the home.

It is read once, in memory. Its clips are checked, hashed and staged from the same encoding. Its flows file is written
only for those who keep that.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_128

from pointworld_assets.clips.places import TarFile
from pointworld_assets.clips.retired import needless
from pointworld_assets.clips.staged import StagedTars
from pointworld_assets.clips.stored import clip_size
from pointworld_assets.clips.waiting import UNMEASURED, delete_retired, fetched_name, waiting_tars
from pointworld_assets.droid.manifest import ShardEntry, episode_of_file
from pointworld_assets.droid.restoring import restore_shard
from pointworld_assets.droid.scan import ClipScan, Encoded, EpisodeFile, outline_episode, scan_episode
from pointworld_assets.engine.step import FetchOrder
from pointworld_assets.steps.learning import Learning
from pointworld_assets.training.tars import Payload
from pointworld_assets.transfer.packages import Progress, stage_file
from pointworld_assets.transfer.sources import Source
from pointworld_assets.workspace.files import Staging, free_space
from pointworld_assets.workspace.home import Home

MOST_BYTES_IN_MEMORY = 135_000_000
"""With it, a worker stays under 500 MB. A larger episode is read from a file, which goes unless somebody keeps it."""
Labels = Mapping[str, str | None]


class Keeping(NamedTuple):
    in_home: bool = False
    """Whether every flows file is saved in the home."""
    as_tars: FetchOrder | None = None
    as_files: FetchOrder | None = None

    @classmethod
    def of(cls, order: FetchOrder) -> "Keeping":
        return cls(as_tars=order) if order.labeller else cls(as_files=order)


def pass_shard(
    home: Home,
    origin: tuple[Source, str],
    entry: ShardEntry,
    staging: Staging,
    keeping: Keeping,
    progress: Progress,
    learning: Learning | None = None,
) -> list[str]:
    """Returns the package's files that are of no episode.

    `staging` gets the flows files that are kept, and lists them all. The rest is published after the checksum.
    """
    staging.durable = keeping.in_home  # A file that waits has its digest in its name, and is checked before it is used.
    with home.staging(entry.shard_id, "what-waits") as waiting:
        with ExitStack() as stack:
            passage = _Passage(entry, staging, keeping, learning)
            if keeping.as_tars:
                tars = partial(StagedTars, waiting, entry.shard_id, keeping.as_tars.owner, int(home.settings.tar_size))
                passage.expected, passage.spare = stack.enter_context(tars()), stack.enter_context(tars())
            passed_over = restore_shard(*origin, entry, passage.receive, progress)
        if keeping.in_home and passage.lacked_room:  # Some of the tars would only be in the export's way.
            for name in waiting.outputs:
                waiting.discard(name)
        if learning:
            learning.stage(waiting)
        earlier = waiting_tars(home, entry.shard_id, keeping.as_tars.owner) if keeping.as_tars else []
        waiting.publish()
    # A download that was killed at its very end, or whose tars were damaged, has left the same clips.
    staged = (TarFile(home.root / name) for name in waiting.outputs if name.endswith(".tar") and home.holds(name))
    for tar in needless(earlier, staged):
        delete_retired(tar.path)
    return passed_over


def _if_it_wants(order: FetchOrder | None, uuid: str) -> FetchOrder | None:
    return order if order and uuid in order.episodes else None


class _Passage:
    expected: StagedTars
    spare: StagedTars
    """For the clips that are not expected in the output, and that another verdict or setting may let in."""

    def __init__(self, entry: ShardEntry, staging: Staging, keeping: Keeping, learning: Learning | None) -> None:
        self._entry = entry
        self._staging = staging
        self._keeping = keeping
        self._learning = learning
        self._memory = BytesIO()
        self.lacked_room = False
        self._to_come = len(keeping.as_tars.episodes) if keeping.as_tars else 0

    def receive(self, name: str, size: int, blocks: Iterator[memoryview]) -> None:
        uuid, learning = episode_of_file(name), self._learning
        as_tars = _if_it_wants(self._keeping.as_tars, uuid)
        as_files = _if_it_wants(self._keeping.as_files, uuid)
        if not (self._keeping.in_home or as_tars or as_files or (learning and learning.reads_every_episode)):
            self._hash(name, size, blocks, lambda block: None)
            return
        file = self._take_in(name, size, blocks)
        labels = self._admit_clips(as_tars, file, size) if as_tars else {}
        if labels is None:
            self.lacked_room = True
            labels, as_files = {}, as_files or as_tars
        if labels or (learning and learning.lacks_scan):
            scan = scan_episode(file, partial(self._stage_clip, labels))
            if learning:
                learning.note_scan(scan)
        if learning and not learning.measure(file):
            as_files = as_files or learning.order._replace(owner=UNMEASURED)
        self._keep_or_drop(name, file, as_files)

    def _take_in(self, name: str, size: int, blocks: Iterator[memoryview]) -> EpisodeFile:
        if size > MOST_BYTES_IN_MEMORY:
            stage_file(self._staging, name, size, blocks)
            return EpisodeFile(self._staging.staged(name), episode_of_file(name))
        self._memory.seek(0)  # The last episode's pages are used again.
        self._hash(name, size, blocks, self._memory.write)
        self._memory.truncate()
        return EpisodeFile(Path(name), episode_of_file(name), self._memory)

    def _hash(self, name: str, size: int, blocks: Iterator[memoryview], write: Callable[[memoryview], object]) -> None:
        digest = xxh3_128()
        for block in blocks:
            digest.update(block)
            write(block)
        self._staging.outputs[name] = (size, digest.hexdigest())

    def _admit_clips(self, order: FetchOrder, file: EpisodeFile, size: int) -> Labels | None:
        """None if their tars lack room. The flows file then waits instead, since the price has room for that."""
        assert order.labeller
        outline = outline_episode(file)
        labels = order.labeller(outline, self._learning.foresee(outline) if self._learning else [])
        needed = sum(clip_size(clip) for clip in outline.clips if clip.id in labels)
        priced = 0 if self._keeping.in_home else min(needed, size)
        self._to_come -= 1
        if needed > priced:
            later = self._entry.bytes_of(self._to_come) + size
            if free_space(self._staging.folder) < needed + later or not order.admit_more(needed - priced):
                return None
        order.admit(priced)
        return labels

    def _stage_clip(self, labels: Labels, clip: ClipScan, members: list[Encoded]) -> None:
        if clip.id in labels:
            payloads = [Payload(field, pieces, None, digest) for field, pieces, digest in members]
            if split := labels[clip.id]:
                self.expected.add(split, clip.id, payloads)
            else:
                self.spare.add("train", clip.id, payloads)

    def _keep_or_drop(self, name: str, file: EpisodeFile, order: FetchOrder | None) -> None:
        staging, in_home = self._staging, self._keeping.in_home
        size, digest = staging.outputs[name]
        if order and not in_home:
            order.admit(size)
        if file.content and (in_home or order):
            with staging.open(name, cached=not in_home) as saved, file.content.getbuffer() as content:
                saved.write(content)
        if order and not in_home:
            staging.rename(name, fetched_name(self._entry.shard_id, order.owner, digest, file.uuid))
        elif not (in_home or file.content):
            staging.discard(name)
