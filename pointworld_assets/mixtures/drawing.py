"""Draws a mixture's samples. Only `Random.random` is used: Python keeps its stream the same in every version."""

import io
from bisect import bisect
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import accumulate, islice
from pathlib import Path
from random import Random
from typing import Any, NamedTuple, TypeVar

import numpy as np

from pointworld_assets.clips.stored_episode import is_whole_clip
from pointworld_assets.clips.verdict import Verdict
from pointworld_assets.datasets.description import Report
from pointworld_assets.datasets.versions import Versions, refuse_outdated
from pointworld_assets.droid.ids import caseless, clip_id_in, episode_of
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.shard import Shard
from pointworld_assets.mixtures.sides import kept_apart
from pointworld_assets.mixtures.sources import find_all
from pointworld_assets.mixtures.spec import ListedStream, MixSpec, SourceSpec, read_spec
from pointworld_assets.mixtures.streams import (
    ClipStream,
    Found,
    SampleRef,
    StandIn,
    Stream,
    from_anywhere,
)
from pointworld_assets.training.decode import IMAGE_FORMATS, extension
from pointworld_assets.training.index import TarIndex
from pointworld_assets.training.tars import Payload, Sample, digest_payloads, joints_in
from pointworld_assets.workspace.errors import DamagedError, PointWorldError, UsageError
from pointworld_assets.workspace.files import Bytes, digest_value
from pointworld_assets.workspace.home import WDS
from pointworld_assets.workspace.images import WIDE_MODES, decode_image, open_image

T = TypeVar("T")


class Drawn(NamedTuple):
    sample: Sample
    clip_id: str | None
    digest: str | None
    """Of a clip from a named tar, if that has all of a clip's fields. It is from before any change."""


class _Source:
    def __init__(self, spec: SourceSpec, found: Found, rng: Random, rehearsal: bool = False) -> None:
        self.spec = spec
        self.streams, self.absent, self.notes, self.content = found
        self._read: list[Iterable[SampleRef]] = [
            StandIn.of(stream) if rehearsal and not isinstance(stream, ClipStream) else stream
            for stream in self.streams
        ]
        self.drawn = self.written = 0
        self.exhausted = False
        self.samples = _shuffled(self._passes(rng), spec.shuffle, rng)

    def _passes(self, rng: Random) -> Iterator[SampleRef]:
        for _ in range(self.spec.nrepeats):
            waiting = iter(_shuffled(self._read, len(self.streams) if self.spec.shuffle else 0, rng))
            turns = deque(iter(stream) for stream in islice(waiting, self.spec.nstreams))
            empty = True
            while turns:
                samples = turns.popleft()
                if sample := next(samples, None):
                    empty = False
                    turns.append(samples)
                    yield sample
                elif stream := next(waiting, None):
                    turns.append(iter(stream))
            if empty:
                return

    def unread(self) -> int | None:
        counts = [stream.count() for stream in self.streams]
        if self.exhausted or None in counts:
            return 0 if self.exhausted else None
        return sum(filter(None, counts)) * self.spec.nrepeats - self.drawn


