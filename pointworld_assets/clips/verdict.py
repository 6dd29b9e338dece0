"""The one verdict: what the gate has recorded of a shard's clips, by whatever route. It fails closed."""

import math
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from pydantic import Field

from pointworld_assets.clips.legacy import FOUND_BY_SUBSET, FoundBySubset
from pointworld_assets.clips.stored import GATE, SCAN, StoredShard
from pointworld_assets.droid.fields import FRAMES
from pointworld_assets.droid.gate import OFF_STRIDE, Grade, Judgement
from pointworld_assets.droid.judging import GateFacts
from pointworld_assets.tables.schemas import Row
from pointworld_assets.workspace.errors import DamagedError
from pointworld_assets.workspace.files import Bytes, digest_bytes
from pointworld_assets.workspace.records import Record

_JOINT_BYTES = FRAMES * 7 * 4
_FEW = 0.5
_MISFITS = "misfits.known"


class _KnownMisfits(Record):
    """The clips that are off the stride. It outlives the verdict, so a lost receipt or trajectory clears none."""

    reasons: dict[str, str]
    verdicts: dict[str, Grade] = Field(default_factory=dict)
    """A clip that is not listed is a `misfit`."""
    joints: list[str]
    """A digest of each misfit's id and joints. It stays when a later package corrects the clip."""


