"""What a subset's or a mixture's folder holds now."""

import json
from collections import Counter
from typing import Any, NamedTuple

from pointworld_assets.curation.choice import FAILED
from pointworld_assets.engine.display import Check, Finding, Rows, Shown, warning
from pointworld_assets.workspace.digests import digest_bytes
from pointworld_assets.workspace.store import Store
from pointworld_assets.workspace.text import format_bytes


class Written(NamedTuple):
    problem: str | None
    """Why the folder is not whole."""
    report: dict[str, Any]
    version: str = ""


def read_folder(store: Store) -> Written:
    if not store.bookkeeping.is_dir():
        return Written(f"{store.root} does not exist", {})
    receipts = [store.receipt(scope, step) for scope in store.scopes() for step in store.steps(scope)]
    for receipt in receipts:
        if harm := store.why_outdated(receipt, receipt.inputs) if receipt else "a receipt is damaged":
            return Written(harm, {})
    try:
        content = (store.root / "report.json").read_bytes()
        report = json.loads(content)
    except (OSError, ValueError):
        return Written("it was interrupted, or the gate has refused some of its clips", {})
    lacking = report.get("missing", ())
    problem = next((item["detail"] for item in lacking if item["reason"] == FAILED), None)
    if not problem and report.get("found") == 0:
        problem = f"none of its {report['expected']} ids was found ({count_reasons(report)})"
    return Written(problem, report, digest_bytes(content))


def count_reasons(report: dict[str, Any]) -> str:
    counts = Counter(item["reason"] for item in report["missing"]) + Counter(report.get("missing_unlisted"))
    return ", ".join(f"{count} {reason}" for reason, count in counts.items())


def show_subset(report: dict[str, Any]) -> Shown:
    revisions = {shard.get("revision") or report["revision"] for shard in report["shards"] if shard["found"]}
    return {
        "revision": ", ".join(sorted(revisions)),
        "expected": report["expected"],
        "found": report["found"],
        "size": format_bytes(report["bytes"]),
        "notes": " ".join(report.get("notes", ())) or "none",
        "missing": Rows(["id", "reason", "detail"], (item.values() for item in report["missing"])),
        "shards": Rows(["shard", "clips"], ([shard["shard_id"], shard["found"]] for shard in report["shards"])),
    }


def show_mixture(report: dict[str, Any]) -> Shown:
    names = ["source", "asked", "achieved", "written", "unread"]
    shares = Rows(names, ([source[name] for name in names] for source in report["sources"]))
    return {name: report[name] for name in ("written", "seed", "stopped")} | {
        "shares": shares,
        "notes": " ".join(report.get("notes", ())) or "none",
    }


COMPLETE = Check("subset_is_complete", "Warns of ids that the subset asks for and lacks.")


def subset_finding(report: dict[str, Any]) -> Finding:
    examples = ([item["id"], item["detail"] or item["reason"]] for item in report["missing"])
    meaning = f"of {report['expected']} ids are missing ({count_reasons(report)})"
    return warning(COMPLETE, report["expected"] - report["found"], meaning, examples)