class Mixture:
    def __init__(self, project: Project, spec_file: Path, choose_again: bool = False, **overrides: int) -> None:
        self.spec = read_spec(spec_file).model_copy(update=overrides)
        if choose_again:
            self.spec = self.spec.model_copy(update={"result": None})
        self.command = ["mix", str(spec_file.absolute()), *(f"--{name}={value}" for name, value in overrides.items())]
        if self.spec.stated_settings:
            project = self.spec.working_project(project)
            # A condition must see the splits of the present SPLIT. Listed clips bring their own.
            project.keeps_labels = bool(self.spec.expected)
        self.project = project
        versions = Versions(project)
        conditions = [] if self.spec.expected else self.spec.conditions
        refuse_outdated(versions.why_outdated_for_any(conditions))
        self.reading = versions.read(self.spec.sql, None if conditions else (), by_labels=bool(conditions))
        self._found, self._notes = kept_apart(find_all(project, self.spec), self.spec.allow_overlap)
        self._sources = self._open()
        folders = {tar.rsplit("/", 2)[0] for tar in self.tars}
        if not self.spec.conditions and str((project.home.root / WDS).resolve()) in folders:
            self.reading = versions.read("", None, by_labels=True)  # `wds/` follows the catalog.
        self.reading.folders = versions.of_folders(folders)
        self._splits: dict[str, str] = {}
        self._verdicts: dict[str, Verdict] = {}
        self._stopped = ""

    @property
    def streams(self) -> list[Stream]:
        return [stream for source in self._sources for stream in source.streams]

    @property
    def tars(self) -> list[str]:
        """Where they are."""
        return [stream.address for stream in self.streams if stream.address]

    @property
    def named_indexes(self) -> list[TarIndex]:
        """Of the tars that the spec names by path or address, as far as they have one."""
        named = (stream for source in self._sources if source.spec.shards for stream in source.streams)
        return [s.index for s in named if not isinstance(s, ClipStream) and s.index is not None]

    @cached_property
    def identity(self) -> str:
        """Of all that it draws from. Evicting a shard, or bringing it back, leaves this as it is."""
        sources = [s.content or [stream.identity() for stream in s.streams] for s in self._sources]
        return digest_value([*sources, *self._notes])

    def as_recipe(self, report: Report | None) -> MixSpec:
        """Complete. With a whole folder's report, it also lists the clips that its conditions gave."""
        shaping, base = self.project.settings.shaping, Path(self.spec.relative_to)
        reads_catalog = any(source.where for source in self.spec.sources)
        spec = self.spec.with_settings(shaping if reads_catalog else {"tar_size": shaping["tar_size"]})
        spec = spec.model_copy(update={"sources": [from_anywhere(source, base) for source in spec.sources]})
        listed = [
            [
                ListedStream(shard=stream.shard_id, split=stream.split, clips=list(stream.chosen))
                for stream in found.streams
                if isinstance(stream, ClipStream) and stream.chosen
            ]
            for found in self._found
        ]
        return spec.with_result(report["id"], listed) if report else spec

    def rehearse(self) -> Iterator[SampleRef]:
        """The samples that will be written, with no tar read. It is exact if every stream can be counted."""
        return (sample for _, sample, _ in self._drawn(self._open(rehearsal=True)))

    def samples(self, read_clip: Callable[[str, str], list[Payload]]) -> Iterator[Drawn]:
        """Skipped samples are drawn but not read. `read_clip` takes a shard and a clip."""
        self._stopped = "no source had more to give"
        for source, sample, key in self._drawn(self._sources):
            payloads = read_clip(sample.shard_id, sample.key) if sample.shard_id else sample.read()
            clip_id = clip_id_in(sample.key)
            fields = [payload.field for payload in payloads]
            digest = digest_payloads(payloads) if clip_id and not sample.shard_id and is_whole_clip(fields) else None
            if clip_id:
                self._require_unrefused(clip_id, digest, joints_in(payloads))
                self._require_one_split(clip_id, sample.split)
            source.written += 1
            yield Drawn(Sample(sample.split, key, _changed(sample.key, payloads, source.spec)), clip_id, digest)
        if sum(source.written for source in self._sources) == self.spec.count:
            self._stopped = "the count was reached"

    def _require_unrefused(self, key: str, digest: str | None, joints: Bytes) -> None:
        """Tars named by path may have been written before the gate refused a clip."""
        clip_id = self.project.tables.spelled(key)
        if not (shard_id := self.project.shard_ids.get(episode_of(clip_id))):
            return
        if shard_id not in self._verdicts:
            self._verdicts[shard_id] = Shard(self.project, shard_id).current_verdict
        self._verdicts[shard_id].require_unrefused(clip_id, digest, joints)

    def _require_one_split(self, clip_id: str, split: str) -> None:
        """Only reading a tar without an index tells its clips."""
        if (other := self._splits.setdefault(caseless(clip_id), split)) != split:
            raise PointWorldError(
                f"The sources have {clip_id} both in {other}/ and in {split}/. Split them in the same way, "
                "or copy their folders' index/ too, with which the mixture leaves such clips out of training."
            )

    def _open(self, rehearsal: bool = False) -> list[_Source]:
        return [
            _Source(source, found, Random(f"{self.spec.seed}:source {number}"), rehearsal)
            for number, (source, found) in enumerate(zip(self.spec.sources, self._found, strict=True))
        ]

    def _drawn(self, sources: list[_Source]) -> Iterator[tuple[_Source, SampleRef, str]]:
        skip = self.spec.skip
        shuffled = _shuffled(self._draws(sources), self.spec.shuffle, Random(f"{self.spec.seed}:output"))
        return islice(_keyed_apart(shuffled), skip, None if self.spec.count is None else skip + self.spec.count)

    def _draws(self, sources: list[_Source]) -> Iterator[tuple[_Source, SampleRef]]:
        rng = Random(f"{self.spec.seed}:draws")
        # A source that is allowed to be missing, and is, must not end the mixture.
        live = [source for source in sources if source.spec.weight and source.spec.probability and source.streams]
        while live:
            bounds = list(accumulate(source.spec.weight for source in live))
            source = live[bisect(bounds, rng.random() * bounds[-1], hi=len(live) - 1)]
            if sample := next(source.samples, None):
                source.drawn += 1
                if rng.random() < source.spec.probability:
                    yield source, sample
                continue
            source.exhausted = True
            live.remove(source)
            if live and self.spec.stop == "first":
                self._stopped = f"{source.spec.name} ran out"
                return

    def report(self) -> dict[str, Any]:
        written = sum(source.written for source in self._sources)
        chances = [source.spec.weight * source.spec.probability for source in self._sources]
        return {
            "written": written,
            "seed": self.spec.seed,
            "stopped": self._stopped,
            "notes": [*dict.fromkeys(note for source in self._sources for note in source.notes), *self._notes],
            "sources": [
                {
                    "source": source.spec.name,
                    "asked": chance / (sum(chances) or 1),
                    "achieved": source.written / (written or 1),
                    "written": source.written,
                    "unread": source.unread(),
                    "missing_tars": source.absent,
                }
                for source, chance in zip(self._sources, chances, strict=True)
            ],
        }


