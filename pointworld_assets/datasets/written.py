"""What a subset's or a mixture's folder holds now, and what the UI shows of that."""

import json
from typing import Any, NamedTuple

from pointworld_assets.datasets.audit import describe_doubts, describe_sharing
from pointworld_assets.datasets.choice import FAILED
from pointworld_assets.datasets.description import recipe_in_words
from pointworld_assets.datasets.report import count_reasons
from pointworld_assets.engine.step import Check, Finding, Rows, Shown, warning
from pointworld_assets.training.index import TRAINER_SPLITS
from pointworld_assets.training.opening import REPORT_FILE
from pointworld_assets.upgrade import upgraded_report
from pointworld_assets.workspace.files import digest_bytes
from pointworld_assets.workspace.home import Store
from pointworld_assets.workspace.text import counted, for_terminal, format_bytes


class FolderState(NamedTuple):
    problem: str | None
    """Why the folder is not whole."""
    report: dict[str, Any]
    version: str = ""


def read_folder(store: Store) -> FolderState:
    if not store.bookkeeping.is_dir():
        return FolderState(f"{store.root} does not exist", {})
    for receipt in store.all_receipts():
        if damage := store.why_unsound(receipt):
            return FolderState(damage, {})
    try:
        content = (store.root / REPORT_FILE).read_bytes()
        report = json.loads(content)
    except (OSError, ValueError):
        return FolderState("it was interrupted, or the gate has refused some of its clips", {})
    problem = failure_in(report)
    if not problem and report.get("found") == 0:
        problem = f"none of its {report['expected']} ids was found ({count_reasons(report)})"
    return FolderState(problem, report, digest_bytes(content))


def failure_in(report: dict[str, Any]) -> str | None:
    return next((item["detail"] for item in report.get("missing", ()) if item["reason"] == FAILED), None)


def show_subset(report: dict[str, Any]) -> Shown:
    revisions = {shard.get("revision") or report["revision"] for shard in report["shards"] if shard["found"]}
    labs = report.get("labs", {})
    splits = next(iter(labs.values()), TRAINER_SPLITS)
    return {
        **_show_dataset(report),
        "revision": ", ".join(sorted(revisions)),
        "expected": report["expected"],
        "found": report["found"],
        "size": format_bytes(report["bytes"]),
        "labs": Rows(["lab", *splits], ([lab, *counts.values()] for lab, counts in labs.items())),
        "notes": " ".join(report.get("notes", ())) or "none",
        "missing": Rows(["id", "reason", "detail"], (item.values() for item in report["missing"])),
        "shards": Rows(["shard", "clips"], ([shard["shard_id"], shard["found"]] for shard in report["shards"])),
    }


def show_mixture(report: dict[str, Any]) -> Shown:
    names = ["source", "asked", "achieved", "written", "unread"]
    shares = Rows(names, ([source[name] for name in names] for source in report["sources"]))
    return {
        **_show_dataset(report),
        "written": report["written"],
        "stopped": report.get("stopped"),
        "shares": shares,
        "notes": " ".join(report.get("notes", ())) or "none",
    }


def _show_dataset(report: dict[str, Any]) -> Shown:
    recipe = recipe_in_words(upgraded_report(report)["origin"])
    shown: Shown = {"id": report.get("id")} | {f"recipe: {name}": for_terminal(text) for name, text in recipe.items()}
    if audit := report.get("audit"):
        for split, counts in audit["splits"].items():
            held = (counted(count, name.removesuffix("s")) for name, count in counts.items() if count)
            shown[f"audit: {split}"] = ", ".join(held)
        if sentences := [*describe_sharing(audit), *describe_doubts(audit)]:
            shown["audit"] = " ".join(sentences)
    return shown


COMPLETE = Check("subset_is_complete", "Warns of ids that the subset asks for and lacks.")


def subset_finding(report: dict[str, Any]) -> Finding:
    examples = ([item["id"], item["detail"] or item["reason"]] for item in report["missing"])
    meaning = f"of {report['expected']} ids are missing ({count_reasons(report)})"
    return warning(COMPLETE, report["expected"] - report["found"], meaning, examples)
