"""Brings Dagster's view in line with the disk, whoever did the work.

It reports a materialization only for files that it finds current. All else that it has to say is a note, which is an
observation. Dagster cannot forget one partition, so its colour is written into its cache of partition statuses.
"""

import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

import dagster as dg
from dagster._core.storage.partition_status_cache import AssetPartitionStatus, get_and_update_asset_status_cache_value

from pointworld_assets.clips.folder import MIXTURES, SUBSETS
from pointworld_assets.clips.snapshot_store import SNAPSHOTS
from pointworld_assets.engine.project import Project
from pointworld_assets.folder_states import named_folders
from pointworld_assets.orchestration.folder_assets import partition_of
from pointworld_assets.orchestration.metadata import STATE
from pointworld_assets.orchestration.mirrored_checks import MirroredChecks
from pointworld_assets.orchestration.mount import SHARDS, Mount
from pointworld_assets.orchestration.on_disk import DiskState, of_no_folder, of_problems, of_project
from pointworld_assets.steps.whole_home import HOME_STEPS
from pointworld_assets.workspace.errors import DamagedError
from pointworld_assets.workspace.files import digest_value

MIRROR = "mirror_sensor"
VERSION_TAG = "dagster/data_version"
_NOTE_TAG = "pointworld/note"
_MOST_SECONDS = 20
_GREEN, _RED, _GREY = AssetPartitionStatus.MATERIALIZED, AssetPartitionStatus.FAILED, None
_MADE, _OBSERVED = dg.DagsterEventType.ASSET_MATERIALIZATION, dg.DagsterEventType.ASSET_OBSERVATION


class _Shown(NamedTuple):
    colour: AssetPartitionStatus | None = _GREY
    version: str | None = None
    """Of its last materialization."""
    note: str | None = None
    """The digest of the last note since then."""


