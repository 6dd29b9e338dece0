"""What a shard's receipts say: the one answer to "is it current?"."""

import os
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from pointworld_assets.catalog.verdicts import lets_through
from pointworld_assets.pipeline.graph import EXPORT, GATED, STEPS
from pointworld_assets.pipeline.project import Project
from pointworld_assets.release.manifest import flows_name
from pointworld_assets.workspace.digests import digest_value, stamp
from pointworld_assets.workspace.errors import BlockedError, PointWorldError
from pointworld_assets.workspace.home import table_name
from pointworld_assets.workspace.records import Record
from pointworld_assets.workspace.store import Inputs, Receipt

State = Literal["missing", "running", "done", "stale", "blocked", "failed"]
_INTERRUPTED = "it was interrupted"


class Attempt(Record):
    """Written before a step's work and removed after it, so that a kill counts as a failure too."""

    goal: str
    count: int
    time: datetime
    error: str | None = None


def attempt_name(step: str) -> str:
    return f"{step}.attempt"


class ShardState:
    def __init__(self, project: Project, shard_id: str, *, flows_optional: bool = False) -> None:
        if shard_id not in project.manifest.entries:
            raise PointWorldError(f"The release has no shard {shard_id!r}. `pointworld-assets plan` lists them.")
        self.project = project
        self.shard_id = shard_id
        self.entry = project.manifest.entries[shard_id]
        self._flows_optional = flows_optional or project.settings.keep == "training"
        home = project.home
        try:
            stored = {name.removesuffix(".json") for name in os.listdir(f"{home.receipts}/{shard_id}")}
        except FileNotFoundError:
            stored = set()
        self.receipts: dict[str, Receipt] = {
            step: receipt for step in STEPS if step in stored and (receipt := home.receipt(shard_id, step))
        }
        self.attempts = {
            step: attempt
            for step in STEPS
            if attempt_name(step) in stored
            and (attempt := Attempt.load_if_sound(home.receipt_path(shard_id, attempt_name(step))))
        }
        self._touched: dict[str, list[Any]] = {}
        self._reasons: dict[str, str | None] = {}

    def inputs(self, step: str) -> Inputs:
        """What shapes the step now. The steps that it reads must have receipts."""
        return {"code version": STEPS[step].code_version, **self._inputs(step)}

    def _inputs(self, step: str) -> Inputs:
        project, settings, receipts = self.project, self.project.settings, self.receipts
        match step:
            case "manifest" | "shard":
                return {"manifest entry": self.entry.digest}
            case "cameras":
                packaged = project.pinned.receipt.facts["cameras"] if project.pinned else {}
                return {"cameras files": packaged.get(self.shard_id, {}).get("digest")}
            case "scan":
                return {"flows files": receipts["shard"].version}
            case "alignment":
                return {
                    "scan": receipts["scan"].version,
                    "TRAJECTORIES": project.trajectories.identity,
                    "MAX_STRIDE": settings.max_stride,
                    "MISFIT_SHARE": settings.misfit_share,
                }
            case "clips":
                split, unverified = project.split_on_disk, receipts["alignment"].facts["verdicts"]["unverified"]
                return {read: receipts[read].version for read in STEPS[step].reads} | {
                    "SPLIT": split and split.digest(self.entry.episodes),
                    "ALLOW_UNVERIFIED": bool(unverified) and lets_through("unverified", settings),
                }
        return {
            "flows files": receipts["shard"].version,
            "exported clips": receipts["clips"].facts["selection"],
            "TAR_SIZE": int(settings.tar_size),
        }

    def why_outdated(self, step: str) -> str | None:
        """None if the step and all that it reads are current."""
        if step not in self._reasons:
            waiting = self.waiting_for(step)
            self._reasons[step] = f"it waits for {waiting}" if waiting else self._own_reason(step)
        return self._reasons[step]

    def waiting_for(self, step: str) -> str | None:
        return next((read for read in STEPS[step].reads if self.why_outdated(read)), None)

    def _own_reason(self, step: str) -> str | None:
        receipt = self.receipts.get(step)
        if receipt is None:
            return "not made yet"
        check_outputs = step != "shard" or not self._flows_optional
        if reason := self.project.home.why_outdated(receipt, self.inputs(step), check_outputs):
            dropped = step == "shard" and "is missing" in reason and EXPORT in self.receipts and not self.own_flows()
            return "its flows files were dropped, and KEEP is now all" if dropped else reason
        if step == "shard":
            for path, size, modified, _ in receipt.facts.get("adopted", {}).values():
                if stamp(path) != (size, modified):
                    return f"{path} changed or is gone"
        if step == "alignment" and (
            name := self.project.trajectories.first_replaced(receipt.facts["trajectories"], self._touched)
        ):
            return f"the trajectory {name} changed"
        return None

    @property
    def blocked(self) -> str | None:
        """Why the gate blocked the shard when it last judged it."""
        alignment = self.receipts.get("alignment")
        return alignment.facts["blocked"] if alignment else None

    @property
    def judged(self) -> bool:
        """Whether the last verdict is about the flows files that are restored now, under whatever settings."""
        restored, scan, alignment = (self.receipts.get(step) for step in ("shard", "scan", "alignment"))
        if not restored or not scan or not alignment or alignment.void:
            return False
        return (scan.inputs["flows files"], alignment.inputs["scan"]) == (restored.version, scan.version)

    @property
    def worth_rechecking(self) -> bool:
        """A server cannot be watched, so a run by hand asks it again for what came garbled or blocked the shard."""
        if not self.project.trajectories.remote or "alignment" not in self.receipts:
            return False
        facts = self.receipts["alignment"].facts
        return any(self.blocked or facts["trajectories"][name] for name in facts["unread"])

    @cached_property
    def misfits(self) -> set[str]:
        from pointworld_assets.catalog.tables import read_rows

        alignment = self.receipts.get("alignment")
        if not alignment or not alignment.facts["verdicts"]["misfit"]:
            return set()
        rows = read_rows(self.project.home.root / table_name("alignment", self.shard_id))
        return {row["clip_id"] for row in rows if row["verdict"] == "misfit"}

    def require_ready(self, step: str) -> None:
        """Dagster's blocking check holds only inside one run, so every step asks this itself."""
        if step in GATED and self.blocked and not self.why_outdated("alignment"):
            raise BlockedError(f"{self.shard_id} is blocked by the gate: {self.blocked}.")
        if read := self.waiting_for(step):
            while earlier := self.waiting_for(read):
                read = earlier
            raise PointWorldError(
                f"{STEPS[step].asset} of {self.shard_id} needs a current {STEPS[read].asset} "
                f"({self.why_outdated(read)}). Materialize that first, or use `pointworld-assets run`."
            )

    @cached_property
    def todo(self) -> dict[str, str]:
        """The steps that a run would take, with the reasons."""
        held = GATED if self.blocked and not self.why_outdated("alignment") else ()
        todo = {step: reason for step in STEPS if step not in held and (reason := self.why_outdated(step))}
        if self.project.settings.keep == "training" and not held and EXPORT not in todo and self.own_flows():
            todo[EXPORT] = "its flows files are to be dropped"
        return todo

    @property
    def assets_todo(self) -> list[str]:
        return list(dict.fromkeys(STEPS[step].asset for step in self.todo))

    def goal(self, step: str) -> str:
        """Failures count against this, so the count starts over when a cause may have been mended."""
        settings = self.project.settings
        places: list[Any] = [settings.trajectories] if step == "alignment" else []
        if step == "shard":
            places = [settings.source, str(settings.restored)]
            places += [stamp(f"{settings.source}/{file.path}") for file in self.entry.files]
        return digest_value([self.inputs(step), places])

    def failed_attempt(self, step: str) -> Attempt | None:
        attempt = self.attempts.get(step)
        return attempt if attempt and not self.waiting_for(step) and attempt.goal == self.goal(step) else None

    @cached_property
    def failure(self) -> tuple[str, Attempt] | None:
        return next(((step, attempt) for step in self.todo if (attempt := self.failed_attempt(step))), None)

    @cached_property
    def state(self) -> State:
        if any(not attempt.error for attempt in self.attempts.values()) and self.project.home.is_locked(self.shard_id):
            return "running"
        if self.failure:
            return "failed"
        if self.blocked and "alignment" not in self.todo:
            return "blocked"
        if not self.todo:
            return "done"
        return "stale" if self.todo.keys() & self.receipts.keys() else "missing"

    @property
    def detail(self) -> str | None:
        if self.state == "failed" and self.failure:
            step, attempt = self.failure
            return f"{STEPS[step].asset}: {attempt.error or _INTERRUPTED}"
        if self.state == "stale":
            step, reason = next(iter(self.todo.items()))
            return f"{STEPS[step].asset}: {reason}"
        return self.blocked if self.state == "blocked" else None

    def remember_stamps(self) -> None:
        """Note the new times of trajectories that were only touched or copied, so that they are hashed just once."""
        home, receipt = self.project.home, self.receipts.get("alignment")
        if receipt and self._touched and not self.why_outdated("alignment"):
            with home.lock_if_free(self.shard_id) as free:
                if free and home.receipt(self.shard_id, "alignment") == receipt:
                    receipt.facts["trajectories"] |= self._touched
                    home.save_record(self.shard_id, "alignment", receipt)

    def own_flows(self) -> list[str]:
        """The flows files on disk that this home restored, as opposed to adopted."""
        root, restored = self.project.home.root, self.receipts.get("shard")
        return [path for name in (restored.outputs if restored else ()) if os.path.exists(path := f"{root}/{name}")]

    def flows_files(self) -> dict[str, Path]:
        """The shard's current flows files that are on disk, by episode."""
        receipt = self.receipts.get("shard")
        if not receipt or receipt.void or receipt.inputs != self.inputs("shard"):
            return {}
        found = {}
        for episode in self.entry.episodes:
            adopted, name = receipt.facts.get("adopted", {}).get(episode), flows_name(episode)
            path = Path(adopted[0]) if adopted else self.project.home.root / name
            size, modified = stamp(path) or (None, None)
            if [size, modified] == adopted[1:3] if adopted else size == receipt.outputs[name][0]:
                found[episode] = path
        return found

    def summary(self) -> dict[str, Any]:
        facts = {step: receipt.facts for step, receipt in self.receipts.items()}
        return {
            "shard_id": self.shard_id,
            "state": self.state,
            "detail": self.detail,
            "todo": self.assets_todo,
            "attempts": self.failure[1].count if self.failure else 0,
            "episodes": len(self.entry.members),
            "verdicts": facts.get("alignment", {}).get("verdicts"),
            "exported": facts.get(EXPORT, {}).get("counts"),
            "test_clips_sharing_frames_with_train": facts.get(EXPORT, {}).get("overlapping"),
        }


def survey(project: Project) -> list[ShardState]:
    return [ShardState(project, shard_id) for shard_id in project.manifest.entries]
