"""What SQL can read. A home, a snapshot and an output folder each have a set of tables.

A home makes `inventory` and DROID's instructions when something first needs them.
"""

import mmap
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path

from pointworld_assets.droid.annotations import fetch_annotations, local_file, parse_annotations
from pointworld_assets.droid.ids import Spelling, date_of, episode_path, lab_of
from pointworld_assets.tables.schemas import ANNOTATIONS, INVENTORY, STORED_INVENTORY, Row
from pointworld_assets.tables.splits import Split, load_split, split_on_disk
from pointworld_assets.tables.user_table import (
    EDITED,
    NO_REVIEWS,
    REVIEWS,
    UserTable,
    as_written,
    code_digest_now,
    damaged_table,
    stored_versions,
    user_tables,
    way_to_measure,
)
from pointworld_assets.workspace.errors import DamagedError, PointWorldError, UsageError, explain, without_secrets
from pointworld_assets.workspace.files import digest_bytes, digest_value, stamp, write_atomic
from pointworld_assets.workspace.home import Home, Inputs, Receipt, Store, table_name
from pointworld_assets.workspace.records import Model

ANNOTATIONS_STEP = "annotations"
ANNOTATIONS_COPY = "release/annotations.parquet"
CODE_VERSION = 1
_STEP, _RELEASE = "inventory", "release"
_FILE = table_name(_STEP, _RELEASE)
_CODE_VERSION = 1
EVERY_COLUMN = "*"
ALL_OF_THEM = -1
"""As a number of test clips: the split takes whole episodes, so only the flows file tells how many."""


class Coverage(str):
    """The note on how many episodes have an instruction. It matters only to a search that finds too few."""


class AnnotationsFacts(Model):
    source: str
    revision: str
    episodes: int
    instructed: int
    """How many of the release's episodes have an instruction."""

    @property
    def coverage(self) -> str:
        return Coverage(f"{self.instructed:,} of {self.episodes:,} episodes have an instruction.")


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
    from pointworld_assets.droid.manifest import load_release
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


def inventory_file(home: Home, store: Store) -> Path | None:
    """Made in `store` on first use, from files that the home has. None without a release."""
    release = home.receipt(_RELEASE, _RELEASE)
    if not release:
        return None
    inputs = {
        "release": digest_value([release.version, release.facts, str(release.time)]),
        "code version": _CODE_VERSION,
    }
    if current := next((s for s in (home, store) if not s.why_outdated(s.receipt(_STEP, _STEP), inputs)), None):
        return current.root / _FILE
    from pointworld_assets.droid.manifest import load_release
    from pointworld_assets.tables.parquet import encode_table

    if not (pinned := load_release(home)):
        return None
    with store.staging(_STEP) as staging:
        rows = (
            _row(home, entry.shard_id, uuid) for entry in pinned.manifest.entries.values() for uuid in entry.episodes
        )
        staging.write(_FILE, encode_table(STORED_INVENTORY, rows))
        store.publish(_STEP, _STEP, staging, inputs)
    return store.root / _FILE


def _row(home: Home, shard_id: str, uuid: str) -> Row:
    from pointworld_assets.droid.calibration import read_calibration

    row: Row = {"episode_uuid": uuid, "shard_id": shard_id, "lab": lab_of(uuid), "date": date_of(uuid)}
    with suppress(DamagedError, FileNotFoundError):  # The `cameras` step reports these.
        calibration = read_calibration(home.root, uuid, with_poses=False)
        row |= {"scene_path": calibration.scene_path or None, "final_loss": calibration.final_loss}
        if tail := episode_path(calibration.scene_path):
            row |= {"episode_path": tail, "success": {"success": True, "failure": False}.get(tail.split("/")[1])}
    return row


class Tables(ABC):
    emptiness = "they were not kept here"

    def __init__(self) -> None:
        self.notes: list[str] = []
        """What the reader of an answer should know."""

    @abstractmethod
    def files(self, table: str) -> list[Path]: ...

    @property
    def own(self) -> Mapping[str, UserTable]:
        return {}

    @property
    def queryable(self) -> Mapping[str, UserTable]:
        """The user's tables, which for SQL always include the reviews."""
        return {**self.own, REVIEWS: self.own.get(REVIEWS, NO_REVIEWS)}

    def borrows(self, table: str) -> bool:
        """Whether the table is from elsewhere, and so may have rows about other clips."""
        return False

    def note(self, message: str) -> None:
        if message not in self.notes:
            self.notes.append(message)

    def prepare(self, columns: Collection[str]) -> None:
        """Fetch what these columns of `inventory` need."""
        return

    def state_of(self, shard_id: str) -> str | None:
        return None

    def test_clips_of(self, uuid: str) -> int | None:
        return None

    def all_rows(self, table: str) -> Iterator[Row]:
        from pointworld_assets.tables.parquet import read_rows

        return (row for path in self.files(table) for row in read_rows(path))

    @cached_property
    def spelled(self) -> Spelling:
        """Turns an id or a scene path, as a person has it, into the release's id."""
        uuids = {row["episode_uuid"] for row in self.all_rows("manifest")}
        return Spelling(uuids, lambda: {row["episode_uuid"]: row["scene_path"] for row in self.all_rows("inventory")})

    @cached_property
    def instructions(self) -> dict[str, list[str]]:
        """By uuid in lower case, as far as they have been fetched."""
        return {row["uuid"]: row["texts"] for row in self.all_rows(ANNOTATIONS.name)}


