"""Finds a shard's clips on disk, in its flows files or in its tars."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from pathlib import Path

import numpy as np

from pointworld_assets.catalog.fields import Fields, clip_fields, encode_field
from pointworld_assets.catalog.scan import ClipScan, EpisodeScan, ShardScan
from pointworld_assets.catalog.tables import read_rows
from pointworld_assets.pipeline.graph import EXPORT, scan_name
from pointworld_assets.pipeline.project import Project
from pointworld_assets.pipeline.state import ShardState
from pointworld_assets.release.flows import Episode
from pointworld_assets.release.ids import episode_of, parse_clip_id
from pointworld_assets.training.decode import decode_field, stem
from pointworld_assets.training.index import StoredSample, TarIndex
from pointworld_assets.training.tars import Payload
from pointworld_assets.workspace.errors import BlockedError, DamagedError, PointWorldError
from pointworld_assets.workspace.home import WDS, Home, table_name


def load_scan(home: Home, shard_id: str) -> list[EpisodeScan]:
    path = home.root / scan_name(shard_id)
    return ShardScan.from_bytes(path.read_bytes(), path).episodes


def exported_samples(state: ShardState) -> dict[str, StoredSample]:
    """The samples in the shard's tars by clip id, if these are whole and come from its current flows files."""
    home, export, restored = state.project.home, state.receipts.get(EXPORT), state.receipts.get("shard")
    if not export or not restored or export.void or home.first_lost(export):
        return {}
    if export.inputs["flows files"] != restored.version or restored.inputs["manifest entry"] != state.entry.digest:
        return {}
    return samples_in_wds(home, state.shard_id)


def samples_in_wds(home: Home, shard_id: str) -> dict[str, StoredSample]:
    tars = sorted(home.root.glob(f"{WDS}/*/{shard_id}-*.tar"))
    return {sample.key: sample for tar in tars for sample in TarIndex(tar).samples()}


def usable_fields(project: Project, text: str) -> tuple[str, Fields]:
    """A usable clip's published id and its fields."""
    uuid, key = parse_clip_id(text)
    state, clip_id = ShardState(project, project.release.shard_of(uuid)), f"{uuid}-{key}"
    if state.blocked:
        raise BlockedError(f"{clip_id} is in {state.shard_id}, which is blocked by the gate: {state.blocked}.")
    table = project.home.root / table_name("clips", state.shard_id)
    row = next((row for row in read_rows(table) if row["clip_id"] == clip_id), None) if table.exists() else None
    if row and not row["usable"]:
        raise PointWorldError(f"{clip_id} is not usable: {row['reason']}.")
    found = next(read_fields(state, [clip_id]), None) if row and state.judged else None
    if not found:
        cause = "has no such clip" if table.exists() and not row else "must be run first"
        raise PointWorldError(f"Cannot find {clip_id}: {state.shard_id} {cause}.")
    return found


def read_fields(state: ShardState, clip_ids: list[str]) -> Iterator[tuple[str, Fields]]:
    """Those of the clips that are on disk."""
    flows = state.flows_files()
    samples = {} if all(episode_of(clip_id) in flows for clip_id in clip_ids) else exported_samples(state)
    for clip_id in clip_ids:
        uuid, _, key = clip_id.rpartition("-")
        if uuid in flows:
            with Episode(flows[uuid], uuid=uuid) as episode:
                yield clip_id, dict(clip_fields(episode.clip(key)))
        elif clip_id in samples:
            contents = samples[clip_id].read().items()
            yield clip_id, {stem(field): decode_field(field, content, images=False) for field, content in contents}


def flows_payloads(flows: Mapping[str, Path], clips: Iterable[ClipScan]) -> Iterator[tuple[str, list[Payload]]]:
    """Each clip as tar members, provided that its joints are still those that the gate judged."""
    for uuid, scans in groupby(clips, lambda clip: episode_of(clip.id)):
        with Episode(flows[uuid], uuid=uuid) as episode:
            for scan in scans:
                fields = dict(clip_fields(episode.clip(scan.id.rpartition("-")[2])))
                if np.asarray(fields["joint_positions"]).tobytes() != scan.joints["joint_positions"]:
                    raise DamagedError(f"{flows[uuid]} changed after the gate judged {scan.id}.")
                yield scan.id, [Payload(*encode_field(name, value)) for name, value in fields.items()]
