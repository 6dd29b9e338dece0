"""The demo's home folder: four synthetic shards, one of which the gate must block."""

import shutil
from dataclasses import replace
from pathlib import Path

from pointworld_assets.demo.episodes import EpisodeSpec
from pointworld_assets.demo.release import write_annotations, write_release
from pointworld_assets.workspace.atomic import write_atomic
from pointworld_assets.workspace.errors import UsageError

BLOCKED_SHARD = "shard-000003"
_FOLDER = "synthetic-release"
_ANNOTATIONS = f'annotations = "{_FOLDER}/annotations"'
_SETTINGS = f"""\
# The demo's home. Everything in it is synthetic.
source = "{_FOLDER}/hub"
trajectories = "{_FOLDER}/droid_raw"
{_ANNOTATIONS}
split = "episode:0.25"
"""
_SHARDS = [
    [
        EpisodeSpec("SynthA", 0, frames=31, instructions=("Put the block in the drawer", "Move it to the drawer")),
        EpisodeSpec("SynthA", 1, "put the block by the boxes", frames=26, instructions=("Set the block by the boxes",)),
        EpisodeSpec("SynthB", 2, "pick up the block", success=False),
    ],
    [
        EpisodeSpec("SynthB", 3, frames=31, jitter_frame=12, instructions=("Take the block out of the drawer",)),
        EpisodeSpec(
            "SynthC", 4, "carry the block, then let go", stride=3, instructions=("Carry the block and let go",)
        ),
        EpisodeSpec("SynthC", 5, "nudge the block", frames=8, cameras=1),
    ],
    [
        EpisodeSpec("SynthA", 6, frames=26, jitter_frame=3, instructions=("Carry the block to the Drawer",)),
        EpisodeSpec("SynthD", 7, "tidy the table", frames=26, instructions=("Tidy the table",)),
        EpisodeSpec("SynthD", 8, frames=16, has_trajectory=False),
    ],
    [EpisodeSpec("SynthC", 9), EpisodeSpec("SynthD", 10, frames=26, shifted_start=10)],
]


def prepare_demo_home(home: Path) -> None:
    """Fill an empty folder, or finish or reuse an earlier demo. Any other folder is refused."""
    release = home / _FOLDER
    if home.exists() and not release.is_dir() and (not home.is_dir() or any(home.iterdir())):
        raise UsageError(
            f"{home} holds other data, and the demo's synthetic data must not mix with it. "
            "Give the demo its own folder with --home."
        )
    if not (home / "settings.toml").exists():
        for part in release.glob("*"):
            shutil.rmtree(part)
        write_release(release, [[replace(spec, tracks=3000) for spec in shard] for shard in _SHARDS])
        write_atomic(home / "settings.toml", _SETTINGS.encode())
    write_annotations(release / "annotations", (spec for shard in _SHARDS for spec in shard))
    if "annotations" not in (settings := (home / "settings.toml").read_text()):  # An earlier release made this demo.
        write_atomic(home / "settings.toml", f"{_ANNOTATIONS}\n{settings}".encode())
