"""Finds the tars or the clips that a mixture's source names."""

import glob
import os
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from braceexpand import braceexpand

from pointworld_assets.clips.stored import EXPORT
from pointworld_assets.curation.mix_remote import remote_streams
from pointworld_assets.curation.mix_spec import SourceSpec
from pointworld_assets.curation.mix_streams import ClipStream, Stream, TarStream
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.shard import Shard
from pointworld_assets.engine.status import describe_search
from pointworld_assets.tables.conditions import clips_where, count_gaps, describe_gaps
from pointworld_assets.training.folder import require_finished
from pointworld_assets.training.index import TarIndex
from pointworld_assets.training.layout import SPLITS
from pointworld_assets.workspace.errors import PointWorldError, UsageError, without_secrets
from pointworld_assets.workspace.settings import scheme_of


class Found(NamedTuple):
    streams: list[Stream]
    absent: list[str]
    """Tars that are missing and allowed to be."""
    notes: list[str]
    content: object = None
    """For a condition: which clips it chose, wherever their bytes are."""


def find_streams(project: Project, source: SourceSpec, base: Path) -> Found:
    if source.where:
        return _catalog_streams(project, source)
    streams, absent = list[Stream](), []
    for pattern in source.shards or ():
        if pattern.startswith("pipe:"):
            raise UsageError(
                f"shards cannot be {pattern!r}: no command is run. Give paths, or s3://, gs:// or https://."
            )
        try:
            names = list(braceexpand(pattern, escape=False))
        except ValueError:
            raise UsageError(f"shards {pattern!r} has a brace that is not matched.") from None
        if scheme_of(pattern):
            for name, found in zip(names, remote_streams(names, project.settings), strict=True):
                if not found and not source.allow_missing:
                    raise PointWorldError(f"{name} does not exist. Fix shards, or set allow_missing: true.")
                streams += found
                absent += [] if found else [without_secrets(name)]
            continue
        for name in map(os.path.expanduser, names):
            # Beside the spec; else from the working folder, as tarmix has it.
            if tar := next(filter(Path.is_file, (base / name, Path(name).absolute())), None):
                streams.append(TarStream(tar))
            elif (base / name).is_dir():
                raise UsageError(f"{base / name} is a folder. Name its tars, as in {name}/train/*.tar.")
            elif matches := sorted(glob.glob(name, root_dir=base)):
                streams += [TarStream(base / match) for match in matches]
            elif source.allow_missing:
                absent.append(name)
            else:
                raise PointWorldError(f"{base / name} does not exist. Fix shards, or set allow_missing: true.")
    for folder in {stream.tar.parent.parent for stream in streams if isinstance(stream, TarStream)}:
        require_finished(folder, [path.name for path in folder.glob(".pointworld-*")])
    return Found(streams, absent, [])


def _catalog_streams(project: Project, source: SourceSpec) -> Found:
    assert source.where
    rows = clips_where(project.tables, source.where, "shard_id", "clip_id", "usable", "split")
    chosen_split = source.split or ("all" if _asks_for_test(project, source.where) else "train")
    splits = SPLITS if chosen_split == "all" else (chosen_split,)
    streams, notes, content = list[Stream](), [describe_search(project), *project.tables.notes], []
    notes += describe_gaps(count_gaps(project.tables, source.where))
    if not source.split and (left_out := sum(row[2] and row[3] == "test" for row in rows if "test" not in splits)):
        notes.append(f"{left_out} test clips meet {source.where!r} and were left out; `split: all` takes them too.")
    for shard_id, group in groupby((row for row in rows if row[2] and row[3] in splits), lambda row: row[0]):
        shard, labels = Shard(project, shard_id), {row[1]: row[3] for row in group}
        content.append([shard.flows_version, labels])
        if shard.evicted and not shard.why_outdated("clips"):
            by_split = ((split, tuple(c for c, label in labels.items() if label == split)) for split in splits)
            streams += [ClipStream(shard_id, split, chosen) for split, chosen in by_split if chosen]
            continue
        if shard.why_outdated(EXPORT):
            raise PointWorldError(
                f"The tars of {shard_id} are not current. Run `pointworld-assets run {shard_id}` first."
            )
        for tar in (project.home.root / name for name in shard.receipts[EXPORT].outputs if name.endswith(".tar")):
            if chosen := labels.keys() & {sample.key for sample in TarIndex(tar).samples()}:
                streams.append(TarStream(tar, frozenset(chosen)))
    if not streams and not source.allow_missing:
        raise PointWorldError(
            f"No usable {' or '.join(splits)} clip meets {source.where!r}. Test clips need `split: test`."
        )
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
