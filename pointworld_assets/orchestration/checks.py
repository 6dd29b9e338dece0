"""The asset checks: their declarations, and their results from a receipt's facts."""

from typing import Any

import dagster as dg

from pointworld_assets.orchestration.metadata import markdown_table
from pointworld_assets.pipeline.project import Project

GATE = "stride_fits"
CHECKS = {
    "alignment": {
        GATE: "Each clip's joints equal the robot's recording at the episode's measured stride. Blocks the shard.",
        "trajectories_found": "Warns of clips that could not be compared with a recording.",
    },
    "clips": {
        "clips_meet_contract": "Fields, shapes, types, finite values and a JPEG that decodes. Others are not usable.",
        "calibration_agrees": "The flows file agrees with the cameras file, and frame 0 with its depth image.",
    },
}


def check_results(project: Project, asset: str, facts: dict[str, Any]) -> list[dg.AssetCheckResult]:
    if asset == "alignment":
        return _alignment_results(facts, project.trajectories.disabled)
    if asset == "clips":
        return [
            _warning("clips_meet_contract", facts["contract"], "clips break the contract and are not exported"),
            _warning("calibration_agrees", facts["calibration"], "cameras disagree with their calibration"),
        ]
    return []


def _alignment_results(facts: dict[str, Any], unchecked: bool) -> list[dg.AssetCheckResult]:
    verdicts = facts["verdicts"]
    strides = ", ".join(f"{stride} in {count} episodes" for stride, count in facts["strides"].items())
    skipped = "TRAJECTORIES is none: no clip was checked, and all are exported."
    gate = dg.AssetCheckResult(
        check_name=GATE,
        passed=not facts["blocked"],
        description=f"Blocked: {facts['blocked']}." if facts["blocked"] else skipped if unchecked else "Passed.",
        metadata={
            "strides measured": strides or "none",
            **verdicts,
            "worst clips": markdown_table(["clip", "verdict", "reason"], facts["worst"]),
        },
    )
    unverified = {
        "count": verdicts["unverified"],
        "worst": [[name, "missing or unreadable"] for name in facts["unread"]],
    }
    meaning = f"clips are unverified. {skipped}" if unchecked else "clips are unverified"
    return [_warning("trajectories_found", unverified, meaning), gate]


def _warning(name: str, found: dict[str, Any], meaning: str) -> dg.AssetCheckResult:
    return dg.AssetCheckResult(
        check_name=name,
        passed=not found["count"],
        severity=dg.AssetCheckSeverity.WARN,
        description=f"{found['count']} {meaning}" if found["count"] else "Passed.",
        metadata={"count": found["count"], "examples": markdown_table(["what", "why"], found["worst"])},
    )
