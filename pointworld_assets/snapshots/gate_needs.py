"""The gate's settings that a snapshot's clips need, so that a checkout can name them before it downloads anything."""

from collections.abc import Collection, Iterable, Mapping

from pointworld_assets.clips.snapshot_store import Snapshot, Version
from pointworld_assets.clips.verdict import Verdict
from pointworld_assets.droid.judging import allows_export
from pointworld_assets.workspace.settings import Settings


def note_needs(version: Version, verdict: Verdict) -> None:
    """For a shard that the version has clips of. Its other clips decide whether it passes, and may not be stored."""
    if not verdict.facts:
        return
    needs = {
        "misfit_share": verdict.facts.least_misfit_share,
        "max_stride": max(map(int, verdict.facts.strides), default=1),
    }
    version.needs[verdict.shard.id] = {
        name: min(value, version.settings.get(name, value)) for name, value in needs.items()
    }


def flags_needed(snapshot: Snapshot, shard_ids: Iterable[str], settings: Settings) -> list[str]:
    """What these settings lack for the snapshot's clips of these shards, as a command's arguments."""
    version, needs, has_unverified = snapshot.version, list[Mapping[str, float]](), False
    for shard_id in shard_ids:
        if contents := snapshot.contents(shard_id):
            needs.append(version.needs.get(shard_id) or _needs_by_rows(snapshot, shard_id))
            has_unverified |= _has_unverified(snapshot, shard_id, contents)
    flags = []
    for name in ("misfit_share", "max_stride"):
        needed = max((one.get(name, 0) for one in needs), default=0)
        if needed > getattr(settings, name) and settings.trajectories != "none":
            flags += [f"--{name.replace('_', '-')}", f"{needed:g}"]
    # If the sender had no recordings at all, this home's may well confirm the clips.
    if has_unverified and version.settings.get("trajectories") != "none" and not allows_export("unverified", settings):
        flags += ["--allow-unverified", "true"]
    return flags


def _needs_by_rows(snapshot: Snapshot, shard_id: str) -> dict[str, float]:
    """For a snapshot that does not state them. If it has only some of the shard's rows, its settings must stand in."""
    version, rows = snapshot.version, snapshot.rows("alignment", shard_id)
    is_whole = version.where is None and not version.origin
    has_misfits = not is_whole or any(row["verdict"] == "misfit" for row in rows)
    share = version.settings.get("misfit_share", 0)
    return {
        "misfit_share": share if has_misfits and isinstance(share, int | float) else 0,
        "max_stride": max((row["stride"] or 0 for row in rows), default=0),
    }


def _has_unverified(snapshot: Snapshot, shard_id: str, clip_ids: Collection[str]) -> bool:
    rows = snapshot.rows("alignment", shard_id)
    return any(row["verdict"] == "unverified" and row["clip_id"] in clip_ids for row in rows)
