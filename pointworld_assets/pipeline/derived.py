"""The subsets and mixtures kept in a home, as the gate and the audits see them."""

from pointworld_assets.pipeline.folders import folders_in_home
from pointworld_assets.release.ids import shard_number
from pointworld_assets.training.layout import part_globs
from pointworld_assets.workspace.home import Home

SUBSETS, MIXTURES = "subsets", "mixtures"
SUBSET, MIXTURE = "subset", "mixture"
REPORT = "report"


def subset_globs(shard_id: str) -> list[str]:
    return part_globs("", shard_id, shard_number(shard_id))


def withdraw_derived(home: Home, shard_id: str, refused: set[str]) -> None:
    """Remove what holds any of a shard's refused clips. The sensors build the rest again."""
    for store in folders_in_home(home, SUBSET):
        receipt = store.receipt(shard_id, SUBSET)
        if not receipt or not refused.isdisjoint(receipt.facts["clips"]):
            if receipt:
                store.withdraw(REPORT, REPORT)
            store.withdraw(shard_id, SUBSET, subset_globs(shard_id))
    for store in folders_in_home(home, MIXTURE):
        with store.lock(MIXTURE):  # One that is being written may have read the clips already.
            receipt = store.receipt(MIXTURE, MIXTURE)
            if not receipt or receipt.void or not refused.isdisjoint(receipt.facts["clips"]):
                store.withdraw(MIXTURE, MIXTURE, part_globs("", MIXTURE, 0))
