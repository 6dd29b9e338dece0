"""A shard and its steps: the one answer to "is it current?"."""

from functools import cached_property
from typing import Any

from pointworld_assets.clips.stored import EXPORT, StoredShard
from pointworld_assets.clips.verdict import Verdict
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.step import F, Step
from pointworld_assets.workspace.errors import BlockedError, PointWorldError
from pointworld_assets.workspace.store import Inputs

EVICTED = "only its tables are kept; `pointworld-assets run` fetches its clips again"


class Shard(StoredShard):
    """A view of the receipts as they were when it was made."""

    def __init__(self, project: Project, shard_id: str) -> None:
        super().__init__(project.home, project.manifest.entry(shard_id), project.steps)
        self.project = project
        self.settings = project.settings
        self._reasons: dict[str, str | None] = {}

    @cached_property
    def verdict(self) -> Verdict:
        return Verdict(self)

    @property
    def revision(self) -> str:
        """That which its data came from. A later pin with the same package changes nothing."""
        return (self.restored or self.project.release).revision

    def facts(self, step: Step[F]) -> F:
        return self.receipts[step.name].facts_as(step.facts)

    def inputs(self, name: str) -> Inputs:
        step = self.project.steps[name]
        return {"code version": step.code_version, **step.inputs(self)}

    def why_outdated(self, name: str) -> str | None:
        """None if the step and all that it reads are current."""
        if name not in self._reasons:
            waiting = self.waiting_for(name)
            self._reasons[name] = f"it waits for {waiting}" if waiting else self.own_reason(name)
        return self._reasons[name]

    def waiting_for(self, name: str) -> str | None:
        return next((read for read in self.project.steps[name].reads if self.why_outdated(read)), None)

    def own_reason(self, name: str) -> str | None:
        """Why the step is outdated, taking the steps that it reads as they are."""
        step, receipt = self.project.steps[name], self.receipts.get(name)
        if not receipt or not self.receipts.keys() >= set(step.reads):
            return "not made yet"
        return self.home.why_outdated(receipt, self.inputs(name), check_outputs=False) or step.why_changed(
            self, receipt
        )

    def why_build(self, name: str) -> str | None:
        return self.why_outdated(name) or self.project.steps[name].why_rebuild(self, self.receipts[name])

    def why_absent(self, name: str) -> str | None:
        """None if the step's result is on disk, even if it is stale."""
        step, receipt = self.project.steps[name], self.receipts.get(name)
        if self.verdict.blocked and (step.is_gate or step.behind_gate):
            return self.verdict.explanation
        if self.evicted and name == EXPORT:
            return EVICTED
        if not receipt:
            return "its results were removed, and no run has made them again"
        if name not in self.todo:
            return None
        return receipt.void or (step.why_rebuild(self, receipt) if step.downloads else self.home.why_lost(receipt))

    @cached_property
    def held_by_gate(self) -> bool:
        """Blocked, and a run would not change that."""
        return bool(self.verdict.blocked) and not self.why_outdated(self.project.gate.name)

    @property
    def due(self) -> list[Step[Any]]:
        """The steps that the settings ask for and the gate allows."""
        steps = self.project.steps.values()
        return [step for step in steps if step.is_due(self) and not (step.behind_gate and self.held_by_gate)]

    @cached_property
    def todo(self) -> dict[str, str]:
        """The steps that a run would take, with the reasons."""
        reasons = {step.name: self.why_build(step.name) or step.why_unfinished(self) for step in self.due}
        return {name: reason for name, reason in reasons.items() if reason}

    @property
    def assets_todo(self) -> list[str]:
        return list(dict.fromkeys(self.project.steps.asset_of(name) for name in self.todo))

    @cached_property
    def needs_download(self) -> bool:
        """Whether a run would need the shard's package, or its files in RESTORED."""
        return any(self.project.steps[name].needs_download(self) for name in self.todo)

    def require_ready(self, name: str) -> None:
        """Dagster's blocking check holds only inside one run, so every step asks this itself."""
        steps = self.project.steps
        if steps[name].behind_gate and self.held_by_gate:
            raise BlockedError(self.verdict.explanation)
        if read := self.waiting_for(name):
            while earlier := self.waiting_for(read):
                read = earlier
            raise PointWorldError(
                f"{steps.asset_of(name)} of {self.id} needs a current {steps.asset_of(read)} "
                f"({self.why_outdated(read)}). Materialize that first, or use `pointworld-assets run`."
            )

    def mend_receipts(self) -> None:
        """Upkeep that redoes no work: spare copies, and the new times of files that were only touched."""
        for name, receipt in self.receipts.items():
            step = self.project.steps[name]
            if facts := step.refreshed(self):
                with self.home.lock_if_free(self.id) as free:
                    if free and self.home.receipt(self.id, name) == receipt:
                        self.home.save_record(self.id, name, receipt.with_facts(facts))
            if step.costs_download:
                self.home.keep_spare(self.id, name)
