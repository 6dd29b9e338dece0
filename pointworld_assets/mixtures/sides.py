"""Keeps a mixture's splits apart, although its sources may have been split in different ways."""

from collections import defaultdict
from dataclasses import replace

from pointworld_assets.droid.ids import caseless, clip_id_in
from pointworld_assets.mixtures.streams import ClipStream, Found, Stream, TarStream
from pointworld_assets.tables.splits import sharing_frames
from pointworld_assets.training.index import SPLITS

KEEPING_THEM = "`allow_overlap: true` keeps them."


def kept_apart(sources: list[Found], allow_overlap: bool) -> tuple[list[Found], list[str]]:
    """Test comes before val, and val before train. Also gives notes on the clips that were left out.

    A clip gives way to itself in a split that comes before its own, and to another folder's clip there that shares a
    frame with it, drawn or not. Overlap within one folder is what its recipe asked for.
    """
    streams = [stream for found in sources for stream in found.streams]
    if len({(_folder_of(stream), stream.split) for stream in streams}) < 2:
        return sources, []
    clips = {id(stream): _clips_in(stream) for stream in streams}
    held: dict[tuple[str, str], set[str]] = defaultdict(set)
    for stream in streams:
        held[_folder_of(stream), stream.split].update(filter(None, clips[id(stream)]))
    named = {place: set(clip_ids) for place, clip_ids in held.items()}
    read = {stream.tar.resolve() for stream in streams if isinstance(stream, TarStream)}
    for root in {tar.parent.parent for tar in read}:
        for tar in {tar for split in ("val", "test") for tar in root.glob(f"{split}/[!.]*.tar")} - read:
            held[str(root), tar.parent.name].update(filter(None, _clips_in(TarStream(tar))))
    twice, overlapping = dict[tuple[str, str], set[str]](), dict[tuple[str, str], set[str]]()
    for (folder, split), own in named.items():
        before = [place for place in held if SPLITS.index(place[1]) > SPLITS.index(split)]
        elsewhere = (one for place in before if place[0] != folder for one in held[place])
        twice[folder, split] = own & set().union(*(named.get(place, ()) for place in before))
        overlapping[folder, split] = set() if allow_overlap else sharing_frames(own, elsewhere) - twice[folder, split]

    def narrowed(stream: Stream) -> Stream:
        place = _folder_of(stream), stream.split
        numbers = {n for n, one in enumerate(clips[id(stream)]) if one in twice[place] or one in overlapping[place]}
        if isinstance(stream, ClipStream):
            return replace(stream, chosen=tuple(one for n, one in enumerate(stream.chosen) if n not in numbers))
        return replace(stream, left_out=frozenset(numbers))

    notes = []
    if count := len(set().union(*twice.values())):
        notes.append(f"The sources split {count} clips in different ways. Each is kept only where it is held out.")
    if count := len(set().union(*overlapping.values())):
        notes.append(f"Left out {count} clips that share frames with one that another folder holds out.")
        notes.append(KEEPING_THEM)
    return [found._replace(streams=list(map(narrowed, found.streams))) for found in sources], notes


def _clips_in(stream: Stream) -> list[str | None]:
    """For each of its samples, as far as they are known without reading a tar."""
    if isinstance(stream, ClipStream):
        return list(map(caseless, stream.chosen))
    keys = index.keys() if (index := stream.index) else []
    return [clip_id and caseless(clip_id) for clip_id in map(clip_id_in, keys)]


def _folder_of(stream: Stream) -> str:
    return "the catalog" if isinstance(stream, ClipStream) else stream.address.rsplit("/", 2)[0]