class HomeTables(Tables):
    emptiness = "no shard has been run yet, or none has passed the gate. `run` fills them; `inventory` needs no run"

    def __init__(self, home: Home, state_of: Callable[[str], str]) -> None:
        super().__init__()
        self.home = home
        self._state_of = cache(state_of)
        self._held: dict[str, mmap.mmap] = {}

    def files(self, table: str) -> list[Path]:
        home = self.home
        if table == INVENTORY.name:
            return list(filter(None, [inventory_file(home, self._store)]))
        if table == ANNOTATIONS.name:
            stores = [store for store in (home, self._store) if current_annotations(home, store)]
            return [stores[0].root / ANNOTATIONS_COPY] if stores else []
        if table in self.own:
            if outdated := self.outdated_rows(self.own[table]) or self._edited_rows(self.own[table]):
                self.note(outdated)
            return [self._copy_of(table)] if self.own[table].rows_digest else self.own[table].files(home)
        if table == REVIEWS and stored_versions(home, table):  # Going on without them would let rejects through.
            raise damaged_table(home, table)
        return home.table_files(table)

    @cached_property
    def own(self) -> Mapping[str, UserTable]:
        """A table that is one file is held as it is now, whatever is saved over it later."""
        found = {name: as_written(self.home, own) for name, own in user_tables(self.home).items()}
        for own in (own for own in found.values() if own.rows_digest):
            with suppress(OSError, ValueError), own.files(self.home)[0].open("rb") as file:
                self._held[own.name] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return found

    def reload_measurements(self) -> None:
        now = user_tables(self.home)
        self.own = {name: self.own.get(name, own) if own.rows_digest else own for name, own in now.items()}

    def _copy_of(self, table: str) -> Path:
        if not (path := self._scratch / f"{table}.parquet").exists():
            if table not in self._held or digest_bytes(memoryview(self._held[table])) != self.own[table].rows_digest:
                raise damaged_table(self.home, table)
            write_atomic(path, memoryview(self._held[table]))
        return path

    def receipts_of(self, own: UserTable) -> dict[str, Receipt]:
        """A measurement's, by the shards that have its rows."""
        if own.kind != "measurement":
            return {}
        found = ((path.stem, self.home.receipt(path.stem, own.name)) for path in own.files(self.home))
        return {shard_id: receipt for shard_id, receipt in found if receipt}

    def outdated_shards(self, own: UserTable) -> list[str]:
        """Those whose rows are of another version of a measurement."""
        return [one for one, receipt in self.receipts_of(own).items() if receipt.inputs["code version"] != own.version]

    def outdated_rows(self, own: UserTable) -> str | None:
        old = len(self.outdated_shards(own))
        advice = way_to_measure(self.home, own)
        return f"In {old} shards, {own.name} is not of version {own.version}. {advice}" if old else None

    def _edited_rows(self, own: UserTable) -> str | None:
        now = code_digest_now(self.home, own)
        facts = (receipt.facts for receipt in (self.receipts_of(own).values() if now else ()))
        count = sum(one["rows"] for one in facts if one.get("code_digest") not in (None, now))
        return f"{count} {EDITED.format(own.name)}." if count else None

    def prepare(self, columns: Collection[str]) -> None:
        """A column that is only one of all does not stop the query if it cannot be had."""
        needs = {
            "instructions": self._fetch_instructions,
            "test_clips": self._fetch_split,
            "has_test_clips": self._fetch_split,
        }
        for column, fetch in needs.items() if self.home.receipts.is_dir() else ():
            if column in columns:
                fetch()
            elif EVERY_COLUMN in columns and column != "has_test_clips":
                try:
                    fetch()
                except PointWorldError as error:
                    self.note(f"The column {column} is empty. {error}")

    def state_of(self, shard_id: str) -> str:
        return self._state_of(shard_id)

    def test_clips_of(self, uuid: str) -> int | None:
        if not self.split:
            return None
        return ALL_OF_THEM if self.split.tests_all_of(uuid) else self.split.test_clip_count([uuid]) or 0

    def _fetch_instructions(self) -> None:
        home = self.home
        if home.settings.annotations == "none":
            self.note("ANNOTATIONS is none, so no episode has an instruction.")
            return
        if not (receipt := current_annotations(home, home) or current_annotations(home, self._store)):
            receipt = store_annotations(home, self._store)
            vars(self).pop("instructions", None)
        if (facts := receipt.facts_as(AnnotationsFacts)).instructed < facts.episodes:
            self.note(facts.coverage)

    def _fetch_split(self) -> None:
        self.split = self.split or load_split(self.home)

    @cached_property
    def split(self) -> Split | None:
        """What `inventory` counts test clips by. A recipe may set its own."""
        return split_on_disk(self.home)

    @cached_property
    def _store(self) -> Store:
        """Where tables that are made on first use go."""
        return self.home if self.home.writable else Store(self._scratch)

    @cached_property
    def _scratch(self) -> Path:
        self._cleanup = tempfile.TemporaryDirectory()
        return Path(self._cleanup.name)
