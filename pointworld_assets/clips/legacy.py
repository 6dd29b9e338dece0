"""What only earlier releases stored. It must still open, and must cost no download.

The loader reads their indexes and states by itself, in `training/index.py`, since it is installed without the rest.
"""

from collections.abc import Callable

from pydantic import Field

from pointworld_assets.droid.trajectories import SeenFile
from pointworld_assets.tables.schemas import Row
from pointworld_assets.workspace.errors import DamagedError
from pointworld_assets.workspace.home import Receipt
from pointworld_assets.workspace.records import Record

PARTIAL = "spot check of"
"""Among a receipt's inputs: this scan or verdict is of only the episodes that subsets had fetched."""
FOUND_BY_SUBSET = "misfit.found"
CONTRACT_VERSION = 2
"""From 2 on, a camera must have tracks."""


class FoundBySubset(Record):
    """How the first subsets recorded a misfit. It blocks the shard until the gate has read those recordings."""

    reason: str = "a subset found a misfit"
    trajectories: dict[str, SeenFile | None] = Field(default_factory=dict)


def is_partial(receipt: Receipt) -> bool:
    return PARTIAL in receipt.inputs


def why_contract_changed(clips: Receipt, views: Callable[[], list[Row]]) -> str | None:
    """For the receipt of `clips`. Tables of the first contract stand, unless the second would change them."""
    try:
        changed = clips.facts.get("contract_version", 1) < CONTRACT_VERSION and not all(
            v["track_count"] for v in views()
        )
    except DamagedError as error:
        return str(error)
    return "a camera has no tracks, which now breaks the contract" if changed else None


def with_contract_version(step: str, current: Receipt) -> Receipt:
    facts = {"contract_version": CONTRACT_VERSION} if step == "clips" else {}
    return current.model_copy(update={"facts": current.facts | facts})


def without_description(mixture: Receipt) -> Receipt:
    """A mixture's report and licence were listed among its data files."""
    data = {name: file for name, file in mixture.outputs.items() if not name.startswith(("report.json", "LICENSE"))}
    return mixture.model_copy(update={"outputs": data})
