"""Marks the folders that hold clips which the gate has refused, so that every reader refuses them."""

from contextlib import suppress
from pathlib import Path

from pointworld_assets.clips.folder import KINDS, Folder, clips_in
from pointworld_assets.clips.known_folders import known_folders
from pointworld_assets.clips.places import FlowsFile
from pointworld_assets.clips.verdict import Verdict
from pointworld_assets.droid.manifest import ShardEntry
from pointworld_assets.training.opening import REFUSED_MARK, WHOLE, RefusedMark
from pointworld_assets.transfer.buckets import BucketPath
from pointworld_assets.workspace.errors import PointWorldError
from pointworld_assets.workspace.files import write_atomic


def mark_folders(verdict: Verdict) -> None:
    """All that the home knows and can reach. `status` names the others."""
    for folder in known_folders(verdict.shard.home, *KINDS):
        with suppress(PointWorldError, OSError):
            update_mark(folder, verdict)


def update_mark(folder: Folder, verdict: Verdict) -> None:
    """A clip stays marked until the folder has let it go, or this verdict has cleared it."""
    name = REFUSED_MARK + verdict.shard.id
    path = folder.root / name  # For a folder in a bucket, this is in its mirror.
    if not folder.receipts.is_dir() or not (verdict.refuses_some or path.exists()):
        return
    with folder.lock(folder.part_of(verdict.shard.id)):
        held, earlier = _judged_clips(folder, verdict.shard.entry), RefusedMark.load_if_sound(path)
        marked = earlier.clips.items() & held.items() if earlier else set()
        clips = {clip_id: digest for clip_id, digest in sorted(marked) if not verdict.clears(clip_id, digest)}
        clips |= {clip_id: held[clip_id] for clip_id in verdict.refused(held)}
        command = folder.command or (earlier.arguments if earlier else None)
        mark = RefusedMark(clips=clips, arguments=command) if clips else None
        if mark != earlier or (not mark and path.exists()):
            _save(folder, path, mark, verdict)


def _judged_clips(folder: Folder, entry: ShardEntry) -> dict[str, str | None]:
    """The clips that the gate has a say on, in the part that holds this shard's."""
    part = folder.part_of(entry.shard_id)
    if receipt := folder.part(part):
        return {} if receipt.facts.get("with_misfits") else clips_in(receipt)
    flows = [FlowsFile(folder.root / name) for name in folder.unlisted_flows(part, entry.episodes)]
    return {clip_id: None for file in (*folder.live_files(part), *flows) for clip_id in file.clip_ids()}


def _save(folder: Folder, path: Path, mark: RefusedMark | None, verdict: Verdict) -> None:
    if folder.uploads:
        bucket = BucketPath.parse(folder.address, verdict.shard.home.settings)
        if mark:
            (bucket / path.name).write(mark.to_bytes())
            (bucket / WHOLE).delete()  # A reader that finds this looks no further.
        else:
            (bucket / path.name).delete()
    if mark:
        write_atomic(path, mark.to_bytes())
    else:
        path.unlink(missing_ok=True)
