"""The runs that the mirror makes up, where Dagster takes a colour from nothing but a run.

They execute nothing, and their logs say so. No start or end is logged, so they set off no alert.
"""

from functools import cached_property

import dagster as dg
from dagster._core.events import EngineEventData

from pointworld_assets.orchestration.metadata import STATE
from pointworld_assets.orchestration.mount import Mount
from pointworld_assets.orchestration.on_disk import DiskState
from pointworld_assets.workspace.text import for_terminal

_Event = dg.DagsterEventType


class StandIns:
    def __init__(self, mount: Mount, instance: dg.DagsterInstance, definitions: dg.Definitions) -> None:
        self._mount = mount
        self._instance = instance
        self._definitions = definitions

    def fail(self, state: DiskState) -> None:
        chosen = dg.AssetSelection.assets(self._mount.key(state.asset)).without_checks()
        job = dg.define_asset_job(self._mount.name("not_on_disk"), chosen)
        alone = dg.Definitions(self._definitions.assets, jobs=[job], resources=self._definitions.resources)
        # A range, so that it is not listed among the runs that worked on the partition.
        tags = {f"dagster/asset_partition_range_{end}": state.partition for end in ("start", "end") if state.partition}
        run = self._add(alone.resolve_job_def(job.name), _Event.RUN_FAILURE, tags)
        self._explain(run, state, f"is {state.note.get(STATE)}")

    def carry(self, state: DiskState, evaluation: dg.AssetCheckEvaluation) -> None:
        run = self._for_checks
        self._explain(run, state, f"has a new result of {evaluation.check_name} on disk.")
        event = dg.DagsterEvent(_Event.ASSET_CHECK_EVALUATION.value, run.job_name, event_specific_data=evaluation)
        self._instance.report_dagster_event(event, run.run_id)

    @cached_property
    def _for_checks(self) -> dg.DagsterRun:
        job = dg.GraphDefinition(self._mount.name("found_on_disk"), node_defs=[]).to_job()
        return self._add(job, _Event.RUN_SUCCESS, {})

    def _add(self, job: dg.JobDefinition, end: dg.DagsterEventType, tags: dict[str, str]) -> dg.DagsterRun:
        run = self._instance.create_run_for_job(job, tags=tags | {"dagster/max_retries": "0", **self._mount.tags})
        for event in (_Event.RUN_START, end):
            self._instance.run_storage.handle_run_event(run.run_id, dg.DagsterEvent(event.value, run.job_name))
        self._instance.report_engine_event("This run executed nothing. It shows what mirror_sensor found on disk.", run)
        return run

    def _explain(self, run: dg.DagsterRun, state: DiskState, finding: str) -> None:
        real = self._instance.get_run_by_id(state.run_id) if state.run_id else None
        by_whom = f"The run {real.run_id} did the work." if real else "No run in this history did the work."
        link = {"the real run": dg.MetadataValue.dagster_run(real.run_id)} if real else {}
        what = f"{state.asset}[{state.partition}]" if state.partition else state.asset
        self._instance.report_engine_event(for_terminal(f"{what} {finding} {by_whom}"), run, EngineEventData(link))
