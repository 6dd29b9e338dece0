"""The atomic write, with and without the page cache."""

import os
import random
import tempfile
from pathlib import Path

import pytest

from pointworld_assets.workspace import files
from pointworld_assets.workspace.files import Staging, digest_bytes
from tests.world import S0, S1

BUFFER = 8192


@pytest.fixture
def tmp_path():
    """On the disk, where direct writes must be whole blocks. Other tests may have their files in memory."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@pytest.mark.parametrize("cached", [True, False])
@pytest.mark.parametrize("size", [0, 1, 512, BUFFER - 1, BUFFER, 2 * BUFFER, 5 * BUFFER + 77])
def test_any_size_written_in_any_pieces_arrives_whole_and_only_when_published(tmp_path, monkeypatch, size, cached):
    monkeypatch.setattr(files, "_BUFFER_BYTES", BUFFER)
    rng = random.Random(size)
    content = rng.randbytes(size)
    cuts = sorted(rng.randint(0, size) for _ in range(3))
    with Staging(tmp_path, tmp_path / "staging") as staging:
        with staging.open("a/file", cached) as file:
            for start, end in zip([0, *cuts], [*cuts, size], strict=True):
                file.write(content[start:end])
        assert not (tmp_path / "a/file").exists()
        staging.publish()
    assert (tmp_path / "a/file").read_bytes() == content
    assert staging.outputs == {"a/file": (size, digest_bytes(content))}


def test_a_write_that_fails_in_the_background_is_reported():
    file = files.UncachedFile(Path("/dev/full"))
    file.write(bytes(files._BUFFER_BYTES))
    with pytest.raises(OSError, match="No space left"):
        file.close()


def test_wds_may_be_a_link_to_another_disk(world, template):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as other:
        world.home.mkdir(), os.symlink(other, world.home / "wds")
        assert world.build().exported() == template.exported()


def test_adding_a_shard_rewrites_nothing_of_the_others(world):
    world.cli("run", S0)
    files = [path for folder in ("tables", "wds") for path in (world.home / folder).rglob("*.*")]
    before = [(path.stat().st_ino, path.stat().st_mtime_ns) for path in files]
    world.cli("run", S1)
    assert [(path.stat().st_ino, path.stat().st_mtime_ns) for path in files] == before
    assert set(world.column("SELECT shard_id FROM clips")) == {S0, S1}
