"""The `annotations` step: DROID's instructions as a table, fetched when something first needs them."""

from pointworld_assets.droid.annotations import fetch_annotations, local_file, parse_annotations
from pointworld_assets.tables.schemas import ANNOTATIONS
from pointworld_assets.workspace.digests import digest_value, stamp
from pointworld_assets.workspace.errors import PointWorldError, UsageError, explain, without_secrets
from pointworld_assets.workspace.home import Home
from pointworld_assets.workspace.records import Model
from pointworld_assets.workspace.store import Inputs, Receipt, Store

ANNOTATIONS_STEP = "annotations"
ANNOTATIONS_COPY = "release/annotations.parquet"
CODE_VERSION = 1


class AnnotationsFacts(Model):
    source: str
    revision: str
    episodes: int
    instructed: int
    """How many of the release's episodes have an instruction."""

    @property
    def coverage(self) -> str:
        return f"{self.instructed:,} of {self.episodes:,} episodes have an instruction."


def current_annotations(home: Home, store: Store) -> Receipt | None:
    """What was fetched earlier serves while its file is out of reach, and for a command that lacks the setting."""
    receipt, settings = store.receipt(ANNOTATIONS_STEP, ANNOTATIONS_STEP), home.settings
    if not receipt or settings.annotations == "none":
        return None
    inputs = _inputs(home)
    taken_as_it_is = not settings.was_given("annotations") or not inputs["ANNOTATIONS"]
    return None if store.why_outdated(receipt, receipt.inputs if taken_as_it_is else inputs) else receipt


def store_annotations(home: Home, store: Store, run_id: str | None = None) -> Receipt:
    """`store` is the home, unless this user may only read that."""
    from pointworld_assets.droid.pinned import load_release
    from pointworld_assets.tables.parquet import encode_table

    address = home.settings.annotations
    if address == "none":
        raise UsageError("ANNOTATIONS is none, so there are no instructions to fetch.")
    with store.staging(ANNOTATIONS_STEP) as staging:
        if receipt := current_annotations(home, store):
            return receipt
        inputs = _inputs(home)
        try:
            content, revision = fetch_annotations(home.settings)
            found = parse_annotations(content, address)
        except PointWorldError as error:
            raise type(error)(
                f"Cannot get DROID's instructions: {explain(error)} Set ANNOTATIONS to a copy of the file, or to none."
            ) from error
        rows = ({"uuid": uuid, "texts": texts} for uuid, texts in sorted(found.items()))
        staging.write(ANNOTATIONS_COPY, encode_table(ANNOTATIONS, rows))
        episodes = release.manifest.shard_by_episode if (release := load_release(home)) else {}
        instructed = sum(uuid.lower() in found for uuid in episodes)
        facts = AnnotationsFacts(
            source=without_secrets(address), revision=revision, episodes=len(episodes), instructed=instructed
        )
        return store.publish(ANNOTATIONS_STEP, ANNOTATIONS_STEP, staging, inputs, facts, run_id=run_id)


def _inputs(home: Home) -> Inputs:
    address = home.settings.annotations
    path = local_file(address)
    return {"ANNOTATIONS": list(stamp(path) or ()) if path else digest_value(address), "code version": CODE_VERSION}
