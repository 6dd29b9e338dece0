"""A subset's report, and its summary for people: the way from matches to clips, and the labs by split."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from pointworld_assets.datasets.choice import BROKEN, NOT_IN_SPLIT, UNKNOWN, WITHHELD, Account, MissingIds
from pointworld_assets.datasets.description import Description, Provenance, Report
from pointworld_assets.datasets.quota import Quota
from pointworld_assets.datasets.recipe import Request
from pointworld_assets.datasets.writer import Outcome
from pointworld_assets.droid.ids import date_of, episode_in, episode_of, lab_of, parse_id
from pointworld_assets.tables.splits import overlapping_test_clips
from pointworld_assets.tables.sql import describe_gaps
from pointworld_assets.tables.table_sets import Coverage
from pointworld_assets.training.index import SPLITS
from pointworld_assets.workspace.records import FORMAT
from pointworld_assets.workspace.text import counted, some_of

_CAUSES = {WITHHELD: "gate", BROKEN: "contract", NOT_IN_SPLIT: "split"}
_COMMONEST = 10


def build_report(
    request: Request, parts: Mapping[str, Outcome], unknown: MissingIds, whole: bool, **stated: Any
) -> Report:
    """`stated` are further keys. If it is not `whole`, other shards are still to be written."""
    labels = {clip_id: split for part in parts.values() for clip_id, split in part.facts.clips.items()}
    limit = request.quota.limit
    shards = [
        _shard_report(shard_id, part, request.quota, len(labels) == limit) for shard_id, part in sorted(parts.items())
    ]
    accounts = [Account(**part.facts.about) for part in parts.values()]
    gaps = sum((Counter(account.no_value) for account in accounts), Counter(request.gaps))
    is_short = bool(whole and limit and len(labels) < limit)
    notes = [note for note in request.notes if is_short or not labels or not isinstance(note, Coverage)]
    notes += describe_gaps(gaps)
    if shares := [share for account in accounts if 0 < (share := account.share_to_pass or 0) < 1]:
        notes.append(
            f"Misfits block {counted(len(shares), 'shard')}. --misfit-share {max(shares):g} lets the clips that fit "
            "through, with no download as long as they wait in retired/."
        )
    if is_short:
        notes.append(f"The set is short of its limit: only {len(labels)} of {limit} clips match and may be taken.")
    summed = ("found", "test_clips", "test_clips_sharing_frames_with_train", "bytes", "fetched_bytes", "seconds")
    strangers = {item["id"] for item in unknown.listed if item["reason"] == UNKNOWN}
    matched = {episode_in(entry) for entry in request.entries if "+" in entry and entry not in strangers}
    labs = _by_lab(labels, {lab_of(uuid) for uuid in matched if parse_id(uuid)} if whole else ())
    return {
        "format": FORMAT,
        **stated,
        "chosen_by": request.chosen_by,
        "no_value": gaps,
        "notes": notes + (_warnings(labs) if whole and labels else []),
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
    facts["clips"] = f"{report['found']}, of which {report['test_clips']} are test clips"
    facts["missing"] = f"{report['expected'] - report['found']} (report.json lists them)"
    title = "A subset of PointWorld-DROID"
    return Description(title, facts, provenance, licences, report, summary_lines(report))


def summary_lines(report: Report) -> list[str]:
    taken_out, labs, found = report["taken_out"], report["labs"], report["found"]
    seen, width = found + sum(taken_out.values()), max(map(len, ["lab", *labs]))
    filled, shards = sum(any(splits.values()) for splits in labs.values()), counted(len(report["shards"]), "shard")
    matched = counted(report["matched_episodes"], "episode")
    variety = f"{counted(filled, 'lab')}, {counted(report['days'], 'day')} and {counted(report['episodes'], 'episode')}"
    return [
        f"Matched: {matched}, with {counted(seen, 'clip')} in the {shards} used.",
        "Taken out: " + ", ".join(f"{count} by the {cause}" for cause, count in taken_out.items()) + ".",
        f"That leaves {counted(found, 'clip')} from {variety}.",
        *(
            f"  {lab:{width}}  {counts['train']:>7}  {counts['test']:>7}"
            for lab, counts in [("lab", dict(zip(SPLITS, SPLITS, strict=True))), *labs.items()]
        ),
    ]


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
    stems = re.findall(r"%([^\W_]+)%", request.sql.lower())
    texts, words = Counter[str](), Counter[str]()
    for uuid in dict.fromkeys(map(episode_in, request.entries)):
        said = dict.fromkeys(text.lower().rstrip(".") for text in instructions.get(uuid.lower(), ()))
        texts.update(said.keys())
        words.update(sorted({w for text in said for stem in stems for w in re.findall(rf"\w*{stem}\w*", text)}))
    return {"instructions": texts.most_common(_COMMONEST), "words": words.most_common(_COMMONEST)}


def _shard_report(shard_id: str, part: Outcome, quota: Quota, limit_is_met: bool) -> Report:
    """Where a limit or a cap is met, other clips have replaced those that could not be taken, which are not missing."""
    facts, labels = Account(**part.facts.about), part.facts.clips
    replaced = limit_is_met or len(labels) == quota.per_shard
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
    counts = Counter(dict.fromkeys(("gate", "split", "condition", "quota"), 0))
    counts.update(request.taken_out)
    for facts in accounts:
        reasons = Counter(item["reason"] for item in facts.missing) + Counter(facts.unlisted)
        counts.update({_CAUSES[reason]: count for reason, count in reasons.items() if reason in _CAUSES})
        counts.update(condition=facts.passed_over, quota=facts.over_quota)
    return dict(counts)


def _by_lab(labels: Mapping[str, str], expected: Iterable[str]) -> dict[str, dict[str, int]]:
    counts = Counter((lab_of(clip_id), split) for clip_id, split in labels.items())
    return {lab: {split: counts[lab, split] for split in SPLITS} for lab in sorted({*expected, *map(lab_of, labels)})}


def _warnings(labs: Mapping[str, Mapping[str, int]]) -> list[str]:
    empty = [lab for lab, counts in labs.items() if not any(counts.values())]
    notes = [f"Warning: the set has no clip from {some_of(empty, 13)}, which had matches."] if empty else []
    return notes + [f"Warning: the set has no {s} clip." for s in SPLITS if not any(c[s] for c in labs.values())]
