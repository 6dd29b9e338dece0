"""The one verdict: what the gate has recorded of a clip, which is an id and a digest. It fails closed."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

from pydantic import Field

from pointworld_assets.clips.stored import GATE, RESTORE, SCAN, StoredShard
from pointworld_assets.droid.gate import OFF_STRIDE, Grade, Judgement
from pointworld_assets.droid.ids import FRAMES, episode_of
from pointworld_assets.droid.judging import GateFacts
from pointworld_assets.tables.schemas import Row
from pointworld_assets.workspace.errors import BlockedError, DamagedError
from pointworld_assets.workspace.files import Bytes, digest_bytes
from pointworld_assets.workspace.records import Record

_JOINT_BYTES = FRAMES * 7 * 4
_FEW = 0.5
MISFITS = "misfits.known"


class KnownMisfits(Record):
    """The clips that are off the stride. It outlives the verdict, so a lost receipt or trajectory clears none."""

    reasons: dict[str, str] = Field(default_factory=dict)
    """By clip, or by episode where its clips are not known."""
    verdicts: dict[str, Grade] = Field(default_factory=dict)
    """A clip that is not listed is a `misfit`."""
    digests: dict[str, list[str]] = Field(default_factory=dict)
    """The bytes that were off the stride, by clip. They stay when a later package corrects it."""
    joints: list[str] = Field(default_factory=list)
    """The same, by a digest of the id and the joints. That also knows a copy whose other fields were changed."""
    blocked: str | None = None
    """Why misfits cast doubt on the whole shard."""
    has_gaps: bool = False
    """The record was once damaged, so any copy but the one that was judged last may be a misfit."""


class Verdict:
    def __init__(self, shard: StoredShard, overruled: str | None = None) -> None:
        """`overruled` says why the recorded verdict no longer clears any clip."""
        self.shard = shard
        self._overruled = overruled
        self.receipt = shard.receipts.get(GATE)
        self.facts = self.receipt.facts_as(GateFacts) if self.receipt else None

    def refusal(self, clip_id: str = "", digest: str | None = None, joints: Bytes = b"") -> str | None:
        """Why a clip must not be used, or without one, why none of the shard's may. None if it was never judged.

        All that hands out clips asks this. A copy without a `digest` is taken for the one that was judged last.
        """
        if digest in self.known.digests.get(clip_id, ()) and clip_id not in self.off_stride:
            return "this copy misfits, though a later package has corrected the clip"
        if _joints_digest(clip_id, joints) in self.known.joints:
            return "this copy has joints that misfit"
        if clip_id and self.known.has_gaps and (not self.covers_scan or self._is_another_copy(clip_id, digest)):
            return f"the record of {self.shard.id}'s misfits was damaged, and this copy has not been judged since"
        if not (cause := self._why_all_refused or self._why_off_stride(clip_id)):
            return None
        was_refused = digest in self.known.digests.get(clip_id, ())
        return cause if was_refused or not self._is_another_copy(clip_id, digest) else None

    def refusal_of_copy(self, clip_id: str, digest: str | None, joints: Bytes = b"") -> str | None:
        """The same for a copy outside the home, which is not taken for the one that was judged last."""
        is_unknown = not digest and not joints and clip_id in self.known.digests
        doubt = "an earlier package's copy misfits, and this one has too few fields to be told from that"
        return self.refusal(clip_id, digest, joints) or (doubt if is_unknown else None)

    def require_unrefused(self, clip_id: str, digest: str | None, joints: Bytes = b"") -> None:
        """For a clip that is about to be copied."""
        if refusal := self.refusal_of_copy(clip_id, digest, joints):
            raise BlockedError(
                f"A source holds {clip_id}, which the gate has refused: {refusal}. Make that source again."
            )

    def refused(self, clips: Mapping[str, str | None]) -> list[str]:
        """Those of these clips, given with their digests, that are of this shard and must not be used."""
        if not self.refuses_some:
            return []
        uuids = set(self.shard.entry.episodes)
        own = (one for one in clips if episode_of(one) in uuids or one in self.known.digests)
        return [clip_id for clip_id in own if self.refusal_of_copy(clip_id, clips[clip_id])]

    def clears(self, clip_id: str, digest: str | None) -> bool:
        """Whether a recording has shown that this very clip fits."""
        if not self.has_rows or self.refusal(clip_id, digest) or self._is_another_copy(clip_id, digest):
            return False
        return clip_id in self._fitting and bool(digest or clip_id not in self.known.digests)

    @property
    def refuses_some(self) -> bool:
        return bool(self._why_all_refused or self.off_stride or self.known.digests or self.known.has_gaps)

    @cached_property
    def blocked(self) -> str | None:
        """Why the gate blocked the shard when it last judged it."""
        if self.facts:
            return self.facts.blocked
        return None if RESTORE in self.shard.receipts else self.known.blocked

    @cached_property
    def known(self) -> KnownMisfits:
        path = Path(self.shard.home.receipt_path(self.shard.id, MISFITS))
        return KnownMisfits.load_if_sound(path) or KnownMisfits(has_gaps=path.exists())

    @cached_property
    def _why_all_refused(self) -> str | None:
        if self.facts and self.facts.doubts_all:
            return self.block_notice
        if self.known.blocked:
            return f"{self.shard.id} is blocked by the gate: {self.known.blocked}"
        if self.unreadable and not self._overruled:
            return f"the verdict on {self.shard.id} cannot be read: `pointworld-assets verify`, then `run`, renews it"
        return self._overruled

    def _why_off_stride(self, clip_id: str) -> str | None:
        if not (known := self.off_stride.get(clip_id)):
            return None
        return f"it misfits: {known.reason}" if known.verdict == "misfit" else known.reason

    def _is_another_copy(self, clip_id: str, digest: str | None) -> bool:
        """Whether it is known to have other bytes than those that were judged last."""
        if not (digest and self.covers_scan):
            return False
        try:
            return self.shard.digests.get(clip_id, "") not in (None, digest)
        except (DamagedError, OSError):
            return False

    @cached_property
    def _fitting(self) -> set[str]:
        return {row["clip_id"] for row in self.shard.table(GATE) if row["verdict"] in ("fits", "jitter")}

    @property
    def covers_scan(self) -> bool:
        """Whether it is about the files that are scanned now, under whatever settings."""
        scan = self.shard.receipts.get(SCAN)
        return bool(self.receipt and scan and self.shard.scanned and self.receipt.inputs["scan"] == scan.version)

    @property
    def has_rows(self) -> bool:
        """Whether the table `alignment` has a row for each scanned clip, and is not known to be damaged."""
        return self.covers_scan and not self.unreadable

    @cached_property
    def off_stride(self) -> dict[str, Judgement]:
        """Each clip that is known to misfit or to have dropped frames, as far as that can be read."""
        known = self.known
        earlier = {one: Judgement(known.verdicts.get(one, "misfit"), reason) for one, reason in known.reasons.items()}
        return earlier | (self._listed_off_stride or {})

    @cached_property
    def _listed_off_stride(self) -> dict[str, Judgement] | None:
        has_some = any(map(self.facts.verdicts.get, OFF_STRIDE)) if self.facts else self.shard.has_table(GATE)
        try:
            return off_stride_among(self.shard.table(GATE)) if has_some else {}
        except DamagedError:
            return None

    @cached_property
    def unreadable(self) -> bool:
        if self.receipt:
            return bool(self.receipt.void) or self._listed_off_stride is None
        was_judged = MISFITS in self.shard.records or self.shard.has_table(GATE)
        return GATE in self.shard.records or (was_judged and RESTORE in self.shard.receipts)

    @property
    def block_notice(self) -> str:
        return f"{self.shard.id} is blocked by the gate: {self.blocked}"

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
        if not self.facts:
            return "`run` judges the shard again."
        if self.facts.blocked_by == "dropped_frames":
            return f"`subset --find \"shard_id = '{self.shard.id}'\"` takes its other clips."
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
        if not self.facts:
            return None
        misfits, total = self.facts.verdicts["misfit"], sum(self.facts.verdicts.values())
        blocks = misfits and misfits / total > self.shard.receipts[GATE].inputs["MISFIT_SHARE"]
        return self.facts.least_misfit_share if blocks else None

    def remember(self, rows: list[Row], facts: GateFacts) -> None:
        """Note the clips that a new verdict finds off the stride, before it is published."""
        shard, found, earlier = self.shard, off_stride_among(rows), self.known
        clips = shard.scanned_clips.values()
        judged = {clip.id: _joints_digest(clip.id, clip.joints.get("joint_positions", b"?")) for clip in clips}
        unjudged = self.off_stride.keys() - judged.keys() - shard.scanned_episodes.keys()
        known = {name: self.off_stride[name] for name in sorted(unjudged)} | found
        digests = {one: set(listed) - {shard.digests.get(one)} for one, listed in earlier.digests.items()}
        for clip_id in found:
            digests.setdefault(clip_id, set()).update(filter(None, [shard.digests[clip_id]]))
        record = KnownMisfits(
            reasons={name: str(one.reason) for name, one in known.items()},
            verdicts={name: one.verdict for name, one in known.items()},
            digests={clip_id: sorted(listed) for clip_id, listed in digests.items() if listed},
            joints=sorted(set(earlier.joints).difference(judged.values()).union(map(judged.__getitem__, found))),
            blocked=facts.blocked if facts.doubts_all else None,
            has_gaps=earlier.has_gaps,
        )
        if record != KnownMisfits():
            shard.home.save_record(shard.id, MISFITS, record)
        else:
            Path(shard.home.receipt_path(shard.id, MISFITS)).unlink(missing_ok=True)


def off_stride_among(rows: list[Row]) -> dict[str, Judgement]:
    return {row["clip_id"]: Judgement(row["verdict"], row["reason"]) for row in rows if row["verdict"] in OFF_STRIDE}


def _joints_digest(clip_id: str, joints: Bytes) -> str:
    """Of the raw array, or of its `.npy` form."""
    return digest_bytes(clip_id.encode() + bytes(joints[-_JOINT_BYTES:]))