class Mirror:
    def __init__(self, mount: Mount, instance: dg.DagsterInstance, definitions: dg.Definitions) -> None:
        self._mount = mount
        self._instance = instance
        self._log = instance.event_log_storage
        self._definitions = definitions
        self._kinds = dict.fromkeys(mount.steps.assets, SHARDS) | {SUBSETS: SUBSETS, MIXTURES: MIXTURES}
        self._checks = MirroredChecks(instance, list(definitions.resolve_asset_graph().asset_check_keys))
        self.mended = self.waiting = 0

    def mend(self, project: Project | None) -> None:
        """Without a project, it only says why there is none. It stops after a while, so that a tick ends in time."""
        deadline, tables = time.monotonic() + _MOST_SECONDS, (own.name for own in self._mount.tables)
        # Dagster first and the disk after it, so that work which ends in between is not taken for undone.
        whole = {asset: self._shown_whole(asset) for asset in (*HOME_STEPS, SNAPSHOTS, *tables)}
        by_partition = self._match_partitions(project) if project else {}
        states = of_project(self._mount, project, by_partition) if project else [of_problems(self._mount)]
        for state in states:
            seen = by_partition[state.asset][state.partition] if state.partition else whole[state.asset]
            if seen.colour == AssetPartitionStatus.IN_PROGRESS or self._is_in_line(state, seen):
                continue
            if time.monotonic() < deadline and not state.is_busy():
                with suppress(DamagedError, OSError):  # One damaged table must not hold up the others.
                    self._bring_in_line(state, seen)
                    self.mended += 1
                    continue
            self.waiting += 1

    def _colour(self, state: DiskState, seen: _Shown) -> AssetPartitionStatus | None:
        if state.version:
            return _GREEN
        if not state.state:
            return seen.colour
        if state.state.state in ("blocked", "failed", "lost") and (seen.version or not state.is_quiet):
            return _RED
        if state.partition and self._log.can_write_asset_status_cache():
            return _GREY
        # Where nothing can be made grey, red must do for what is no longer current.
        return _RED if seen.version else seen.colour

    def _note(self, state: DiskState, seen: _Shown) -> str | None:
        return digest_value(state.note) if state.note and (seen.version or seen.note or not state.is_quiet) else None

    def _is_in_line(self, state: DiskState, seen: _Shown) -> bool:
        wanted = _Shown(self._colour(state, seen), state.version or seen.version, self._note(state, seen))
        return seen == wanted and self._checks.are_in_line(self._mount.key(state.asset), state)

    def _bring_in_line(self, state: DiskState, seen: _Shown) -> None:
        key, report = self._mount.key(state.asset), self._instance.report_runless_asset_event
        if state.was_deleted and seen.version:  # That is the only grey that it can have.
            self._instance.wipe_assets([key])
            seen = _Shown()
        colour, note = self._colour(state, seen), self._note(state, seen)
        # Only a materialization clears the notes from a pane.
        is_found = bool(state.version) and (state.version != seen.version or bool(seen.note and not note))
        if colour != seen.colour and not is_found and not self._paint(state, colour):
            if colour == _RED:
                self._make_up_failure(state)
            is_found = colour == _GREEN
        if is_found:
            metadata = state.metadata() | {"work": "found on disk"}
            report(dg.AssetMaterialization(key, None, metadata, state.partition, {VERSION_TAG: f"{state.version}"}))
        if note and (is_found or note != seen.note):
            self._observe(state)
        self._checks.bring_in_line(key, state, is_found)

    def _observe(self, state: DiskState) -> None:
        key, tags = self._mount.key(state.asset), {_NOTE_TAG: digest_value(state.note)}
        self._instance.report_runless_asset_event(
            dg.AssetObservation(key, None, state.note | state.metadata(), state.partition, tags)
        )

    def _paint(self, state: DiskState, colour: AssetPartitionStatus | None) -> bool:
        """Dagster rebuilds this cache when partitions are added. The next tick then paints them again."""
        if not (state.partition and self._log.can_write_asset_status_cache()):
            return False
        key, partitions = self._mount.key(state.asset), self._mount.partitions(self._kinds[state.asset])
        if not (cached := get_and_update_asset_status_cache_value(self._instance, key, partitions)):
            return False  # An asset has none until one of its partitions is planned or made.
        one = partitions.subset_with_partition_keys([state.partition])
        materialized = cached.deserialize_materialized_partition_subsets(partitions) - one
        failed = cached.deserialize_failed_partition_subsets(partitions) - one
        changed = cached._replace(
            serialized_materialized_partition_subset=(
                materialized | one if colour == _GREEN else materialized
            ).serialize(),
            serialized_failed_partition_subset=(failed | one if colour == _RED else failed).serialize(),
        )
        self._instance.update_asset_cached_status_data(key, changed)
        return True

    def _make_up_failure(self, state: DiskState) -> None:
        """Where the cache cannot be painted, only a failed run is red. It logs no failure, so sets off no alert."""
        mount, instance, whole = self._mount, self._instance, self._definitions
        job = dg.define_asset_job(
            mount.name("not_on_disk"), dg.AssetSelection.assets(mount.key(state.asset)).without_checks()
        )
        # A range, so that it is not listed among the runs that worked on the partition.
        tags = {f"dagster/asset_partition_range_{end}": state.partition for end in ("start", "end") if state.partition}
        tags |= {"dagster/max_retries": "0", "dagster/sensor_name": mount.name(MIRROR), **mount.tags}
        alone = dg.Definitions(whole.assets, jobs=[job], resources=whole.resources)
        run = instance.create_run_for_job(alone.resolve_job_def(job.name), tags=tags)
        for event in (dg.DagsterEventType.RUN_START, dg.DagsterEventType.RUN_FAILURE):
            instance.run_storage.handle_run_event(run.run_id, dg.DagsterEvent(event.value, run.job_name))
        real = f"the run {state.run_id}" if state.run_id else "a command, or a change on disk"
        said = f"This run executed nothing: it only turns {state.asset} red. That is {state.note.get(STATE, 'missing')}"
        instance.report_engine_event(f"{said.rstrip('.')}. It came about through {real}.", run)

    def _match_partitions(self, project: Project) -> dict[str, dict[str, _Shown]]:
        """They are added here and now, since the cache that this resets must be painted in the same tick."""
        mount, instance = self._mount, self._instance
        mount.add_partitions(instance, SHARDS, project.entries)
        for kind in (SUBSETS, MIXTURES):
            keys = [partition_of(folder.name) for folder in named_folders(project, kind)]
            mount.add_partitions(instance, kind, keys)
            for key, seen in self._shown_by_partition(kind).items():
                gone = of_no_folder(kind, key)
                # One that needs no such note has been added by hand, for the launchpad.
                if key not in keys and self._note(gone, seen) != seen.note:
                    self._observe(gone)
                    instance.delete_dynamic_partition(mount.name(kind), key)
        return {asset: self._shown_by_partition(asset) for asset in self._kinds}

    def _shown_by_partition(self, asset: str) -> dict[str, _Shown]:
        key, kind = self._mount.key(asset), self._kinds[asset]
        keys = self._instance.get_dynamic_partitions(self._mount.name(kind))
        colours = self._instance.get_status_by_partition(key, keys, self._mount.partitions(kind)) or {}
        tags = self._log.get_latest_tags_by_partition(key, _MADE, [VERSION_TAG])
        made, observed = (self._log.get_latest_storage_id_by_partition(key, event) for event in (_MADE, _OBSERVED))
        notes = self._notes(key, [number for one, number in observed.items() if number > made.get(one, 0)])
        return {one: _Shown(colours.get(one), tags.get(one, {}).get(VERSION_TAG), notes.get(one)) for one in keys}

    def _shown_whole(self, asset: str) -> _Shown:
        key = self._mount.key(asset)
        made = next(iter(self._instance.fetch_materializations(key, limit=1).records), None)
        since = made.storage_id if made else 0
        observed = self._instance.fetch_observations(dg.AssetRecordsFilter(key, after_storage_id=since), limit=1)
        shown = _Shown(note=_notes_in(observed.records).get(None))
        if made and made.asset_materialization:
            shown = _Shown(_GREEN, (made.asset_materialization.tags or {}).get(VERSION_TAG), shown.note)
        planned = self._instance.get_latest_planned_materialization_info(key)
        run = self._instance.get_run_by_id(planned.run_id) if planned and planned.storage_id > since else None
        if run and not run.is_finished:
            return shown._replace(colour=AssetPartitionStatus.IN_PROGRESS)
        return shown._replace(colour=_RED) if run and run.is_failure else shown

    def _notes(self, key: dg.AssetKey, storage_ids: Sequence[int]) -> dict[str | None, str | None]:
        if not storage_ids:
            return {}
        wanted = dg.AssetRecordsFilter(key, storage_ids=storage_ids)
        return _notes_in(self._instance.fetch_observations(wanted, limit=len(storage_ids)).records)


def _notes_in(records: Iterable[dg.EventLogRecord]) -> dict[str | None, str | None]:
    observations = filter(None, (record.asset_observation for record in records))
    return {observation.partition: observation.tags.get(_NOTE_TAG) for observation in observations}
