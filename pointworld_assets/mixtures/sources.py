"""What each of a mixture's sources gives: its tars, the catalog's clips that meet its condition, or listed clips."""

from itertools import groupby
from pathlib import Path

from pointworld_assets.clips.stored import EXPORT
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.shard import Shard
from pointworld_assets.engine.status import Status, describe_search
from pointworld_assets.fetching.route import JudgedShard, Route
from pointworld_assets.mixtures.sides import KEEPING_THEM
from pointworld_assets.mixtures.spec import ListedStream, MixSpec, SourceSpec
from pointworld_assets.mixtures.streams import ClipStream, Found, Stream, tar_streams
from pointworld_assets.steps.release import pin_unless_pinned
from pointworld_assets.tables.conditions import clips_where
from pointworld_assets.tables.rows import export_labels
from pointworld_assets.tables.splits import leaking_clips
from pointworld_assets.tables.sql import count_gaps, describe_gaps
from pointworld_assets.training.index import TRAINER_SPLITS, TarIndex
from pointworld_assets.workspace.errors import PointWorldError


def find_streams(project: Project, spec: MixSpec, source: SourceSpec) -> Found:
    if source.where:
        return _catalog_streams(project, source, spec.allow_overlap)
    return tar_streams(project, source, Path(spec.relative_to))


def find_all(project: Project, spec: MixSpec) -> list[Found]:
    """A condition is not tried again if the spec lists the clips that met it."""
    listed = dict(enumerate(spec.expected.sources if spec.expected else ()))
    return [
        _listed_streams(project, spec, listed[number]) if listed.get(number) else find_streams(project, spec, source)
        for number, source in enumerate(spec.sources)
    ]


def usable_under(spec: MixSpec, judged: JudgedShard) -> set[str]:
    own = judged.shard.settings
    return set(judged.usable(judged.shard.entry.episodes, own.model_copy(update=spec.asked_of(own))))


def _listed_streams(project: Project, spec: MixSpec, listed: list[ListedStream]) -> Found:
    """Without the clips that the gate withholds by now. A shard that it has not seen is judged when it is drawn."""
    pin_unless_pinned(project, project.listener.say)
    route, streams, content = Route(project, ""), list[Stream](), []
    for shard_id, of_shard in groupby(listed, lambda stream: stream.shard):
        judged, labels = route.predict(shard_id), dict[str, str]()
        usable = judged and usable_under(spec, judged)
        for stream in of_shard:
            if chosen := tuple(one for one in stream.clips if usable is None or one in usable):
                streams.append(ClipStream(shard_id, stream.split, chosen))
                labels |= dict.fromkeys(chosen, stream.split)
        content += [[Shard(project, shard_id).flows_version, labels]] if labels else []
    if not streams:
        raise PointWorldError("No usable clip is left of those that the recipe lists for a source.")
    withheld = sum(len(stream.clips) for stream in listed) - sum(stream.count() or 0 for stream in streams)
    return Found(streams, [], [f"Left out {withheld} clips that the gate now withholds."] if withheld else [], content)


def _catalog_streams(project: Project, source: SourceSpec, allow_overlap: bool) -> Found:
    assert source.where
    rows = clips_where(project.tables, source.where, "shard_id", "clip_id", "usable", "split")
    chosen_split = source.split or ("all" if _asks_for_test(project, source.where) else "train")
    splits = TRAINER_SPLITS if chosen_split == "all" else (chosen_split,)
    streams, notes, content = list[Stream](), [describe_search(project), *project.tables.notes], []
    notes += describe_gaps(count_gaps(project.tables, source.where))
    if not source.split and (left_out := sum(row[2] and row[3] == "test" for row in rows if "test" not in splits)):
        notes.append(f"{left_out} test clips meet {source.where!r} and were left out; `split: all` takes them too.")
    overlapping = 0
    for shard_id, group in groupby((row for row in rows if row[2] and row[3] in splits), lambda row: row[0]):
        shard, labels = Shard(project, shard_id), {row[1]: row[3] for row in group}
        clips = shard.table("clips") if shard.evicted or not allow_overlap else []
        if not allow_overlap:
            leaking = leaking_clips({row["clip_id"]: row["split"] for row in clips}) & labels.keys()
            labels = {clip_id: split for clip_id, split in labels.items() if clip_id not in leaking}
            overlapping += len(leaking)
        content.append([shard.flows_version, labels])
        if shard.evicted and not shard.why_outdated("clips"):
            # As in `wds/`, where the split that a shard begins with is the last to be finished.
            order = reversed(dict.fromkeys(export_labels(clips).values()))
            by_split = ((split, tuple(c for c, label in labels.items() if label == split)) for split in order)
            streams += [ClipStream(shard_id, split, chosen) for split, chosen in by_split if chosen]
            continue
        if shard.why_outdated(EXPORT):
            raise PointWorldError(
                f"{shard_id} is not current ({Status(shard).detail}). Run {shard.command_to_renew} first."
            )
        for tar in (project.home.root / name for name in shard.receipts[EXPORT].outputs if name.endswith(".tar")):
            if chosen := tuple(filter(labels.__contains__, TarIndex(tar).keys())):
                streams.append(ClipStream(shard_id, tar.parent.name, chosen, str(tar.resolve())))
    if overlapping:
        notes.append(f"Left out {overlapping} train clips that share frames with a test clip. {KEEPING_THEM}")
    if not streams and not source.allow_missing:
        hint = "" if "test" in splits else " Test clips need `split: test`."
        hint += f" {notes[-1]}" if overlapping else ""
        raise PointWorldError(f"No usable {' or '.join(splits)} clip meets {source.where!r}.{hint}")
    return Found(streams, [], notes, content)


def _asks_for_test(project: Project, condition: str) -> bool:
    """By what it means: some clip meets it if it is a test clip, and would not in another split."""
    if "split" not in condition.lower():
        return False
    test, train, excluded = (
        set(clips_where(project.tables, condition, "clip_id", as_split=split))
        for split in ("test", "train", "excluded")
    )
    return not test <= train & excluded
