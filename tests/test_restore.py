"""Packages and manifests, good and bad."""

import hashlib
import io
import os
import shutil
import tarfile
from types import SimpleNamespace

import pytest
import zstandard

from pointworld_assets import PointWorldError
from pointworld_assets.droid.manifest import CAMERAS, FLOWS, MANIFEST_PATH, flows_name
from tests.world import HOSTILE, PLAIN, S0, S1, flip_byte, python, tree

FIRST, SECOND = flows_name(PLAIN.uuid), flows_name(HOSTILE.uuid)


def member(name, content=b"", kind=tarfile.REGTYPE, **more):
    info = tarfile.TarInfo(name)
    info.size, info.type = len(content), kind
    for key, value in more.items():
        setattr(info, key, value)
    return info, content


def tar_of(members):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as archive:
        for info, content in members:
            archive.addfile(info, io.BytesIO(content))
    return stream.getvalue()


def publish(world, packed, parts=1, **entry):
    """Make `packed` the first shard, with checksums that match."""
    size = -(-len(packed) // parts)
    pieces = [packed[start : start + size] for start in range(0, len(packed), size)]
    for number, piece in enumerate(pieces):
        world.part(S0).with_suffix(f".part-{number:04d}").write_bytes(piece)
    listed = [{"size_bytes": len(piece), "sha256": hashlib.sha256(piece).hexdigest()} for piece in pieces]
    world.edit_manifest(lambda manifest: manifest["shards"][0].update(parts=listed, **entry))


def assert_nothing_restored(world):
    assert not tree(world.home / FLOWS)
    assert not tree(world.home / "staging")


@pytest.fixture
def files(template):
    return {name: (template.home / name).read_bytes() for name in (FIRST, SECOND)}


def test_folder_members_dot_prefixes_several_frames_parts_and_a_long_window_are_accepted(world, files):
    folders = [member(name, kind=tarfile.DIRTYPE) for name in (".", "./droid", f"./{FLOWS}")]
    tar = tar_of([*folders, *(member(f"./{name}", content, mtime=1.5) for name, content in files.items())])
    frames = []
    for half in (tar[:70_001], tar[70_001:]):
        long = zstandard.ZstdCompressionParameters(window_log=30)
        compressor = zstandard.ZstdCompressor(compression_params=long).compressobj()
        frames.append(compressor.compress(half) + compressor.flush())
    publish(world, b"".join(frames), parts=3)
    world.build(S0)
    assert {name: (world.home / name).read_bytes() for name in files} == files
    assert not [name for name in tree(world.home) if ".zst" in name]


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        (member(f"{FLOWS}/link", kind=tarfile.SYMTYPE, linkname="target"), "is a link"),
        (member(f"{FLOWS}/hard", kind=tarfile.LNKTYPE, linkname=FIRST), "is a link"),
        (member(f"{FLOWS}/device", kind=tarfile.CHRTYPE), "is a link, device"),
        (member(f"{FLOWS}/../../../escaped"), "lies outside"),
        (member("/escaped"), "lies outside"),
        (member(FIRST), "twice"),
        (member(f"{FLOWS}/bomb", pax_headers={"size": str(1 << 31)}), "more than the stated size"),
        (member(f"{FLOWS}/long", pax_headers={"comment": "x" * 100_000}), "has a header of"),
    ],
)
def test_unsafe_members_are_refused(world, files, extra, cause):
    publish(world, zstandard.compress(tar_of([*(member(*item) for item in files.items()), extra])))
    with pytest.raises(PointWorldError, match=cause):
        world.build(S0)
    assert_nothing_restored(world)
    assert not list(world.root.rglob("escaped"))


