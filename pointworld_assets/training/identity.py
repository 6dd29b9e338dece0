"""A dataset's id. It follows from its samples' keys, bytes and splits, and from nothing else.

Each sample has a number, and the id is a hash of their sum. So their order and their tars do not matter.
"""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from xxhash import xxh3_64_hexdigest, xxh3_128_intdigest

from pointworld_assets.training.index import TarIndex
from pointworld_assets.workspace.errors import DamagedError

ID = re.compile("[0-9a-f]{16}")
Labelled = tuple[str, str, str | None]
"""A sample's split, key and digest."""


def labelled(rows: Iterable[Mapping[str, Any]]) -> list[Labelled]:
    """From rows of `clips.parquet`."""
    return [(row["split"], row["clip_id"], row["clip_digest"]) for row in rows]


def id_of_samples(samples: Iterable[Labelled]) -> str | None:
    """None if a digest is not known."""
    listed = list(samples)
    return id_of_sums([_sum(listed)]) if all(digest for _, _, digest in listed) else None


def id_of_sums(sums: Iterable[str]) -> str:
    return xxh3_64_hexdigest(str(sum(int(one, 16) for one in sums)).encode())


def sum_of_tar(index: TarIndex) -> str:
    with suppress(DamagedError):
        if (action_file := index.action_file()) is not None and index.digest in action_file.sums:
            return action_file.sums[index.digest]
    return _sum((index.split, key, digest) for key, digest in index.clip_digests())


def _sum(samples: Iterable[Labelled]) -> str:
    # The suffix that a mixture gives a repeated key depends on the order.
    texts = (f"{split} {key.partition('~')[0]} {digest}" for split, key, digest in samples)
    return f"{sum(xxh3_128_intdigest(text.encode(errors='replace')) for text in texts):x}"