class Verdict:
    def __init__(self, shard: StoredShard, overruled: str | None = None) -> None:
        """`overruled` says why the recorded verdict no longer clears any clip."""
        self._shard = shard
        self._overruled = overruled
        self.receipt = shard.all_receipts.get(GATE)
        self.facts = self.receipt.facts_as(GateFacts) if self.receipt else None

    def refusal(self, clip_id: str = "", joints: Bytes = b"") -> str | None:
        """Why the clip must not be used, or without one, why none of the shard's may. None if it was never judged.

        All that hands out clips asks this. `joints` are those of a copy at hand.
        """
        if self.blocked and ((self.facts and self.facts.doubts_all) or self.found_by_subset):
            return self.block_notice
        if self._overruled:
            return self._overruled
        if self.unreadable:
            return f"the verdict on {self._shard.id} cannot be read: `pointworld-assets verify`, then `run`, renews it"
        if _joints_digest(clip_id, joints) in self._known.joints:
            return "this copy has joints that misfit"
        if not (known := self.off_stride.get(clip_id)):
            return None
        return f"it misfits: {known.reason}" if known.verdict == "misfit" else known.reason

    def refused(self, clip_ids: Iterable[str]) -> list[str]:
        return list(filter(self.refusal, clip_ids)) if self.refuses_some else []

    @property
    def refuses_some(self) -> bool:
        return bool(self.refusal() or self.off_stride)

    @cached_property
    def blocked(self) -> str | None:
        """Why the gate blocked the shard when it last judged it."""
        if self.facts:
            return self.facts.blocked
        return self.found_by_subset.reason if self.found_by_subset else None

    @cached_property
    def found_by_subset(self) -> FoundBySubset | None:
        if FOUND_BY_SUBSET not in self._shard.records:
            return None
        found = FoundBySubset.load_if_sound(self._shard.home.receipt_path(self._shard.id, FOUND_BY_SUBSET))
        return found or FoundBySubset()

    @cached_property
    def _known(self) -> _KnownMisfits:
        known = _KnownMisfits.load_if_sound(self._shard.home.receipt_path(self._shard.id, _MISFITS))
        return known or _KnownMisfits(reasons={}, joints=[])

    @property
    def covers_scan(self) -> bool:
        """Whether it is about the files that are scanned now, under whatever settings."""
        scan = self._shard.all_receipts.get(SCAN)
        return bool(self.receipt and scan and self._shard.scanned and self.receipt.inputs["scan"] == scan.version)

    @property
    def has_rows(self) -> bool:
        """Whether the table `alignment` has a row for each scanned clip, and is not known to be damaged."""
        return self.covers_scan and not self.unreadable

    @cached_property
    def off_stride(self) -> dict[str, Judgement]:
        """Each clip that is known to misfit or to have dropped frames, as far as that can be read."""
        known = self._known
        earlier = {one: Judgement(known.verdicts.get(one, "misfit"), reason) for one, reason in known.reasons.items()}
        return earlier | (self._listed_off_stride or {})

    @cached_property
    def _listed_off_stride(self) -> dict[str, Judgement] | None:
        has_some = any(map(self.facts.verdicts.get, OFF_STRIDE)) if self.facts else self._shard.has_table(GATE)
        try:
            return off_stride_among(self._shard.table(GATE)) if has_some else {}
        except DamagedError:
            return None

    @cached_property
    def unreadable(self) -> bool:
        if self.receipt:
            return bool(self.receipt.void) or self._listed_off_stride is None
        return bool(self._shard.records & {GATE, _MISFITS}) or self._shard.has_table(GATE)

    @property
    def block_notice(self) -> str:
        return f"{self._shard.id} is blocked by the gate: {self.blocked}"

    @property
    def explanation(self) -> str:
        """For a blocked shard: why, an example, and the way out."""
        worst = self.facts.worst if self.facts else []
        example = f" For one, {worst[0].clip_id}: {worst[0].reason}." if worst else ""
        return f"{self.block_notice}.{example} {self.way_out}"

    @property
    def why_withheld(self) -> str | None:
        """The refusal of the whole shard, with an example and the way out where it is blocked."""
        return self.refusal() and (self.explanation if self.blocked else self.refusal())

    @property
    def way_out(self) -> str:
        if not self.facts or GATE not in self._shard.receipts:
            return "A subset found that in a few episodes; `run` judges the whole shard."
        if self.facts.blocked_by == "dropped_frames":
            return f"`subset --find \"shard_id = '{self._shard.id}'\"` takes its other clips."
        if not (share := self.share_to_pass):
            return f"Is TRAJECTORIES right? It was {self.facts.trajectories_at}."
        advice = f"MISFIT_SHARE={share:g} lets the other clips through: add --misfit-share {share:g}."
        if share < _FEW:
            return advice
        doubt = "So many misfits suggest a wrong MAX_STRIDE, or trajectories of other episodes."
        return f"{doubt} If not, {advice}" if share < 1 else doubt

    @property
    def share_to_pass(self) -> float | None:
        """If misfits block the shard, the least MISFIT_SHARE in three decimals with which they would not."""
        if not self.facts or GATE not in self._shard.receipts:
            return None
        misfits, total = self.facts.verdicts["misfit"], sum(self.facts.verdicts.values())
        blocks = misfits and misfits / total > self._shard.receipts[GATE].inputs["MISFIT_SHARE"]
        return math.ceil(1000 * misfits / total) / 1000 if blocks else None

    def remember(self, rows: list[Row], blocked: str | None) -> None:
        """Note the clips that a new verdict finds off the stride, before it is published."""
        shard, found = self._shard, off_stride_among(rows)
        clips = shard.scanned_clips.values()
        judged = {clip.id: _joints_digest(clip.id, clip.joints.get("joint_positions", b"?")) for clip in clips}
        known = {clip_id: one for clip_id, one in self.off_stride.items() if clip_id not in judged} | found
        joints = set(self._known.joints).difference(judged.values()).union(judged[clip_id] for clip_id in found)
        if known or joints:
            record = _KnownMisfits(
                reasons={clip_id: str(one.reason) for clip_id, one in known.items()},
                verdicts={clip_id: one.verdict for clip_id, one in known.items()},
                joints=sorted(joints),
            )
            shard.home.save_record(shard.id, _MISFITS, record)
        else:
            Path(shard.home.receipt_path(shard.id, _MISFITS)).unlink(missing_ok=True)
        if not blocked or any(one.verdict == "misfit" for one in found.values()):
            Path(shard.home.receipt_path(shard.id, FOUND_BY_SUBSET)).unlink(missing_ok=True)


def off_stride_among(rows: list[Row]) -> dict[str, Judgement]:
    return {row["clip_id"]: Judgement(row["verdict"], row["reason"]) for row in rows if row["verdict"] in OFF_STRIDE}


def _joints_digest(clip_id: str, joints: Bytes) -> str:
    """Of the raw array, or of its `.npy` form."""
    return digest_bytes(clip_id.encode() + bytes(joints[-_JOINT_BYTES:]))