@pytest.mark.parametrize(
    ("members", "cause"),
    [([member(FIRST, bytes(5_000_000))], "more than the stated size"), ([member("README")], "none of the episodes")],
)
def test_a_package_that_is_not_the_shards_is_refused(world, members, cause):
    publish(world, zstandard.compress(tar_of(members)))
    with pytest.raises(PointWorldError, match=cause):
        world.build(S0)
    assert_nothing_restored(world)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (flip_byte, "sha256 checksum"),
        (lambda path: flip_byte(path, 0), "sha256 checksum"),
        (lambda path: os.truncate(path, 1000), "has 1000 bytes"),
        (lambda path: path.write_bytes(path.read_bytes() + b"x"), "has over"),
        (os.unlink, "is missing"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\nsize 9\n"), "Git LFS pointer"),
    ],
)
def test_a_bad_part_is_named_and_the_next_run_after_the_fix_succeeds(world, damage, cause):
    good = world.part(S0).read_bytes()
    damage(world.part(S0))
    with pytest.raises(PointWorldError, match=rf"{S0}/package.tar.zst.part-0000 .*{cause}"):
        world.build(S0)
    assert_nothing_restored(world)
    assert world.states()[S0] == "failed"
    world.part(S0).write_bytes(good)
    assert world.build(S0).states()[S0] == "done"


@pytest.mark.parametrize("damage", [flip_byte, lambda path: os.truncate(path, path.stat().st_size // 2), os.unlink])
def test_a_bad_camera_package_pins_nothing(world, damage):
    damage(world.hub / CAMERAS / "package.tar.zst.part-0000")
    assert "cameras/package.tar.zst.part-0000" in world.cli("plan", status=1).stderr
    assert world.outputs() == {}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"shard_id": "../x"}, "'../x' is not a shard id"),
        ({"shard_id": S1, "remote_prefix": f"{FLOWS}/{S1}"}, "listed twice"),
        ({"members": ["../x", FIRST]}, "'../x' is not"),
        ({"members": [f"{FLOWS}/../../x_flows.h5", FIRST]}, "x_flows.h5' is not"),
        ({"remote_prefix": "../x"}, "remote_prefix"),
        ({"remote_prefix": "droid/depth_320x180"}, "1.23 TB"),
        ({"parts": [{"size_bytes": 1, "sha256": "beef"}]}, "sha256"),
    ],
)
def test_a_bad_manifest_is_refused_and_the_pinned_one_stays(built, change, cause):
    before = built.outputs()
    built.edit_manifest(lambda manifest: manifest["shards"][0].update(change))
    message = built.cli("plan", status=1).stderr
    assert "_shards_manifest.json" in message
    assert cause in message
    assert built.outputs() == before


def test_a_manifest_that_is_not_json_gets_one_line(world):
    (world.hub / MANIFEST_PATH).write_text("<html>Sign in</html>")
    [line] = world.cli("run", "--all", status=1).stderr.splitlines()
    assert "_shards_manifest.json" in line
    assert "Invalid JSON" in line


def test_free_disk_is_checked_before_anything_is_fetched(world, hub, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(PointWorldError, match="Not enough disk space for shard-000000"):
        world.build(S0)
    assert not hub.asked_for(S0)


@pytest.mark.parametrize("keep", ["all", "training"])
def test_a_disk_that_fills_midway_leaves_nothing_half_written(world, monkeypatch, keep):
    world.set(keep=keep), world.cli("plan")
    real_write = os.write

    def filling(descriptor, content):
        if len(content) > 100_000:
            raise OSError(28, "No space left on device")
        return real_write(descriptor, content)

    with monkeypatch.context() as patch:
        patch.setattr(os, "write", filling)
        message = world.cli("run", "0", status=1).stderr
    assert f"{S0}-test-00000.tar: the disk is full" in message and not tree(world.home / "retired")
    assert_nothing_restored(world)
    world.cli("run", "0")


@pytest.mark.slow
def test_memory_does_not_follow_the_size_of_a_shard(world):
    size = 600_000_000
    packed = io.BytesIO()
    with zstandard.ZstdCompressor().stream_writer(packed, closefd=False) as stream:
        stream.write(member(FIRST, size=size)[0].tobuf())
        for _ in range(size // 10_000_000):
            stream.write(bytes(10_000_000))
        stream.write(bytes(2048))
    publish(world, packed.getvalue(), members=[FIRST], member_count=1, raw_member_bytes=size)
    code = """
from pointworld_assets.engine.materialize import materialize
from pointworld_assets.steps import open_project, release
here = open_project()
release.pin_release(here)
materialize(here, "shard", "shard-000000")
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""
    peak_kilobytes = int(python(code, check=True).stdout)
    assert (world.home / FIRST).stat().st_size == size
    (world.home / FIRST).unlink()
    assert peak_kilobytes < 300_000
