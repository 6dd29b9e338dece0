"""Writes a snapshot out: its table gives the writer its rows.

A snapshot that came as a file says only which clips. The source, the verdict and the other columns are the home's.
"""

from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cache, cached_property
from itertools import groupby
from pathlib import Path

import h5py
from pydantic import ValidationError

from pointworld_assets.clips.clip_source import Copies
from pointworld_assets.clips.folder import CHECKOUT, Layout
from pointworld_assets.clips.places import Digests, SnapshotBlobs
from pointworld_assets.clips.snapshot_store import Snapshot, StoredActions
from pointworld_assets.clips.stored import StoredShard
from pointworld_assets.clips.stored_episode import decode_joints, decode_payloads
from pointworld_assets.clips.verdict import Verdict
from pointworld_assets.datasets.description import Description, Provenance, Report
from pointworld_assets.datasets.destination import Destination, peek_at_folder
from pointworld_assets.datasets.recipe import IdList, Recipe, SplitListing
from pointworld_assets.datasets.supply import Supply
from pointworld_assets.datasets.writer import Actions, Part, Writer
from pointworld_assets.droid.fields import ROBOT_FIELDS, by_camera
from pointworld_assets.droid.flows import write_clip
from pointworld_assets.droid.ids import episode_of, key_of
from pointworld_assets.droid.manifest import FLOWS_SUFFIX
from pointworld_assets.droid.restoring import open_source
from pointworld_assets.engine.access import bare_row, folder_rows
from pointworld_assets.engine.action_files import Recordings
from pointworld_assets.engine.project import Project
from pointworld_assets.fetching.prices import Plan, Price
from pointworld_assets.fetching.route import JudgedShard
from pointworld_assets.snapshots.capture import extras_of
from pointworld_assets.snapshots.contents import chosen_by, digests_of, provenance_of, snapshot_source, verdict_on
from pointworld_assets.snapshots.gate_needs import flags_needed
from pointworld_assets.steps.release import pin_unless_pinned
from pointworld_assets.tables.schemas import ANNOTATIONS, Row
from pointworld_assets.tables.splits import in_split
from pointworld_assets.tables.table_sets import Tables
from pointworld_assets.training.actions import ClipActions, Gap
from pointworld_assets.training.index import MIXTURE
from pointworld_assets.transfer.sources import Source, abilities_of
from pointworld_assets.workspace.errors import PointWorldError, ShardsFailedError, UsageError
from pointworld_assets.workspace.files import Staging
from pointworld_assets.workspace.records import FORMAT, Model
from pointworld_assets.workspace.settings import Settings
from pointworld_assets.workspace.text import repeated_flag, some_of


class CheckoutFacts(Model):
    name: str


