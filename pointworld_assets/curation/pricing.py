"""What a subset would download and keep, worked out before anything is fetched."""

from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from pointworld_assets.clips.folders import SUBSET, folder_store
from pointworld_assets.clips.source import ClipSource
from pointworld_assets.curation.choice import choose
from pointworld_assets.curation.request import Request
from pointworld_assets.droid.flows import FRAMES, HEIGHT, WIDTH
from pointworld_assets.droid.ids import episode_in
from pointworld_assets.droid.manifest import CONFIDENCE
from pointworld_assets.engine.budget import shortfalls
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.shard import Shard
from pointworld_assets.steps.confidence import CONFIDENCE_STEP
from pointworld_assets.steps.release import package_parts
from pointworld_assets.training.tars import LEAST_TAR_BYTES
from pointworld_assets.transfer.buckets import BucketPath
from pointworld_assets.workspace.store import Store

_TO_SPARE = 1.05
"""For the tables, the scans and the estimate's error."""
_CLIPS_PER_EPISODE = 12
"""The release's average."""
_BYTES_PER_TRACK = FRAMES * (6 + 3 + 3 + 1 + 1)
_BYTES_PER_VIEW = 2 * HEIGHT * WIDTH + 30_000
"""Its depth image, and about what its JPEG and the tar's headers take."""


class Price(NamedTuple):
    shard_id: str
    episodes: int
    fetch_bytes: int
    keep_bytes: int
    """An estimate, as is the next."""
    passing_bytes: int
    """The fetched episodes' flows files, which go once the shard's tars are written."""


def price_shard(shard: Shard, wanted: list[str], request: Request, out: Store | None) -> Price:
    uuids, entry = set(map(episode_in, wanted)), shard.entry
    if shard.verdict.blocked:
        return Price(shard.id, len(uuids), 0, 0, 0)
    per_episode = entry.raw_member_bytes // len(entry.episodes)
    scanned = {episode.uuid: episode for episode in shard.scan} if shard.verdict.covers_scan else {}
    labels = choose(shard, [name for name in wanted if episode_in(name) in scanned], request, 0).labels
    views = (view for e in scanned.values() for clip in e.clips if clip.id in labels for view in clip.views)
    keep = sum(_BYTES_PER_VIEW + _BYTES_PER_TRACK * view.measures["track_count"] for view in views)
    unknown: Counter[str] = Counter()
    for name in (name for name in wanted if episode_in(name) not in scanned):
        unknown[episode_in(name)] += _CLIPS_PER_EPISODE if name in uuids else 1
    keep += sum(per_episode * min(clips, _CLIPS_PER_EPISODE) // _CLIPS_PER_EPISODE for clips in unknown.values())
    at_hand = shard.settings.restored or shard.has_all_flows
    fetches = not at_hand and bool(unknown or ClipSource(shard, subsets=[out] if out else []).missing(labels))
    return Price(
        shard.id,
        len(uuids),
        entry.packed_bytes * fetches,
        keep and max(keep, LEAST_TAR_BYTES),
        per_episode * len(uuids) * fetches,
    )


def price_subset(
    project: Project, request: Request, wanted: dict[str, list[str]], place: Path | BucketPath | None, confidence: bool
) -> dict[str, Any]:
    """The report of a dry run."""
    folder = place if isinstance(place, Path) else None
    out = folder_store(folder.absolute(), SUBSET) if folder else None
    prices = [price_shard(Shard(project, shard_id), names, request, out) for shard_id, names in sorted(wanted.items())]
    if confidence:
        size = sum(part.size for part in package_parts(project, project.release.facts.files, CONFIDENCE))
        prices.append(Price(CONFIDENCE_STEP, 0, size, size, 0))
    keep = sum(price.keep_bytes for price in prices)
    added = peak = 0
    for price in prices:
        held = out.receipt(price.shard_id, SUBSET) if out else None
        added += max(0, price.keep_bytes - (held.size if held else 0))
        on_disk = price.keep_bytes if isinstance(place, BucketPath) else added
        peak = max(peak, on_disk + price.passing_bytes)
    peak = int(peak * _TO_SPARE)
    problems = shortfalls(project, peak, folder or project.home.root)
    return {
        "shards": [price._asdict() for price in prices],
        "fetch_bytes": sum(price.fetch_bytes for price in prices),
        "keep_bytes": keep,
        "keep_is_estimate": True,
        "peak_bytes": peak,
        "fits": not problems,
        "notes": [*request.notes, *([_BEFORE_THE_CONDITION] if request.condition else []), *problems],
    }


_BEFORE_THE_CONDITION = "Episodes that are not fetched yet are counted whole, so the condition may keep less."
