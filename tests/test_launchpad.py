"""What a person can do from the UI alone, and what the definitions tell of themselves."""

from pathlib import Path

import dagster as dg
import pytest

from pointworld_assets import PointWorldResource, build_definitions
from pointworld_assets.engine.selection import wanted_shards
from tests.shown import GREEN, GREY, Shown, measure
from tests.test_assets import WHOLE, Dagster, failure, materialized
from tests.test_automation import settle
from tests.world import HOSTILE, JITTERY, PLAIN, S0, S1, S2, tar_keys

ALPHA = {"find": "lab = 'Alpha'", "test": "none"}


def launch(shown, job, config, partition=None):
    """Returns the run's result and its log."""
    op = {"want_shards": "choose"}.get(job, job.removeprefix("build_"))
    if partition:
        shown.instance.add_dynamic_partitions(op, [partition])
    result = shown.definitions.resolve_job_def(job).execute_in_process(
        {"ops": {op: {"config": config}}}, instance=shown.instance, partition_key=partition, raise_on_error=False
    )
    return result, "\n".join(entry.user_message for entry in shown.instance.all_logs(result.run_id))


def test_a_recipe_is_priced_then_saved_and_built_and_its_pane_describes_it(world, hub):
    world.cli("plan")
    shown, folder = Shown(), world.home / "subsets"
    result, log = launch(shown, "build_subsets", {"recipe": ALPHA, "dry_run": True}, "alpha")
    assert result.success and "`subset` downloads 2 shards" in log and f"It would fetch {S0} to {S1}." in log
    assert not (materialized(result) or hub.downloads() or list(folder.iterdir()))
    assert shown.mirror().statuses("subsets") == {"alpha": GREY}  # The partition stays, for the real run.

    assert launch(shown, "build_subsets", {"recipe": ALPHA}, "alpha")[0].success
    assert sorted(tar_keys(folder / "alpha", "train")) == sorted(PLAIN.clip_ids + JITTERY.clip_ids)
    assert shown.tick("subsets_sensor") == [] and shown.mirror().statuses("subsets") == {"alpha": GREEN}
    pane, [dataset] = shown.pane("subsets", "alpha"), world.json("datasets", "--json")
    assert (pane["id"], pane["recipe: find"]) == (dataset["id"], "lab = 'Alpha'")
    assert pane["audit: train"].startswith("7 clips, 2 episodes")
    assert launch(shown, "build_subsets", {"recipe": "find: lab = 'Alpha'\nlimit: 2"}, "alpha")[0].success
    assert len(tar_keys(folder / "alpha")) == 2
    assert not launch(shown, "build_subsets", {"recipe": {"fnd": "true"}, "dry_run": True}, "alpha")[0].success
    assert shown.mirror().statuses("subsets") == {"alpha": GREEN} and len(shown.made("subsets")) == 2
    assert not launch(shown, "build_subsets", {"recipe": {"fnd": "true"}}, "bad")[0].success
    assert shown.mirror().check("subsets", "subset_is_complete") == {"alpha": "SUCCEEDED"}
    shown.instance.delete_dynamic_partition("subsets", "bad")

    (folder / "alpha.yaml").unlink()
    assert shown.mirror().statuses("subsets") == {}
    shown.instance.add_dynamic_partitions("subsets", ["alpha"])
    assert shown.mirror().statuses("subsets") == {"alpha": GREY}


@pytest.mark.slow
def test_a_mixture_is_made_the_same_way(built):
    shown = Shown()
    recipe = {"sources": [{"where": "NOT success"}]}
    assert "`mix` downloads 0 shards" in launch(shown, "build_mixtures", {"recipe": recipe, "dry_run": True}, "m")[1]
    assert launch(shown, "build_mixtures", {"recipe": recipe}, "m")[0].success
    assert tar_keys(built.home / "mixtures/m") == HOSTILE.clip_ids
    assert shown.pane("mixtures", "m")["recipe: source 1"] == "NOT success"


@pytest.mark.slow
def test_a_recipe_with_a_mistake_or_a_taken_name_changes_nothing(built):
    shown, folder = Shown(), built.home / "subsets"
    built.cli("subset", "--where", "true", "--out", folder / "by-hand"), settle(folder / "listed.csv", PLAIN.uuid)
    launch(shown, "build_subsets", {"recipe": ALPHA}, "edited")
    settle(folder / "edited.yaml", (folder / "edited.yaml").read_text() + "limit: 3\n")
    settle(folder / "listed.txt", PLAIN.uuid)
    before = built.outputs()
    for name, recipe, said in [
        ("new", {"fnd": "true"}, "The recipe: fnd"),
        ("new", {"where": "nothing > 1"}, "The SQL failed"),
        ("new", {"find": "true", "limit": None}, "The recipe, line 3: limit has no value"),
        ("new", ["true"], "recipe must have keys and values"),
        ("new", "", "Give a `recipe` in the launchpad"),
        ("../out", ALPHA, "cannot be a name"),
        (".hidden", ALPHA, "cannot be a name"),
        ("a%2Fb", ALPHA, "Name the partition"),
        ("listed", ALPHA, "is somebody's file"),
        ("edited", ALPHA, "edited.yaml is somebody's file"),
        ("by-hand", ALPHA, "A command wrote"),
        ("by-hand", "", "--choose-again"),
    ]:
        assert said in failure(launch(shown, "build_subsets", {"recipe": recipe}, name)[0])
    assert built.outputs() == before