class Checkout(Writer):
    """`excluded` are shards to leave out."""

    kind = CHECKOUT
    command_name = "snapshot checkout"
    copies_flows = False

    def __init__(
        self,
        project: Project,
        snapshot: Snapshot,
        layout: Layout = "wds",
        with_misfits: bool = False,
        excluded: Collection[str] = (),
    ) -> None:
        project = project.for_dataset()
        super().__init__(project, layout)
        self._snapshot, self._version, self._excluded = snapshot, snapshot.version, sorted(excluded)
        self._shard_ids = [shard_id for shard_id in self._version.shards if shard_id not in excluded]
        self.with_misfits = with_misfits
        self.tar_size = self._version.settings["tar_size"]
        self.origin = project.pinned_origin if self._version.imported else self._recorded_origin
        if unknown := sorted(set(excluded) - set(self._version.shards)):
            raise UsageError(f"Snapshot {self._version.name} has no {some_of(unknown)} to exclude.")
        if excluded and not self._shard_ids:
            raise UsageError(f"--exclude leaves nothing of snapshot {self._version.name}.")

    def part_names(self) -> list[str]:
        return [MIXTURE] if self._has_own_order else self._shard_ids

    def command(self) -> list[str]:
        """The snapshot is this folder's recipe. The home's default settings may not let its clips through."""
        excluding = repeated_flag("--exclude", self._excluded)
        needed = self._flags_beyond_defaults
        return ["snapshot", "checkout", self._version.name, *excluding, *needed, "--format", self.layout, "--out"]

    def recipe_file(self, report: Report | None, rows: list[Row]) -> bytes:
        """It lists the clips, so it serves in a home that lacks the snapshot."""
        listed = rows or [row for shard_id in self._shard_ids for row in self._snapshot.contents(shard_id).values()]
        labels = {row["clip_id"]: row["split"] for row in listed}
        splits = SplitListing(test=in_split(labels, "test"), val=in_split(labels, "val"))
        clips = IdList(name=f"snapshot {self._version.name}", ids=list(labels))
        recipe = Recipe.model_validate({"list": clips, "split": splits, "format": self.layout})
        with suppress(ValidationError):  # A stranger's file may state anything.
            recipe = recipe.with_settings(self._version.settings)
        return (recipe.with_result(report) if report else recipe).to_bytes()

    def identity(self) -> object:
        return [self.command(), self.with_misfits]

    def prepare(self, place: Destination | None) -> None:
        with peek_at_folder(self.project, place, CHECKOUT) as out:
            earlier = out.receipt(CHECKOUT, CHECKOUT)
            if earlier and out.parts() and (earlier.facts["name"], earlier.inputs["format"]) != self._name_and_layout:
                raise UsageError(
                    f"{out.address} holds another checkout, of {earlier.facts['name']}. Choose a new or empty folder."
                )
        if self._version.imported:
            self._require_its_release()
        if needed := self._flags_needed(self.project.settings):
            raise PointWorldError(
                f"This home's gate would withhold clips of {self._version.name}, which was made under other settings. "
                f"Nothing was downloaded. Add {' '.join(needed)}"
            )

    def expect(self, name: str) -> Part:
        return self._part(name, judge=False)

    def choose(self, name: str) -> Part:
        """A home that lacks a shard's tables trusts a finished part."""
        part = self._part(name, judge=False)
        if part.certain or (self.out.is_current(name, self.inputs(part)) and not self._any_is_scanned(name)):
            return part
        return self._part(name, judge=True)

    def fill_all(self, plan: Plan) -> None:
        with self.out.staging(CHECKOUT) as staging:
            self.out.publish(
                CHECKOUT, CHECKOUT, staging, {"format": self.layout}, CheckoutFacts(name=self._version.name)
            )
        super().fill_all(plan)

    def copies(self, shard_id: str, digests: Digests) -> Copies:
        return snapshot_source(self._snapshot, SnapshotBlobs(self._snapshot, shard_id), digests, self.out)

    def verdict(self, shard_id: str) -> Verdict | None:
        if shard_id not in self._version.shards:
            return super().verdict(shard_id)
        return verdict_on(self.project, self._snapshot.shard(shard_id).entry)

    def write_prices(self, part: Part, supply: Supply) -> list[Price]:
        prices = super().write_prices(part, supply)
        for number, price in enumerate(prices if self._version.imported else ()):
            if not self.route.predict(price.shard_id):
                uuids = {row["episode_uuid"] for row in part.rows if row["shard_id"] == price.shard_id}
                prices[number] = self.route.price_to_judge(price.shard_id, uuids, price.keep_bytes)
        return prices

    def stage_flows(self, part: Part, supply: Supply, staging: Staging) -> None:
        """From the clips' arrays. What the snapshot has only in its tables is completed from the home's scan."""
        blobs = SnapshotBlobs(self._snapshot, part.name)
        scans = StoredShard(self.project.home, blobs.listing.entry).scanned_episodes
        for uuid, clip_ids in groupby((row["clip_id"] for row in part.rows), episode_of):
            listing, scan = blobs.episode(uuid), None if blobs.listing.episodes[uuid] else scans.get(uuid)
            extras = {clip_id: clip.extras for clip_id, clip in listing.clips.items()}
            extras |= {clip.id: extras_of(clip) for clip in (scan.clips if scan else ()) if not clip.problem}
            with staging.path(f"{uuid}{FLOWS_SUFFIX}") as path, h5py.File(path, "w", locking=False) as file:
                file.attrs.update({name: v for name, v in (scan or listing).attributes.items() if v is not None})
                for clip_id in clip_ids:
                    fields = decode_payloads(supply.read(part.name, clip_id))
                    robot = {name: fields[name] for name in ROBOT_FIELDS}
                    robot |= {name: decode_joints(content) for name, content in extras.get(clip_id, {}).items()}
                    write_clip(file, key_of(clip_id), robot, by_camera(fields))

    @cached_property
    def recordings(self) -> Recordings:
        return Recordings(self.project.trajectories, self._language)

    def instructions(self) -> Mapping[str, list[str]]:
        return self._language.instructions

    def actions(self, part: Part) -> Actions:
        """The snapshot's own, or a recording's if its commands are those that the snapshot knew."""
        inputs, from_recording = super().actions(part)
        rows = {row["clip_id"]: row for row in part.rows}

        at_hand = cache(lambda: self.recordings.are_on_disk(part.rows))

        @cache
        def stored(shard_id: str) -> dict[str, ClipActions]:
            blob = self._snapshot.shard(shard_id).actions
            return StoredActions.from_bytes(self._snapshot.blobs.read(blob), blob).clips if blob else {}

        def look_up(clip_id: str) -> ClipActions:
            row = rows[clip_id]
            if (found := stored(row["shard_id"]).get(clip_id)) and found.commands:
                found = found._replace(instructions=self.recordings.instructions_of(clip_id)).with_columns(row)
                # An earlier release's snapshot does not say which commands were sent, and must cost no download.
                return found.completed_by(from_recording(clip_id)) if found.sent is None and at_hand() else found
            found = from_recording(clip_id)
            if found.digest and row.get("actions_digest") not in (None, found.digest):
                return ClipActions(found.instructions, why_none=Gap.OTHER_COMMANDS, columns=found.columns)
            return found

        return [inputs, [row.get("actions_digest") for row in part.rows]], look_up

    def describe(self, pending: list[str]) -> Description:
        if failures := {name: outcome.failure for name, outcome in self.outcomes.items() if outcome.failure}:
            causes = " ".join(dict.fromkeys(failure.message for failure in list(failures.values())[:3]))
            lack = f"{self.out.address} lacks {some_of(list(failures))}. The rest is written. {causes}"
            raise ShardsFailedError(lack, (name for name, failure in failures.items() if failure.is_own))
        version, abouts = self._version, [outcome.facts.about for outcome in self.outcomes.values()]
        held = sum(len(outcome.facts.clips) for outcome in self.outcomes.values())
        refused, notes = [clip_id for about in abouts for clip_id in about["refused"]], []
        left_out = [] if self.with_misfits else refused
        if left_out:
            notes.append(f"Left out {len(left_out)} that {next(about['why'] for about in abouts if about['refused'])}")
            notes.append(f"They are {some_of(left_out)}. --with-misfits writes them too.")
        elif refused:
            notes.append(f"Warning: it holds {len(refused)} clips that the gate has since refused: {some_of(refused)}.")
        if self._excluded:
            notes.append(f"Left out {some_of(self._excluded)}, so this is not the whole snapshot.")
        added = (receipt.added for receipt in self.out.parts().values() if receipt and receipt.added)
        report = {
            "format": FORMAT,
            "snapshot": version.name,
            "revision": version.revision,
            "output": self.layout,
            "snapshot_id": version.id,
            "clips": held,
            "misfits": left_out,
            "with_other_commands": sum(one.gaps.get(Gap.OTHER_COMMANDS.value, 0) for one in added),
            "notes": notes,
        }
        facts = {
            "snapshot": version.name,
            "clips": held,
            "left out": len(left_out) or None,
            "excluded shards": ", ".join(self._excluded) or None,
        }
        return Description("A checkout of PointWorld-DROID", chosen_by(version) | facts, *self._terms(), report)

    def _part(self, name: str, judge: bool) -> Part:
        part = Part(name, [], {"refused": [], "why": ""})
        for shard_id in self._shard_ids if name == MIXTURE else [name]:
            blobs = SnapshotBlobs(self._snapshot, shard_id)
            rows = self._stored_rows(blobs)
            if not self._version.imported:
                verdict = verdict_on(self.project, blobs.listing.entry)
                refused = verdict.refused({clip_id: row["clip_digest"] for clip_id, row in rows.items()})
                why = "misfit, or whose shard the gate has since refused."
            elif not rows:
                continue
            else:
                uuids = set(map(episode_of, rows))
                judged = self.route.judge(shard_id, uuids) if judge else self.route.predict(shard_id)
                part.certain &= bool(judged and judged.certain)
                rows, refused, why = _as_judged(rows, judged) if judged else (rows, [], "")
            part.about = {"refused": part.about["refused"] + refused, "why": part.about["why"] or (refused and why)}
            part.rows += [row for clip_id, row in rows.items() if self.with_misfits or clip_id not in refused]
        if name == MIXTURE:
            part.rows.sort(key=lambda row: row["position"] or 0)
        part.waiting = [] if self.with_misfits else set(map(episode_of, part.about["refused"]))
        return part

    def _stored_rows(self, blobs: SnapshotBlobs) -> dict[str, Row]:
        shard_id, rows = blobs.listing.entry.shard_id, {}
        judged, clips = (
            {row["clip_id"]: row for row in self._snapshot.rows(t, shard_id)} for t in ("alignment", "clips")
        )
        scenes = {row["episode_uuid"]: row["scene_path"] for row in self._snapshot.rows("episodes", shard_id)}
        # What neither the snapshot nor the home knows of a clip, the folder learned when it was written.
        digests, written = digests_of(self._snapshot, blobs), self.out.clips(shard_id)
        for clip_id, listed in blobs.contents.items():
            row = bare_row(shard_id, clip_id) | judged.get(clip_id, {}) | clips.get(clip_id, {}) | listed
            named = {
                "shard_id": shard_id,
                "episode_uuid": episode_of(clip_id),
                "scene_path": scenes.get(episode_of(clip_id)),
            }
            rows[clip_id] = row | named | {"clip_digest": digests[clip_id] or written.get(clip_id)}
        return rows

    def _flags_needed(self, settings: Settings) -> list[str]:
        """Only a snapshot that came as a file is judged again."""
        is_judged = self._version.imported and not self.with_misfits
        return flags_needed(self._snapshot, self._shard_ids, settings) if is_judged else []

    @cached_property
    def _flags_beyond_defaults(self) -> list[str]:
        return self._flags_needed(Settings.model_validate({}))

    def _any_is_scanned(self, name: str) -> bool:
        return any(map(self.route.predict, self._shard_ids if name == MIXTURE else [name]))

    def _require_its_release(self) -> None:
        project, version = self.project, self._version
        project.trajectories.validate()
        pin_unless_pinned(project, project.listener.say)
        split, present = project.fetch_split(), {shard_id: entry.digest for shard_id, entry in project.entries.items()}
        if changed := [one for one in self._shard_ids if self._snapshot.shard(one).entry.digest != present.get(one)]:
            raise ShardsFailedError(
                f"The package of {some_of(changed)} at this home's SOURCE is not the one that {version.name} was made "
                f"from. Give a new home a SOURCE with the revision {version.revision}; on the Hub, add @REVISION.",
                changed if changed != self._shard_ids else (),
            )
        contents = {} if version.id else self._snapshot.contents()
        if moved := [clip_id for clip_id, row in contents.items() if split.label(clip_id) != row["split"]]:
            raise PointWorldError(
                f"{version.name} has no id, so only this home's SPLIT can prove its splits, and that differs for "
                f"{some_of(moved)}. Set the SPLIT that `snapshot show` gives, or ask for the file again."
            )

    def _recorded_origin(self) -> tuple[Source, str]:
        # A folder may have moved to where SOURCE points now; the checksums will tell.
        version, settings = self._version, self.project.settings
        is_gone = abilities_of(version.source).on_disk and not Path(version.source).is_dir()
        address = settings.source if is_gone and abilities_of(settings.source).own_copy else version.source
        return open_source(address, settings, self.project.listener.say), version.revision

    def _terms(self) -> tuple[Provenance, dict[str, bytes]]:
        version, provenance = self._version, provenance_of(self._version)
        if version.imported:
            return provenance._replace(synthetic=self.project.manifest.synthetic), self.project.licences()
        return provenance, {name: self._snapshot.blobs.read(blob) for name, blob in version.licences.items()}

    @property
    def _name_and_layout(self) -> tuple[str, str]:
        return self._version.name, self.layout

    @cached_property
    def _has_own_order(self) -> bool:
        """Whether it was made of a mixture, whose tars a checkout gives again."""
        rows = self._snapshot.contents(self._shard_ids[0]).values()
        return self.layout == "wds" and any(row.get("position") is not None for row in rows)

    @cached_property
    def _language(self) -> Tables:
        """The snapshot's instructions, or the home's if it has none."""
        if self._version.tables.get(ANNOTATIONS.name):
            return self._snapshot
        for note in self.project.fetch_instructions():
            self.project.listener.say(note)
        return self.project.tables


def _as_judged(rows: dict[str, Row], judged: JudgedShard) -> tuple[dict[str, Row], list[str], str]:
    """A stranger's rows with the home's own columns, the clips that its gate does not pass, and why."""
    labels, own = {clip_id: row["split"] for clip_id, row in rows.items()}, {}
    for row in folder_rows(judged.shard, labels, judged.alignment):
        stated = {name: rows[row["clip_id"]].get(name) for name in ("actions_digest", "position")}
        own[row["clip_id"]] = row | stated | {"clip_digest": rows[row["clip_id"]]["clip_digest"] or row["clip_digest"]}
    usable = set(judged.usable(set(map(episode_of, rows))))
    refused = [clip_id for clip_id in rows if clip_id not in usable]
    cause = judged.refusal or (refused and own[refused[0]].get("reason")) or "there is no such clip"
    return own, refused, f"this home's gate does not pass: {cause}"
