"""A dataset's audit: what each split holds, and what any two of them share."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import combinations
from typing import Any

from pointworld_assets.tables.schemas import Row
from pointworld_assets.tables.splits import sharing_frames
from pointworld_assets.training.index import SPLITS
from pointworld_assets.workspace.text import counted

Audit = dict[str, Any]
_COLUMNS = {"clips": "clip_id", "episodes": "episode_uuid", "scenes": "scene_id", "labs": "lab"}
_GROUPS = ("episodes", "scenes", "labs")


def distinct(rows: Collection[Row]) -> dict[str, set[str]]:
    """Their clips, episodes, scenes and labs."""
    return {name: {row[column] for row in rows if row.get(column)} for name, column in _COLUMNS.items()}


def audit(rows: Collection[Row], excluded: Iterable[str] = ()) -> Audit:
    """`excluded` are the clips that the recipe leaves out by their ids. A split that has no clip is not listed."""
    by_split = {split: own for split in SPLITS if (own := [row for row in rows if row["split"] == split])}
    held = {split: distinct(own) for split, own in by_split.items()}
    shared = [
        {
            "splits": [first, second],
            "clips_sharing_frames": len(sharing_frames(held[second]["clips"], held[first]["clips"])),
        }
        | {name: len(held[first][name] & held[second][name]) for name in _GROUPS}
        for first, second in combinations(held, 2)
    ]
    by_lab = Counter((row["lab"], row["split"]) for row in rows)
    return {
        "splits": {split: {name: len(values) for name, values in own.items()} for split, own in held.items()},
        "shared": shared,
        "labs": {lab: {split: by_lab[lab, split] for split in held} for lab in sorted({lab for lab, _ in by_lab})},
        "clips_without_scene": sum(not row.get("scene_id") for row in rows),
        "clips_sharing_frames_with_excluded": len(sharing_frames((row["clip_id"] for row in rows), excluded)),
        "clips_whose_calibration_disagrees": sum(row.get("calibration_agrees") is False for row in rows),
    }


def audit_lines(found: Audit | None) -> list[str]:
    if not found or not found["splits"]:
        return []
    splits, names = found["splits"], _counted_columns(found)
    lines = table_lines(
        ["split", *names], {split: [counts[name] for name in names] for split, counts in splits.items()}
    )
    lines += describe_sharing(found)
    if len(found["labs"]) > 1:
        lines += table_lines(["lab", *splits], {lab: list(counts.values()) for lab, counts in found["labs"].items()})
    return lines + describe_doubts(found)


def describe_sharing(found: Audit) -> list[str]:
    groups = [name for name in _GROUPS if name in _counted_columns(found)]
    if len(found["splits"]) > 2 and not any(pair[name] for pair in found["shared"] for name in groups):
        return [f"No two splits share a {_listed(['frame', *(name.removesuffix('s') for name in groups)], 'or')}."]
    return [_describe_shared(pair, groups) for pair in found["shared"]]


def describe_doubts(found: Audit) -> list[str]:
    doubts = {
        "Clips whose scene is not known": found["clips_without_scene"] if "scenes" in _counted_columns(found) else 0,
        "Clips that share frames with an excluded clip": found["clips_sharing_frames_with_excluded"],
        "Clips whose camera calibration disagrees with their data": found["clips_whose_calibration_disagrees"],
    }
    return [f"{what}: {count}." for what, count in doubts.items() if count]


def _counted_columns(found: Audit) -> list[str]:
    return [name for name in _COLUMNS if any(counts[name] for counts in found["splits"].values())]


def table_lines(header: Sequence[str], rows: Mapping[str, Sequence[int]]) -> list[str]:
    """A dash stands for none."""
    width = max(map(len, [header[0], *rows]))
    cells = [header, *([name, *(str(count or "-") for count in counts)] for name, counts in rows.items())]
    return [f"  {name:{width}}" + "".join(f"{cell:>10}" for cell in others) for name, *others in cells]


def _describe_shared(pair: Mapping[str, Any], groups: list[str]) -> str:
    first, second = pair["splits"]
    shared = [counted(pair[name], name.removesuffix("s")) for name in groups if pair[name]]
    apart = [name.removesuffix("s") for name in groups if not pair[name]]
    if count := pair["clips_sharing_frames"]:
        return f"{first} and {second} share frames in {counted(count, f'{second} clip')}, and {_listed(shared, 'and')}."
    sentence = f"{first} and {second} share no {_listed(['frame', *apart], 'or')}"
    return f"{sentence}, but {_listed(shared, 'and')}." if shared else f"{sentence}."


def _listed(words: list[str], last: str) -> str:
    return f"{', '.join(words[:-1])} {last} {words[-1]}" if words[1:] else words[0]
