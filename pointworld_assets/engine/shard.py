"""A shard and its steps: the one answer to "is it current?"."""

import os
from functools import cached_property

from pointworld_assets.clips.places import ClipFile
from pointworld_assets.clips.retired import needs_pruning
from pointworld_assets.clips.stored import EXPORT, GATE, RESTORE, StoredShard, flows_were_dropped, restored_flows
from pointworld_assets.clips.verdict import Verdict
from pointworld_assets.clips.waiting import run_owner, waiting_places
from pointworld_assets.droid.trajectories import USUAL_TRAJECTORY_BYTES, stated_trajectory
from pointworld_assets.engine.project import Project
from pointworld_assets.workspace.errors import BlockedError, PointWorldError
from pointworld_assets.workspace.home import RETIRED, Inputs, Receipt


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

    @cached_property
    def current_verdict(self) -> Verdict:
        """For a reader that does not judge again: it also refuses a shard in which the gate would find new misfits."""
        verdict = self.verdict
        is_stale = verdict.has_rows and self.own_reason(GATE)
        if not is_stale or not (count := self.project.steps[GATE].count_new_misfits(self)):
            return verdict
        cause = f"{count} clips of {self.id} now misfit, and the gate has not recorded that ({is_stale})"
        return Verdict(self, overruled=f"{cause}: run {self.command_to_renew}")

    @property
    def command_to_renew(self) -> str:
        """It leaves an evicted shard evicted."""
        return f"`pointworld-assets run {self.id}{' --keep tables' if self.evicted else ''}`"

    @property
    def eviction_notice(self) -> str:
        keep = " --keep training" if self.settings.keep == "tables" else ""
        return f"only its tables are kept; `pointworld-assets run {self.id}{keep}` fetches its clips again"

    @property
    def revision(self) -> str:
        """The revision that the shard's data came from. A later pin with the same package changes nothing."""
        return (self.restored or self.project.release).revision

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
        changed = self.home.why_outdated(receipt, self.inputs(name), check_outputs=False)
        return changed or step.why_changed(self, receipt) or None

    def why_build(self, name: str) -> str | None:
        return self.why_outdated(name) or (self._why_restore_again() if name == RESTORE else None)

    def is_evicted(self, name: str) -> bool:
        return self.evicted and (name == EXPORT or (name == RESTORE and not self.has_all_flows))

    def why_absent(self, name: str) -> str | None:
        """None if the step's result is on disk, even if it is stale."""
        receipt = self.receipts.get(name)
        if self.verdict.blocked and name in (GATE, *self.project.steps.behind_gate):
            return self.verdict.explanation
        if self.is_evicted(name):
            return self.eviction_notice
        if not receipt:
            return "its results were removed, and no run has made them again"
        if name not in self.todo:
            return None
        return receipt.void or (self._why_restore_again() if name == RESTORE else self.home.why_lost(receipt))

    @cached_property
    def held_by_gate(self) -> bool:
        """Blocked, and a run would not change that."""
        return bool(self.verdict.blocked) and not self.why_outdated(GATE)

    @property
    def due(self) -> list[str]:
        """The steps that the settings ask for and the gate allows."""
        steps = self.project.steps
        held = steps.behind_gate if self.held_by_gate else ()
        return [name for name, step in steps.items() if step.is_due(self) and name not in held]

    @cached_property
    def todo(self) -> dict[str, str]:
        """The steps that a run would take, with the reasons."""
        reasons = {name: self.why_build(name) or self._why_untidy(name) for name in self.due}
        return {name: reason for name, reason in reasons.items() if reason}

    @property
    def assets_todo(self) -> list[str]:
        return list(dict.fromkeys(self.project.steps.asset_of(name) for name in self.todo))

    @cached_property
    def needs_download(self) -> bool:
        """Whether a run would need the shard's package, or its files in RESTORED."""
        return any(self.project.steps[name].needs_download(self) for name in self.todo)

    @cached_property
    def todo_without_download(self) -> list[str]:
        """The steps that can be taken from what is on disk. They leave an evicted shard evicted."""
        ready: list[str] = []
        for name in self.todo if self.flows_version else ():
            step, kept_away = self.project.steps[name], name == RESTORE or (name == EXPORT and self.evicted)
            has_inputs = all(read in ready or not self.why_outdated(read) for read in step.reads)
            if has_inputs and not kept_away and not step.needs_download(self):
                ready.append(name)
        return ready

    @cached_property
    def recordings_to_fetch(self) -> list[str]:
        """Those that the gate would ask its server for. Before a download, the cameras files say where they are."""
        trajectories, judged = self.project.trajectories, self.verdict.facts
        if not trajectories.remote or not self.why_outdated(GATE):
            return []
        if judged and self.verdict.covers_scan and judged.trajectories_at == trajectories.address:
            names = [name for name, seen in judged.trajectories.items() if seen]
        else:
            names = [name for uuid in self.entry.episodes if (name := stated_trajectory(self.home.root, uuid))]
        return [name for name in dict.fromkeys(names) if not os.path.exists(trajectories.local_path(name))]

    @property
    def recording_bytes(self) -> int:
        """About what the gate would download and keep. For a shard that was never begun, no file is read."""
        if self.project.trajectories.remote and not self.records:
            return USUAL_TRAJECTORY_BYTES * len(self.entry.episodes)
        return USUAL_TRAJECTORY_BYTES * len(self.recordings_to_fetch)

    def require_ready(self, name: str) -> None:
        """Dagster's blocking check holds only inside one run, so every step asks this itself."""
        steps = self.project.steps
        if name in steps.behind_gate and self.held_by_gate:
            raise BlockedError(self.verdict.explanation)
        if read := self.waiting_for(name):
            while earlier := self.waiting_for(read):
                read = earlier
            raise PointWorldError(
                f"{steps.asset_of(name)} of {self.id} needs a current {steps.asset_of(read)} "
                f"({self.why_outdated(read)}). Materialize that first, or use `pointworld-assets run`."
            )

    def mend_receipts(self) -> None:
        """Upkeep that redoes no work: backup copies, and what spares the next command a second look."""
        for name, receipt in self.receipts.items():
            updated = self._with_new_times(receipt) if name == GATE else receipt
            if updated != receipt and not self.why_outdated(name):
                with self.home.lock_if_free(self.id) as free:
                    if free and self.home.receipt(self.id, name) == receipt:
                        self.home.save_record(self.id, name, updated)
            self.back_up(name)

    def back_up(self, name: str) -> None:
        """A receipt whose loss could cost a download has a backup copy."""
        if name == RESTORE or self.project.steps[name].reads_clips:
            self.home.back_up(self.id, name)

    def _with_new_times(self, gate: Receipt) -> Receipt:
        """Of the trajectories that were touched and not changed."""
        facts, touched = self.verdict.facts, self.project.trajectories.touched
        if not facts or self.why_outdated(GATE) or touched.keys().isdisjoint(facts.trajectories):
            return gate
        seen = {name: touched.get(name, then) for name, then in facts.trajectories.items()}
        return gate.with_facts(facts.model_copy(update={"trajectories": seen}))

    # What KEEP asks for.

    @property
    def insists_on_flows(self) -> bool:
        """Only when a person says so: the default must not undo what they chose earlier."""
        return self.settings.keep == "all" and self.settings.was_given("keep")

    @property
    def is_ready_to_evict(self) -> bool:
        """Whether KEEP=tables has nothing more to learn from its flows files."""
        if self.settings.keep != "tables" or EXPORT in self.receipts or any(map(self.why_outdated, self.due)):
            return False
        return not self.evicted or bool(restored_flows(self.home, self.receipts[RESTORE]) or self.waiting)

    @property
    def waiting(self) -> list[ClipFile]:
        """What its own download has left for the later steps."""
        is_there = os.path.exists(f"{self.home.root}/{RETIRED}/{self.id}")
        return waiting_places(self.home, self.id, run_owner(self.entry)) if is_there else []

    def _why_restore_again(self) -> str | None:
        """The steps that read the flows files need not wait for that."""
        keep, receipt = self.settings.keep, self.receipts[RESTORE]
        comes_back = self.evicted and keep != "tables" and not self.held_by_gate
        if not (comes_back or keep == "all") or not (lost := self.home.why_lost(receipt)):
            return None
        if comes_back:
            return self.eviction_notice
        if not flows_were_dropped(self.home, self.id, receipt):
            return lost
        return "its flows files were dropped, and KEEP is now all" if self.insists_on_flows else None

    def _why_untidy(self, name: str) -> str | None:
        """For a step that is current: why files should still be cleared away after it."""
        exported = name == EXPORT and self.settings.keep != "all" and restored_flows(self.home, self.receipts[RESTORE])
        if exported or (name == RESTORE and self.is_ready_to_evict):
            return "its flows files are to be dropped"
        is_left_over = name == EXPORT and (needs_pruning(self) or self.waiting)
        return "tars that it no longer needs are still in retired/" if is_left_over else None
