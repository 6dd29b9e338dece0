"""A mixture as one tar: a file, an object in a bucket, or a stream."""

import io
import os
import tarfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

from pointworld_assets.clips.places import Contents, contents_of
from pointworld_assets.clips.retired import LONE_TARS, new_mark
from pointworld_assets.datasets.description import Report
from pointworld_assets.datasets.destination import Destination
from pointworld_assets.engine.project import Project
from pointworld_assets.fetching.prices import Plan
from pointworld_assets.fetching.route import Route
from pointworld_assets.mixtures.drawing import Mixture
from pointworld_assets.mixtures.mixture_writer import require_apart
from pointworld_assets.mixtures.rehearsal import Rehearsal
from pointworld_assets.training.index import Member, encode_index, index_name
from pointworld_assets.training.tars import TarWriter, index_by_reading
from pointworld_assets.transfer.remote import RemoteReader
from pointworld_assets.workspace.errors import ReadOnlyHomeError, UsageError
from pointworld_assets.workspace.files import Bytes, Staging, digest_value, move_file, staging_beside, write_atomic
from pointworld_assets.workspace.home import RETIRED

_MOST_EMPTY_BYTES = 1 << 20
Samples = list[tuple[str, list[Member]]]


def is_tar(place: Destination) -> bool:
    return place.name.lower().endswith(".tar")


@dataclass
class LoneTar:
    mixture: Mixture
    on_sample: Callable[[str], None] = lambda key: None

    @property
    def project(self) -> Project:
        return self.mixture.project

    def plan(self, place: Destination | None) -> Plan:
        """The plan that writing it would announce and carry out. Without a place, it goes to a pipe."""
        return self._plan(*self._rehearse(place))

    def write_stream(self, write: Callable[[Bytes], object]) -> Report:
        with self._writing(None) as rehearsal:
            self._write_samples(rehearsal, write, on_disk=False)
        return self.mixture.report()

    def write(self, place: Destination) -> Report:
        """An earlier tar of that name is retired if it has clips that the new one lacks."""
        home = self.project.home
        require_apart(self.mixture, place)
        staged: AbstractContextManager[Staging]
        if isinstance(place, Path):
            home.refuse_as_output(place)
            staged = staging_beside(place.absolute())
        else:
            staged = home.staging(f"upload-{digest_value(str(place))[:8]}")
        earlier = _clips_in(place)
        with self._writing(place) as rehearsal, staged as staging:
            with staging.open(place.name) as file:
                written = self._write_samples(rehearsal, file.write, on_disk=True)
            staging.sync()
            if lost := contents_of(earlier) - written:
                self.project.listener.say(
                    f"Retired {len(lost)} clips that {place} held, to {self._retire(place, earlier)}."
                )
            if isinstance(place, Path):
                staging.publish()
            else:
                place.upload(staging.staged(place.name))
        return self.mixture.report()

    def _rehearse(self, place: Destination | None) -> tuple[Route, Rehearsal]:
        output = place.absolute() if isinstance(place, Path) else None
        route = Route(self.project, output or place or f"pipe of {os.getpid()}", output)
        return route, Rehearsal(route, self.mixture, None, keeps=bool(place))

    def _plan(self, route: Route, rehearsal: Rehearsal) -> Plan:
        return Plan(self.project, "mix", rehearsal.prices, route.output, rehearsal.supply.at_once)

    @contextmanager
    def _writing(self, place: Destination | None) -> Iterator[Rehearsal]:
        route, rehearsal = self._rehearse(place)
        route.announce(self._plan(route, rehearsal))
        with route.admitting("The mixture", rehearsal.prices if rehearsal.is_exact else [], rehearsal.supply.at_once):
            yield rehearsal
            for shard_id in rehearsal.supply.shard_ids:
                route.release(shard_id)

    def _write_samples(self, rehearsal: Rehearsal, write: Callable[[Bytes], object], on_disk: bool) -> Contents:
        """Returns its clips."""
        tar, written = TarWriter(write), Contents()
        for drawn in rehearsal.samples(self.on_sample, on_disk):
            members = tar.add(drawn.sample.key, drawn.sample.payloads)
            written |= contents_of([(drawn.sample.key, members or [])])
        tar.finish()
        return written

    def _retire(self, place: Destination, samples: Samples) -> Destination:
        """To the home, where its clips are found again. In a bucket it stays beside its successor."""
        if not isinstance(place, Path):
            place.copy_to(copy := place.parent / f".pointworld-retired/{new_mark()}/{place.name}")
            return copy
        home = self.project.home
        if not home.writable:
            raise ReadOnlyHomeError(f"{place} holds other clips, which {home.root} cannot take. Choose another name.")
        target = home.root / RETIRED / LONE_TARS / new_mark() / "train" / f"{place.stem}.tar"
        write_atomic(Path(index_name(target)), encode_index(samples))
        target.parent.mkdir()
        move_file(place, target)
        return target


def _clips_in(place: Destination) -> Samples:
    """Of the tar that is there now. It raises unless `mix` wrote that, which leaves no time or owner in a header."""
    if not (os.path.lexists(place) if isinstance(place, Path) else place.stat()):
        return []
    is_in_a_folder = isinstance(place, Path) and os.path.exists(index_name(place.absolute()))
    with (
        suppress(tarfile.TarError, IsADirectoryError, FileNotFoundError),
        _open(place) as file,
        tarfile.open(fileobj=file, mode="r:" if isinstance(place, Path) else "r|") as archive,
    ):
        first = archive.firstmember  # type: ignore[attr-defined]
        # A file of zeros reads as an empty tar, whatever follows them.
        is_ours = not (first.mtime or first.uname) if first else not file.read(_MOST_EMPTY_BYTES).strip(b"\0")
        if is_ours and not is_in_a_folder:
            return index_by_reading(archive)
    raise UsageError(f"{place} exists, and is not a tar that `mix` wrote. Choose another name, or delete it.")


def _open(place: Destination) -> IO[bytes]:
    if isinstance(place, Path):
        return place.open("rb")
    return io.BufferedReader(RemoteReader(partial(place.blocks, 0, stat.size if (stat := place.stat()) else 0)))
