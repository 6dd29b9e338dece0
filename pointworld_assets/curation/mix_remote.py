"""Finds a mixture's tars in buckets and behind HTTP."""

import fnmatch
from collections.abc import Generator
from functools import cache, partial

from pointworld_assets.curation.mix_streams import RemoteStream
from pointworld_assets.training.bucket_index import BucketIndex
from pointworld_assets.training.folder import require_finished
from pointworld_assets.training.layout import SPLITS
from pointworld_assets.transfer.buckets import BucketPath
from pointworld_assets.workspace.background import side_by_side
from pointworld_assets.workspace.errors import without_secrets
from pointworld_assets.workspace.settings import Settings, scheme_of


def remote_streams(names: list[str], settings: Settings) -> list[list[RemoteStream]]:
    """For each name, the tars that it stands for: none if it is missing, and in a bucket all that a `*` matches."""
    if scheme_of(names[0]) in ("http", "https"):
        return _on_web(names, settings)
    listing = cache(partial(BucketPath.listing, deep=False))
    found: list[list[BucketPath]] = []
    for place in (BucketPath.parse(name, settings) for name in names):
        listed, is_pattern = listing(place.parent), any(sign in place.name for sign in "*?[")
        matches = fnmatch.filter(listed, place.name) if is_pattern else listed.keys() & {place.name}
        found.append([place.parent / name for name in matches])
    tars = [tar for matches in found for tar in matches]
    ours = {tar.parent.parent for tar in tars if tar.parent.name in SPLITS}
    for folder in ours:
        require_finished(folder, listing(folder))
    indexed = [
        tar for tar in tars if tar.parent.parent in ours and f"{tar.name}.jsonl" in listing(tar.parent.parent / "index")
    ]
    indexes = dict(zip(indexed, side_by_side(BucketIndex, indexed), strict=True))

    def stream(tar: BucketPath) -> RemoteStream:
        stat = listing(tar.parent)[tar.name]
        return RemoteStream(str(tar), stat, partial(tar.blocks, 0, stat.size), indexes.get(tar))

    return [list(map(stream, matches)) for matches in found]


def _on_web(urls: list[str], settings: Settings) -> list[list[RemoteStream]]:
    from pointworld_assets.transfer.network import Address, Network

    network = Network(settings, "Check the address in shards.")

    def blocks(url: str) -> Generator[bytes, None, None]:
        return Address(network, url).read(0, None, lambda honours_ranges: None)

    return [
        [RemoteStream(without_secrets(url), stat, partial(blocks, url))] if stat else []
        for url, stat in zip(urls, side_by_side(network.stat, urls), strict=True)
    ]
