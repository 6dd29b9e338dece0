"""Writes a synthetic release in the real one's layout, and the demo's home around it."""

import hashlib
import io
import json
import shutil
import tarfile
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import zstandard

from pointworld_assets.demo.episodes import EpisodeSpec, SyntheticEpisode
from pointworld_assets.droid.annotations import FILE
from pointworld_assets.droid.calibration import cameras_name
from pointworld_assets.droid.manifest import CAMERAS, FLOWS, MANIFEST_PATH, flows_name, part_path
from pointworld_assets.workspace.errors import UsageError
from pointworld_assets.workspace.files import names_in, write_atomic

BLOCKED_SHARD = "shard-000003"
STRAY_FILE = f"{FLOWS}/migration_state_h5_repack_droid_qnorm1_gzip1.json"
"""The real release lists and holds this file, which is no episode."""
STRAY_BYTES = 28_874
_STRAY_SHARD = 5
_FOLDER = "synthetic-release"
_ANNOTATIONS = f'annotations = "{_FOLDER}/annotations"'
_SETTINGS = f"""\
# The demo's home. Everything in it is synthetic.
source = "{_FOLDER}/hub"
trajectories = "{_FOLDER}/droid_raw"
{_ANNOTATIONS}
split = "episode:0.25"
"""


def _told(lab: str, number: int, *instructions: str, **others: Any) -> EpisodeSpec:
    """Its task is its first instruction."""
    return EpisodeSpec(lab, number, instructions[0].lower(), instructions=instructions, **others)


_SHARDS = [
    [
        _told("SynthA", 0, "Put the block in the drawer", "Move it to the drawer", frames=31, drawer_at=-1),
        _told("SynthA", 1, "Set the block by the boxes", frames=26),
        EpisodeSpec("SynthB", 2, "pick up the block", success=False),
    ],
    [
        _told("SynthB", 3, "Take the block out of the drawer", frames=31, jitter_frame=12, drawer_at=0),
        _told("SynthC", 4, "Carry the block and let go", stride=3),
        EpisodeSpec("SynthC", 5, "move the block quickly", frames=8, cameras=1),
    ],
    [
        _told("SynthA", 6, "Carry the block to the Drawer", frames=26, jitter_frame=3, drawer_at=-1),
        _told("SynthD", 7, "Tidy the table", frames=26),
        EpisodeSpec("SynthD", 8, frames=16, has_trajectory=False),
    ],
    [EpisodeSpec("SynthC", 9), EpisodeSpec("SynthD", 10, frames=26, shifted_start=10)],
]


def write_release(
    folder: Path,
    shards: Sequence[Sequence[EpisodeSpec]],
    edit: Callable[[EpisodeSpec, Path], None] | None = None,
) -> None:
    """Write `hub/` and `droid_raw/` in `folder`. `edit` may alter each flows file before it is packed.

    The stray file is in shard 5, as in the real release, or else in the first.
    """
    hub = folder / "hub"
    (folder / "droid_raw").mkdir(parents=True, exist_ok=True)
    cameras: dict[str, bytes] = {}

    def flows_file(spec: EpisodeSpec) -> bytes:
        episode = SyntheticEpisode(spec)
        cameras[cameras_name(spec.uuid)] = episode.cameras_file()
        if spec.has_trajectory:
            episode.write_trajectory(folder / "droid_raw")
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            path = Path(scratch, "flows.h5")
            episode.write_flows(path)
            if edit:
                edit(spec, path)
            return path.read_bytes()

    entries = []
    stray_shard = _STRAY_SHARD if len(shards) > _STRAY_SHARD else 0
    for number, specs in enumerate(shards):
        shard_id = f"shard-{number:06d}"
        files = ((flows_name(spec.uuid), flows_file(spec)) for spec in specs)
        strays = [(STRAY_FILE, b'{"synthetic": true}'.ljust(STRAY_BYTES))] if number == stray_shard else []
        entries.append({"shard_id": shard_id, **write_package(hub, f"{FLOWS}/{shard_id}", chain(files, strays))})
    write_package(hub, CAMERAS, cameras.items())
    (hub / "LICENSE.txt").write_text("Synthetic data made by pointworld-assets. None of it is from PointWorld-DROID.\n")
    manifest = {"schema": "pointworld_droid_flow_shards_v1", "synthetic": True, "shards": entries}
    (hub / MANIFEST_PATH).write_text(json.dumps(manifest, indent=1))


def write_package(hub: Path, package: str, files: Iterable[tuple[str, bytes]]) -> dict[str, Any]:
    """Write a package of one part, and return its manifest entry. This plays NVIDIA's side, so it uses `tarfile`."""
    path = hub / part_path(package, 0)
    path.parent.mkdir(parents=True, exist_ok=True)
    sizes = {}
    compressor = zstandard.ZstdCompressor(write_checksum=True)
    with zstandard.open(path, "wb", compressor) as packed, tarfile.open(fileobj=packed, mode="w|") as archive:
        for name, content in files:
            info = tarfile.TarInfo(name)
            info.size = sizes[name] = len(content)
            archive.addfile(info, io.BytesIO(content))
    with path.open("rb") as file:
        part = {"size_bytes": path.stat().st_size, "sha256": hashlib.file_digest(file, "sha256").hexdigest()}
    return {
        "remote_prefix": package,
        "member_count": len(sizes),
        "members": list(sizes),
        "raw_member_bytes": sum(sizes.values()),
        "parts": [part],
    }


def write_annotations(folder: Path, specs: Iterable[EpisodeSpec]) -> None:
    document = {
        spec.uuid: {f"language_instruction{number}": text for number, text in enumerate(spec.instructions, 1)}
        for spec in specs
        if spec.instructions
    }
    write_atomic(folder / FILE, json.dumps(document, indent=1).encode())


def prepare_demo_home(home: Path) -> None:
    """Fill an empty folder, or finish or reuse an earlier demo. Any other folder is refused."""
    release = home / _FOLDER
    if home.exists() and not release.is_dir() and (not home.is_dir() or names_in(home)):
        raise UsageError(
            f"{home} holds other data, and the demo's synthetic data must not mix with it. "
            "Give the demo its own folder with --home."
        )
    if not (home / "settings.toml").exists():
        for part in release.glob("*/"):
            shutil.rmtree(part)
        write_release(release, [[replace(spec, tracks=3000, flange_m=0.145) for spec in shard] for shard in _SHARDS])
        write_atomic(home / "settings.toml", _SETTINGS.encode())
    write_annotations(release / "annotations", (spec for shard in _SHARDS for spec in shard))
    if "annotations" not in (settings := (home / "settings.toml").read_text()):  # An earlier release made this demo.
        write_atomic(home / "settings.toml", f"{_ANNOTATIONS}\n{settings}".encode())
