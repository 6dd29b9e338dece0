"""A subset's report, and its summary for people: the way from the matches to the clips."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from pointworld_assets.datasets.choice import BROKEN, NOT_IN_SPLIT, UNKNOWN, WITHHELD, Account, MissingIds
from pointworld_assets.datasets.description import Description, Provenance, Report
from pointworld_assets.datasets.quota import Quota
from pointworld_assets.datasets.request import Request
from pointworld_assets.datasets.writer import Outcome
from pointworld_assets.droid.ids import PUBLISHED_CLIP_ID, date_of, episode_in, episode_of, lab_of, parse_id
from pointworld_assets.tables.splits import overlapping_test_clips
from pointworld_assets.tables.sql import describe_gaps
from pointworld_assets.tables.sql_text import names_in
from pointworld_assets.tables.table_sets import Coverage
from pointworld_assets.training.index import SPLITS, TRAINER_SPLITS
from pointworld_assets.workspace.records import FORMAT
from pointworld_assets.workspace.text import counted, some_of

_CAUSES = {WITHHELD: "gate", BROKEN: "contract", NOT_IN_SPLIT: "split"}
_TAKEN_OUT = {
    "gate": "not confirmed by the robot's recording",
    "contract": "with faulty data",
    "split": "left out by the split file",
    "condition": "by the condition",
    "no_value": "with no value to split or balance by",
    "overlap": "sharing frames with a test or val clip (--allow-overlap keeps them)",
    "quota": "over the limit",
}
_ALWAYS_REPORTED = ("gate", "split", "condition", "quota")
_NOTHING = re.compile(r"none|[\w.]+\s*:\s*0*\.?0*", re.IGNORECASE)
"""A split that is asked to stay empty."""
_COMMONEST = 10


def build_report(
    request: Request, parts: Mapping[str, Outcome], unknown: MissingIds, whole: bool, **stated: Any
) -> Report:
    """`stated` are further keys. If it is not `whole`, other shards are still to be written."""
    labels = {clip_id: split for part in parts.values() for clip_id, split in part.facts.clips.items()}
    limit = request.quota.limit
    # A replay asks for what its recipe once matched. What the gate has refused since is no match any more.
    lacks_nothing = len(labels) == limit or request.is_replay
    shards = [_shard_report(shard_id, part, request.quota, lacks_nothing) for shard_id, part in sorted(parts.items())]
    accounts = [Account(**part.facts.about) for part in parts.values()]
    gaps = sum((Counter(account.no_value) for account in accounts), Counter(request.gaps))
    is_short = bool(whole and limit and len(labels) < limit)
    notes = [note for note in request.notes if is_short or not labels or not isinstance(note, Coverage)]
    notes += describe_gaps(gaps)
    if shares := [share for account in accounts if 0 < (share := account.share_to_pass or 0) < 1]:
        setting = "In the recipe, misfit_share:" if request.states_the_gate else "--misfit-share"
        notes.append(
            f"Misfits block {counted(len(shares), 'shard')}. {setting} {max(shares):g} lets the clips that fit "
            "through, with no second download."
        )
    if (kept := sum(account.kept_overlapping for account in accounts)) and not request.is_replay:
        cause = (
            "--allow-overlap keeps them" if request.recipe.allow_overlap else "They are kept, since the list names them"
        )
        notes.append(f"{kept} clips share frames with a test or val clip, in this folder or outside it. {cause}.")
    if is_short:
        notes.append(f"The set is short of its limit: only {len(labels)} of {limit} clips match and may be taken.")
    summed = ("found", "test_clips", "test_clips_sharing_frames_with_train", "bytes", "fetched_bytes", "seconds")
    strangers = {item["id"] for item in unknown.listed if item["reason"] == UNKNOWN}
    matched = {episode_in(entry) for entry in request.entries if "+" in entry and entry not in strangers}
    labs = _by_lab(labels, {lab_of(uuid) for uuid in matched if parse_id(uuid)} if whole else ())
    return {
        "format": FORMAT,
        **stated,
        "chosen_by": request.stated.chosen_by,
        "recipe_gave": expected.id if (expected := request.stated.expected) else None,
        "no_value": gaps,
        "notes": notes + (_warnings(labs, request) if whole and labels else []),
        "expected": sum(shard["expected"] for shard in shards) + len(unknown),
        **{name: round(sum(shard[name] for shard in shards), 3) for name in summed},
        "matched_episodes": len(matched),
        "taken_out": _taken_out(request, accounts),
        "episodes": len(uuids := set(map(episode_of, labels))),
        "days": len(set(map(date_of, uuids))),
        "labs": labs,
        "missing": unknown.listed + [item for shard in shards for item in shard["missing"]],
        "missing_unlisted": sum((Counter(shard["missing_unlisted"]) for shard in shards), Counter(unknown.unlisted)),
        "failed_shards": failed_shards(parts),
        "shards": shards,
    }


def failed_shards(parts: Mapping[str, Outcome]) -> list[str]:
    """Those that failed by a fault of their own, so that the command would succeed without them."""
    return sorted(shard_id for shard_id, part in parts.items() if part.failure and part.failure.is_own)


def describe_subset(
    request: Request,
    report: Report,
    provenance: Provenance,
    licences: Mapping[str, bytes],
) -> Description:
    facts = request.described() | {f"table {name}": edition for name, edition in report["tables"].items()}
    facts["clips"] = report["found"]
    if missing := report["expected"] - report["found"]:
        facts["missing"] = f"{missing} (report.json lists them)"
    title = "A subset of PointWorld-DROID"
    excluded = [one for one in request.stated_exclusions if PUBLISHED_CLIP_ID.fullmatch(one)]
    return Description(title, facts, provenance, licences, report, summary_lines(report), excluded)


def summary_lines(report: Report) -> list[str]:
    """The audit follows them."""
    taken_out, found = report["taken_out"], report["found"]
    seen, shards = found + sum(taken_out.values()), counted(len(report["shards"]), "shard")
    if not seen:
        return []
    matched = counted(report["matched_episodes"], "episode")
    lines = [f"Matched: {matched}, with {counted(seen, 'clip')} in the {shards} used."]
    if causes := [f"{count} {_TAKEN_OUT[cause]}" for cause, count in taken_out.items() if count]:
        lines.append(f"Taken out: {', '.join(causes)}.")
    return lines


def count_reasons(report: Report) -> str:
    counts = Counter(item["reason"] for item in report["missing"]) + Counter(report.get("missing_unlisted"))
    return ", ".join(f"{count} {reason}" for reason, count in counts.items())


def describe_missing(report: Report) -> str:
    return f"Some ids are missing ({count_reasons(report)}). The report lists them."


def describe_balance(column: str, counts: Mapping[str, int]) -> list[str]:
    most = max(counts.values(), default=0)
    short = [f"{value} ({count})" for value, count in sorted(counts.items()) if value and count < most - 1]
    return (
        [f"Some values of {column} have too few clips, so the others fill up: {some_of(short, 13)}."] if short else []
    )


def commonest_instructions(request: Request, instructions: Mapping[str, list[str]]) -> dict[str, list[tuple[str, int]]]:
    """How many matching episodes have each instruction, and each word that a pattern such as `%clos%` finds."""
    stems = re.findall(r"%([^\W_]+)%", request.recipe.sql.lower())
    texts, words = Counter[str](), Counter[str]()
    for uuid in dict.fromkeys(map(episode_in, request.entries)):
        said = dict.fromkeys(text.lower().rstrip(".") for text in instructions.get(uuid.lower(), ()))
        texts.update(said.keys())
        words.update(sorted({w for text in said for stem in stems for w in re.findall(rf"\w*{stem}\w*", text)}))
    return {"instructions": texts.most_common(_COMMONEST), "words": words.most_common(_COMMONEST)}


def _shard_report(shard_id: str, part: Outcome, quota: Quota, lacks_nothing: bool) -> Report:
    """Where a limit or a cap is met, other clips have replaced those that could not be taken, which are not missing."""
    facts, labels = Account(**part.facts.about), part.facts.clips
    replaced = lacks_nothing or len(labels) == quota.per_shard
    full = {uuid for uuid, count in Counter(map(episode_of, labels)).items() if count == quota.per_episode}
    missing = [
        item
        for item in facts.missing
        if item["reason"] not in _CAUSES or not (replaced or episode_in(item["id"]) in full)
    ]
    unlisted = {reason: count for reason, count in facts.unlisted.items() if not (replaced and reason in _CAUSES)}
    return {
        "shard_id": shard_id,
        "skipped": part.skipped,
        "expected": len(labels) + len(missing) + sum(unlisted.values()),
        "found": len(labels),
        "test_clips": sum(label == "test" for label in labels.values()),
        "test_clips_sharing_frames_with_train": overlapping_test_clips(labels),
        "missing": missing,
        "missing_unlisted": unlisted,
        "bytes": part.size,
        "seconds": round(part.seconds, 3),
        "fetched_bytes": part.fetched_bytes,
        **facts.model_dump(include={"revision", "passed_over", "no_value", "share_to_pass"}),
    }


def _taken_out(request: Request, accounts: Iterable[Account]) -> dict[str, int]:
    counts = request.taken_out.copy()
    for facts in accounts:
        reasons = Counter(item["reason"] for item in facts.missing) + Counter(facts.unlisted)
        counts.update({_CAUSES[reason]: count for reason, count in reasons.items() if reason in _CAUSES})
        counts.update(condition=facts.passed_over, quota=facts.over_quota)
        counts.update(overlap=facts.overlapping, no_value=facts.lacking_value)
    return {cause: counts[cause] for cause in _TAKEN_OUT if counts[cause] or cause in _ALWAYS_REPORTED}


def _by_lab(labels: Mapping[str, str], expected: Iterable[str]) -> dict[str, dict[str, int]]:
    counts = Counter((lab_of(clip_id), split) for clip_id, split in labels.items())
    splits = SPLITS if "val" in labels.values() else TRAINER_SPLITS
    return {lab: {split: counts[lab, split] for split in splits} for lab in sorted({*expected, *map(lab_of, labels)})}


def _warnings(labs: Mapping[str, Mapping[str, int]], request: Request) -> list[str]:
    empty = [lab for lab, counts in labs.items() if not any(counts.values())]
    notes = [f"Warning: the set has no clip from {some_of(empty, 13)}, which had matches."] if empty else []
    lacking = (split for split in _splits_asked_for(request) if not any(c.get(split) for c in labs.values()))
    return notes + [f"Warning: the set has no {split} clip." for split in lacking]


def _splits_asked_for(request: Request) -> list[str]:
    """Empty if the request picks its clips by their split, or one by one."""
    recipe = request.recipe
    if "split" in names_in(" ".join(recipe.where)) or request.is_replay:
        return []
    by_default = None if recipe.listed and all(map(PUBLISHED_CLIP_ID.fullmatch, request.entries)) else recipe.split
    specs = {"val": recipe.val, "test": recipe.test or by_default}
    asked = [split for split, spec in specs.items() if spec and not _NOTHING.fullmatch(str(spec).strip())]
    return ["train", *asked] if asked else []
