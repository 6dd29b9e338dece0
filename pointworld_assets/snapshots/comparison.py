"""Two versions of a dataset side by side, each a snapshot or a folder: their recipes, their make-up and their clips."""

from collections import Counter
from pathlib import Path
from typing import NamedTuple

from pointworld_assets.clips.snapshot_store import Snapshot, list_versions, open_snapshot
from pointworld_assets.datasets.audit import distinct, table_lines
from pointworld_assets.datasets.description import public_settings, recipe_in_words
from pointworld_assets.datasets.reader import FolderReader
from pointworld_assets.droid.ids import clip_order
from pointworld_assets.engine.access import bare_row
from pointworld_assets.engine.project import Project
from pointworld_assets.snapshots.contents import chosen_by
from pointworld_assets.snapshots.diff import Diff, diff_snapshots
from pointworld_assets.tables.schemas import Row
from pointworld_assets.training.index import SPLITS
from pointworld_assets.transfer.buckets import place_at
from pointworld_assets.workspace.settings import scheme_of
from pointworld_assets.workspace.text import counted

_MOST_LISTED = 5
"""Of the clips that were added, of those that were removed, and of those that changed."""
_MOST_LISTED_OF_SNAPSHOTS = 30


class Side(NamedTuple):
    recipe: dict[str, object]
    rows: dict[str, Row]
    """Of the clips that it has for training, by id."""
    snapshot: Snapshot | None = None


def open_side(project: Project, name: str) -> Side:
    """A snapshot comes before a folder of the same name, which is then `./NAME`."""
    is_snapshot = any(version.name == name for version in list_versions(project.home)[0])
    if not is_snapshot and (scheme_of(name) or Path(name).is_dir()):
        folder = FolderReader(place_at(name), project, leaves_out_refused=True)
        rows = {one: row | {"clip_digest": folder.held_digest(one)} for one, row in folder.rows.items()}
        revision, settings, _ = folder.provenance
        return Side({**recipe_in_words(folder.report["origin"]), "revision": revision, **settings}, rows)
    snapshot = open_snapshot(project.home, name)
    version, known = snapshot.version, {row["clip_id"]: row for row in snapshot.all_rows("clips")}
    rows = {one: bare_row(None, one) | known.get(one, {}) | row for one, row in snapshot.contents().items()}
    return Side(
        {**chosen_by(version), "revision": version.revision, **public_settings(version.settings)}, rows, snapshot
    )


def compare(old: Side, new: Side) -> Diff:
    """Only snapshots have all the tables. With a folder, a clip has changed if its split or its bytes have."""
    if old.snapshot and new.snapshot:
        return diff_snapshots(old.snapshot, new.snapshot)
    changed = {}
    for clip_id in sorted(old.rows.keys() & new.rows.keys(), key=clip_order):
        was, now = old.rows[clip_id], new.rows[clip_id]
        digests = {was["clip_digest"], now["clip_digest"]} - {None}
        differences = {"clips.split": was["split"] != now["split"], "arrays": len(digests) > 1}
        if names := [name for name, differs in differences.items() if differs]:
            changed[clip_id] = names
    return Diff(
        added=sorted(new.rows.keys() - old.rows.keys(), key=clip_order),
        removed=sorted(old.rows.keys() - new.rows.keys(), key=clip_order),
        changed=changed,
    )


def describe_comparison(old: Side, new: Side, found: Diff) -> list[str]:
    lines = _recipe_lines(old, new)
    moves = Counter((old.rows[one]["split"], row["split"]) for one, row in new.rows.items() if one in old.rows)
    moved = [f"{counted(n, 'clip')} moved from {was} to {now}." for (was, now), n in moves.items() if was != now]
    if moved or old.rows.keys() != new.rows.keys():
        lines += _count_lines(old, new)
        lines += moved or (["No clip moved to another split."] if moves else [])
    most = _MOST_LISTED_OF_SNAPSHOTS if old.snapshot and new.snapshot else _MOST_LISTED
    for listed in (
        [f"+ {clip_id}" for clip_id in found.added],
        [f"- {clip_id}" for clip_id in found.removed],
        [f"~ {clip_id}: {', '.join(names)}" for clip_id, names in found.changed.items()],
    ):
        lines += listed[:most]
        if rest := len(listed[most:]):
            lines.append(f"  and {rest} more, which --json lists")
    return [*lines, f"{len(found.added)} added, {len(found.removed)} removed, {len(found.changed)} changed"]


def _recipe_lines(old: Side, new: Side) -> list[str]:
    def shown(value: object) -> str:
        return "not given" if value is None else " ".join(str(value).split())

    values = {key: (shown(old.recipe.get(key)), shown(new.recipe.get(key))) for key in old.recipe | new.recipe}
    changes = [f"  {key}: {was} -> {now}" for key, (was, now) in values.items() if was != now]
    return ["The recipe changed:", *changes] if changes else []


def _count_lines(old: Side, new: Side) -> list[str]:
    before, after = (distinct(side.rows.values()) for side in (old, new))
    counts = {name: [len(before[name]), len(after[name])] for name in ("labs", "scenes", "episodes", "clips")}
    for split in SPLITS:
        counts[f"{split} clips"] = [sum(row["split"] == split for row in side.rows.values()) for side in (old, new)]
    lines = table_lines(["", "before", "after"], {name: pair for name, pair in counts.items() if any(pair)})
    for word, labs in {"New": after["labs"] - before["labs"], "Lost": before["labs"] - after["labs"]}.items():
        lines += [f"{word} labs: {', '.join(sorted(labs))}."] if labs else []
    return lines
