"""Packs synthetic episodes into a release of the real format, beside a raw DROID tree."""

import hashlib
import io
import json
import tarfile
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import zstandard

from pointworld_assets.demo.episodes import EpisodeSpec, SyntheticEpisode
from pointworld_assets.droid.annotations import FILE
from pointworld_assets.droid.calibration import cameras_name
from pointworld_assets.droid.manifest import CAMERAS, FLOWS, MANIFEST_PATH, flows_name, part_path
from pointworld_assets.workspace.atomic import write_atomic


def write_release(
    folder: Path,
    shards: Sequence[Sequence[EpisodeSpec]],
    edit: Callable[[EpisodeSpec, Path], None] | None = None,
) -> None:
    """Write `hub/` and `droid_raw/` in `folder`. `edit` may alter each flows file before it is packed."""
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
    for number, specs in enumerate(shards):
        shard_id = f"shard-{number:06d}"
        files = ((flows_name(spec.uuid), flows_file(spec)) for spec in specs)
        entries.append({"shard_id": shard_id, **write_package(hub, f"{FLOWS}/{shard_id}", files)})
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