def _shuffled(items: Iterable[T], size: int, rng: Random) -> Iterator[T]:
    buffer: list[T] = []

    def take() -> T:
        chosen = int(rng.random() * len(buffer))
        buffer[chosen], buffer[-1] = buffer[-1], buffer[chosen]
        return buffer.pop()

    for item in items:
        buffer.append(item)
        if len(buffer) >= size:
            yield take()
    while buffer:
        yield take()


def _keyed_apart(draws: Iterable[tuple[_Source, SampleRef]]) -> Iterator[tuple[_Source, SampleRef, str]]:
    """Readers join neighbours with one key into one sample, so a key that follows itself gets a suffix."""
    last: dict[str, str] = {}  # In the whole stream, and in each split's tars.
    for source, sample in draws:
        key, number = sample.key, 1
        while key in (last.get(""), last.get(sample.split)):
            number += 1
            key = f"{sample.key}~{number}"
        last[""] = last[sample.split] = key
        yield source, sample, key


def _changed(key: str, payloads: list[Payload], spec: SourceSpec) -> list[Payload]:
    """Renamed, then converted. A field that the sample lacks is passed over. Case is ignored, as by webdataset."""
    fields = {payload.field.lower(): payload for payload in payloads}
    for changes in (spec.rename, spec.convert):
        for change in changes:
            if not (payload := fields.pop(change.old.lower(), None)) or not change.new:
                continue
            if change.new.lower() in fields:
                raise UsageError(f"Cannot make {change.old} into {change.new}: {key} has that field already.")
            if changes is spec.convert:
                payload = Payload(change.new, [_converted(payload, extension(change.new), key)])
            fields[change.new.lower()] = payload._replace(field=change.new)
    if not fields:
        raise UsageError(f"rename deletes every field of {key}.")
    return list(fields.values())


def _converted(payload: Payload, kind: str, key: str) -> bytes:
    converted = io.BytesIO()
    try:
        with open_image(bytes(payload.content)) as image:
            plain = kind in ("jpg", "jpeg") and image.mode not in ("L", "RGB")
            mode = {"ppm": "RGB", "pgm": "L", "pbm": "1"}.get(kind, "RGB" if plain or image.mode == "CMYK" else None)
            wide = image.mode in WIDE_MODES
            (image.convert(mode) if mode and not (wide and kind == "pgm") else image).save(
                converted, IMAGE_FORMATS[kind]
            )
            if wide and not np.array_equal(decode_image(converted.getvalue()), np.array(image)):
                raise DamagedError("it has more bits than this format holds; tiff keeps them")
    except DamagedError as error:
        raise DamagedError(f"Cannot convert field {payload.field} of {key} to {kind}: {error}.") from None
    return converted.getvalue()
