"""The `alignment` step: the gate."""

from pointworld_assets.clips.stored import GATE, SCAN
from pointworld_assets.clips.verdict import off_stride_among
from pointworld_assets.droid.judging import Alignment, GateFacts, align, allows_export, trajectory_names
from pointworld_assets.engine.budget import bytes_to_add
from pointworld_assets.engine.shard import Shard
from pointworld_assets.engine.step import Asset, Check, Finding, Job, Rows, Shown, Step, StepResult, warning
from pointworld_assets.tables.schemas import TABLES
from pointworld_assets.workspace.files import Outputs, digest_value
from pointworld_assets.workspace.home import Inputs, Receipt

_STRIDE_FITS = Check(
    "stride_fits",
    "Each clip's joints equal the robot's recording at the episode's measured stride. Blocks the shard.",
    blocking=True,
)
_FOUND = Check("trajectories_found", "Warns of clips that could not be compared with a recording.")
_WHOLE = Check("video_is_whole", "Warns of clips that are off the stride because a camera lost frames.")
_DROPPED = "clips are off the stride since a camera lost frames, and are left out"
_UNCHECKED = "TRAJECTORIES is none: no clip was checked, and all are exported."


class AlignmentStep(Step[GateFacts]):
    name = GATE
    facts = GateFacts
    reads = (SCAN,)
    asset = Asset(
        "The trajectory row of each clip frame. A shard that fails `stride_fits` yields nothing downstream.",
        "verified",
        "parquet",
        TABLES["alignment"],
    )
    checks = (_STRIDE_FITS, _FOUND, _WHOLE)

    def inputs(self, shard: Shard) -> Inputs:
        return {
            "scan": shard.receipts[SCAN].version,
            "TRAJECTORIES": shard.project.trajectories.identity,
            "MAX_STRIDE": shard.settings.max_stride,
            "MISFIT_SHARE": shard.settings.misfit_share,
        }

    def build(self, job: Job) -> StepResult[GateFacts]:
        shard, trajectories = job.shard, job.shard.project.trajectories
        trajectories.validate()
        if job.afresh:  # The cache is about to change under the old verdict.
            shard.home.void(shard.id, self.name, "its recheck did not finish")
        trajectories.fetch(shard.id, sorted(set(trajectory_names(trajectories, shard.scan).values())), job.afresh)
        rows, facts = judge(shard)
        trajectories.forget(facts.unread)
        shard.verdict.remember(rows, facts)
        job.stage_table("alignment", rows)
        version = _version(shard, job.staging.outputs, facts.blocked)
        for name, seen in facts.trajectories.items() if trajectories.remote else ():
            if seen and name not in facts.unread:
                job.staging.outputs[trajectories.cache_name(name)] = (seen.size, seen.digest)
        refused = {
            row["clip_id"] for row in rows if facts.doubts_all or not allows_export(row["verdict"], shard.settings)
        }
        # Recordings stay cached, or a return to the earlier setting would fetch them anew.
        cached = shard.verdict.receipt.outputs if shard.verdict.receipt else ()
        return StepResult(facts, version, refused, blocks=bool(facts.blocked), kept_outputs=cached)

    def bytes_to_write(self, shard: Shard) -> int:
        """Only recordings that it must download make a verdict wait for room."""
        return bytes_to_add(shard) if shard.recording_bytes else 0

    def count_new_misfits(self, shard: Shard) -> int:
        """By the recordings that are on disk now."""
        known, found = shard.verdict.off_stride, off_stride_among(judge(shard).rows)
        return sum(one not in known or known[one].verdict not in ("misfit", now.verdict) for one, now in found.items())

    def findings(self, shard: Shard) -> list[Finding]:
        facts, unchecked = self.facts_of(shard), shard.project.trajectories.disabled
        strides = ", ".join(f"{stride} in {count} episodes" for stride, count in facts.strides.items())
        description = (
            f"Blocked: {facts.blocked}. {shard.verdict.way_out}"
            if facts.blocked
            else _UNCHECKED
            if unchecked
            else "Passed."
        )
        shown: Shown = {
            "strides measured": strides or "none",
            **facts.verdicts,
            "worst clips": Rows(["clip", "verdict", "reason"], facts.worst),
        }
        unread = ([name, "missing or unreadable"] for name in facts.unread)
        meaning = "clips are unverified" + (f". {_UNCHECKED}" if unchecked else "")
        dropped = ([one, why.reason] for one, why in shard.verdict.off_stride.items() if why.verdict != "misfit")
        return [
            warning(_FOUND, facts.verdicts["unverified"], meaning, unread),
            warning(_WHOLE, facts.verdicts["dropped_frames"], _DROPPED, dropped),
            Finding(_STRIDE_FITS, not facts.blocked, description, shown),
        ]

    def notes(self, shard: Shard) -> dict[str, int]:
        counts = {} if shard.verdict.blocked or not shard.verdict.facts else shard.verdict.facts.verdicts
        fate = (
            "exported as they are"
            if allows_export("unverified", shard.settings)
            else "left out (--allow-unverified true exports them)"
        )
        return {
            f"clips have no readable trajectory, so are unverified and {fate}": counts.get("unverified", 0),
            "clips misfit and are left out (see the table `alignment`)": counts.get("misfit", 0),
            f"{_DROPPED} (see the table `alignment`)": counts.get("dropped_frames", 0),
        }

    def why_changed(self, shard: Shard, receipt: Receipt) -> str | None:
        assert shard.verdict.facts
        replaced = shard.project.trajectories.first_replaced(shard.verdict.facts.trajectories)
        return shard.home.why_lost(receipt) or (replaced and f"the trajectory {replaced} changed")


def _version(shard: Shard, table: Outputs, blocked: str | None) -> str:
    """An unchanged verdict keeps its version, also after an upgrade has rewritten its table."""
    earlier = shard.verdict.receipt
    if earlier and table.items() <= earlier.outputs.items() and shard.verdict.blocked == blocked:
        return earlier.version
    return digest_value([table, blocked])


def judge(shard: Shard) -> Alignment:
    """What the gate says of the scanned episodes now. It records and fetches nothing."""
    return align(shard.project.trajectories, shard.id, shard.scan, shard.settings, shard.verdict.off_stride)


def predict(shard: Shard) -> Alignment:
    """What the gate is expected to say. A server that has not been asked yet is taken to have every recording."""
    rows, facts = judge(shard)
    trajectories, earlier = shard.project.trajectories, shard.verdict.facts
    if trajectories.remote and not (earlier and earlier.trajectories_at == trajectories.address):
        facts.blocked = facts.blocked_by = None
        rows = [row | {"verdict": "fits"} if row["verdict"] == "unverified" else row for row in rows]
    return Alignment(rows, facts)


def should_refetch_trajectories(shard: Shard) -> bool:
    """A server cannot be watched, so a run by hand asks it again for what came garbled or blocked the shard."""
    facts = shard.verdict.facts
    if not facts or not shard.project.trajectories.remote:
        return False
    return any(facts.blocked or facts.trajectories[name] for name in facts.unread)
