"""The subsets and mixtures kept in a home, as the gate and the audits see them."""

from collections.abc import Collection

from pointworld_assets.pipeline.folders import folders_in_home
from pointworld_assets.release.ids import shard_number
from pointworld_assets.training.layout import part_globs
from pointworld_assets.workspace.home import Home
from pointworld_assets.workspace.store import Receipt

SUBSETS, MIXTURES = "subsets", "mixtures"
SUBSET, MIXTURE = "subset", "mixture"
REPORT = "report"


def subset_globs(shard_id: str) -> list[str]:
    return part_globs("", shard_id, shard_number(shard_id))


def withdraw_derived(home: Home, shard_id: str, refused: Collection[str], exported: bool) -> None:
    """Remove what holds any of a shard's refused clips. The sensors build the rest again."""

    def may_hold(receipt: Receipt | None) -> bool:
        return not receipt or bool(receipt.void) or not set(refused).isdisjoint(receipt.facts["clips"])

    holding = [
        store
        for store in folders_in_home(home, SUBSET)
        if shard_id in store.scopes() and may_hold(store.receipt(shard_id, SUBSET))
    ]
    for store in folders_in_home(home, MIXTURE):
        receipt = store.receipt(MIXTURE, MIXTURE)
        # Waiting for one that is being written takes long, so only if it can have read the clips.
        if exported or holding or (receipt and may_hold(receipt)):
            with store.lock(MIXTURE):
                if may_hold(store.receipt(MIXTURE, MIXTURE)):
                    store.withdraw(MIXTURE, MIXTURE, part_globs("", MIXTURE, 0))
    for store in holding:
        store.withdraw(REPORT, REPORT)
        store.withdraw(shard_id, SUBSET, subset_globs(shard_id))
