"""Reads a real instance as the UI's pages do."""

import json
from urllib.parse import unquote

import dagster as dg
from typer.testing import CliRunner

from pointworld_assets.cli.app import app
from tests.test_automation import Daemon, settle

GREEN, RED, GREY = "MATERIALIZED", "FAILED", None
MEASURE = """
from pointworld_assets import measurement

@measurement(columns={{"score": "DOUBLE"}}, version={version})
def scored(clip):
    return {{"score": {score}}}
"""


def measure(world, version, score):
    settle(path := world.root / "scored.py", MEASURE.format(version=version, score=score))
    world.set(measurements=path)


def problems(shown):
    return "\n".join(text for label, text in shown.pane("catalog").items() if label.startswith("needs a person"))


class Shown(Daemon):
    def mirror(self):
        self.tick("mirror_sensor")
        self.tick("mirror_sensor")
        assert self.last.skip_message == "The UI shows what is on disk."
        status = json.loads(CliRunner().invoke(app, ["status", "--json"]).stdout)
        for asset in status["shards"][0]["assets"].keys() & {
            key.path[0] for key in self.definitions.resolve_all_asset_keys()
        }:
            green = {key for key, colour in self.statuses(asset).items() if colour == GREEN}
            assert green == {shard["shard_id"] for shard in status["shards"] if shard["assets"][asset] == "current"}
        for kind in ("subsets", "mixtures"):
            green = {unquote(key) for key, colour in self.statuses(kind).items() if colour == GREEN}
            assert green == {
                one["name"] for one in status["folders"] if (one["kind"], one["state"]) == (kind, "current")
            }
        return self

    def statuses(self, asset):
        partitions = self.definitions.resolve_assets_def(asset).partitions_def
        keys = self.instance.get_dynamic_partitions(partitions.name)
        found = self.instance.get_status_by_partition(dg.AssetKey(asset), keys, partitions) or dict.fromkeys(keys)
        return {key: status and status.value for key, status in found.items()}

    def events(self, asset, partition=None):
        """Newest first."""
        wanted = dg.AssetRecordsFilter(dg.AssetKey(asset), asset_partitions=partition and [partition])
        fetchers = (self.instance.fetch_materializations, self.instance.fetch_observations)
        records = sorted((r for fetch in fetchers for r in fetch(wanted, 1000).records), key=lambda r: -r.storage_id)
        return [record.asset_materialization or record.asset_observation for record in records]

    def made(self, asset, partition=None):
        return [event for event in self.events(asset, partition) if isinstance(event, dg.AssetMaterialization)]

    def pane(self, asset, partition=None):
        """A partition's merges its notes into its last materialization. Otherwise, the page opens on the last event."""
        shown = {}
        for event in self.events(asset, partition):
            shown |= {label: item.value for label, item in event.metadata.items() if label not in shown}
            if isinstance(event, dg.AssetMaterialization) or not partition:
                break
        return shown

    def note(self, asset, partition, state):
        """The reason that its pane leads with."""
        label, text = next(iter(self.pane(asset, partition).items()))
        assert label == "state" and text.startswith(f"{state}: ")
        return text

    def made_up(self):
        return [run for run in self.instance.get_runs() if run.tags.get("dagster/sensor_name") == "mirror_sensor"]

    def check(self, asset, name):
        key = dg.AssetCheckKey(dg.AssetKey(asset), name)
        partitions = self.definitions.resolve_assets_def(asset).partitions_def
        with dg._core.definitions.partitions.context.partition_loading_context(None, self.instance):
            state = self.instance.event_log_storage.get_asset_check_state([(key, partitions)])[key]
            return {
                p: status.value for status, subset in state.subsets.items() for p in subset.value.get_partition_keys()
            }

    def alerts(self):
        """What a run_failure_sensor reads."""
        return self.instance.fetch_run_status_changes(dg.DagsterEventType.RUN_FAILURE, limit=100).records

    def last_result(self, asset, name):
        key = dg.AssetCheckKey(dg.AssetKey(asset), name)
        history = self.instance.event_log_storage.get_asset_check_execution_history(key, 100)
        return [one.evaluation.description for one in history if one.status.value != "PLANNED"]

    def follow(self, kind):
        launched = self.tick(f"{kind}_sensor")
        for key in launched:
            job = self.definitions.resolve_job_def(f"build_{kind}")
            self.result = job.execute_in_process(instance=self.instance, partition_key=key, raise_on_error=False)
        return launched