def test_want_shards_names_its_shards_and_refuses_a_number_that_yaml_may_have_misread(world, hub):
    world.cli("plan")
    shown = Shown()
    assert f"Chosen: {S0}, {S2}." in launch(shown, "want_shards", {"shards": [0, "000002"], "dry_run": True})[1]
    for shards in (0o10, [1, 0o10]):
        assert "also how YAML reads 000010" in failure(launch(shown, "want_shards", {"shards": shards})[0])
    assert wanted_shards(world.project()) == set()


@pytest.mark.slow
def test_wanting_a_shard_that_a_subset_has_touched_fetches_it_once(world, hub):
    world.cli("subset", "--find", f"episode_uuid = '{PLAIN.uuid}'", "--out", "one"), hub.downloads()
    shown = Shown()
    for undo in (["plan", "0", "--forget"], ["evict", "0"]):
        launch(shown, "want_shards", {"shards": 0}), world.cli(*undo)
        assert shown.tick("shard_sensor") == []
    launch(shown, "want_shards", {"shards": 0})
    assert shown.tick("shard_sensor") == [S0]
    shown.launch("shards")
    assert (hub.downloads(), world.states()[S0]) == ([S0], "done")
    world.cli("evict", "0")
    assert shown.tick("shard_sensor") == shown.tick("nightly_backfill") == []


@pytest.mark.slow
@pytest.mark.parametrize(("shard_id", "keep", "said"), [(S2, "", "could not be used"), (S0, "tables", "KEEP is")])
def test_materialize_says_why_it_leaves_a_shard_evicted_and_reports_no_files(built, shard_id, keep, said):
    built.cli("evict", shard_id), built.set(keep=keep)
    dagster = Dagster()
    result = dagster.run(*WHOLE, shard=shard_id)
    log = "\n".join(entry.user_message for entry in dagster.instance.all_logs(result.run_id))
    assert f"{shard_id} is evicted, and was not fetched" in log and said in log
    assert "shard" not in materialized(result) and ("clips" in materialized(result)) == (shard_id == S0)
    assert Shown().mirror().statuses("shard")[shard_id] == GREY


@pytest.mark.slow
def test_the_pane_of_a_shard_says_when_its_flows_files_were_dropped(world):
    shown = Shown()
    for keep in ("training", "all", "training"):
        world.set(keep=keep), world.build(S0)
        assert ("were dropped" in shown.mirror().pane("shard", S0).get("state", "")) == (keep == "training")
        assert world.flows(PLAIN).exists() == (keep == "all") and shown.statuses("shard")[S0] == GREEN


def test_every_asset_links_to_its_code_and_every_column_to_its_sources(world):
    measure(world, 1, 0)
    specs = {spec.key: spec.metadata for spec in build_definitions(key_prefix="pw").resolve_all_asset_specs()}
    columns = {
        key: [column.name for column in metadata["dagster/column_schema"].columns]
        for key, metadata in specs.items()
        if "dagster/column_schema" in metadata
    }
    code = {}
    for key, metadata in specs.items():
        [reference] = metadata["dagster/code_references"].code_references
        code[key.path[-1]] = Path(reference.file_path).name
        assert (
            Path(reference.file_path)
            .read_text()
            .splitlines()[reference.line_number - 1]
            .lstrip()
            .startswith(("def ", "@"))
        )
    assert (code["scored"], code["alignment"], code["catalog"]) == ("scored.py", "alignment.py", "catalog.py")
    for key, names in columns.items():
        sources = specs[key]["dagster/column_lineage"].deps_by_column
        assert sorted(sources) == sorted(names) and all(sources.values())
        for source in (source for of_column in sources.values() for source in of_column):
            assert source.asset_key in specs.keys() - {key}
            assert source.column_name in columns.get(source.asset_key, [source.column_name])
    assert len(columns) == 7


def test_a_labs_asset_takes_the_resource_by_its_type(built):
    @dg.asset
    def counted(pw_project: PointWorldResource):
        return dg.MaterializeResult(metadata={"clips": len(list(pw_project.clips(S0))), "home": pw_project.home})

    resources = build_definitions(key_prefix="pw").resources
    [made] = dg.materialize([counted], resources=resources).asset_materializations_for_node("counted")
    assert {name: item.value for name, item in made.metadata.items()} == {"clips": 6, "home": str(built.home)}


def test_sensors_return_their_new_partitions(world):
    world.cli("plan"), settle(world.home / "subsets/one.txt", PLAIN.uuid)
    shown = Shown()
    for sensor, keys in (("release_sensor", [S0, S1, S2]), ("subsets_sensor", ["one"])):
        shown.tick(sensor)
        assert [request.partition_keys for request in shown.last.dynamic_partitions_requests] == [keys]
