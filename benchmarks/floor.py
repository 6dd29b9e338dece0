"""Hash, decompress, and write a given number of bytes, on all cores, and nothing else.

Usage: python -m benchmarks.floor HUB OUT BYTES
"""

import hashlib
import multiprocessing
import os
import sys
from pathlib import Path

import zstandard


class Hashed:
    def __init__(self, file):
        self.file, self.digest = file, hashlib.sha256()

    def read(self, _size):
        block = self.file.read(1 << 20)
        self.digest.update(block)
        return block


def work(part, target, bytes_per_packed_byte):
    buffer, written = memoryview(bytearray(1 << 20)), 0
    with part.open("rb", buffering=0) as file, target.open("wb", buffering=0) as out:
        reader = zstandard.ZstdDecompressor().stream_reader(Hashed(file))
        while reader.readinto(buffer):
            while written < file.tell() * bytes_per_packed_byte:
                written += out.write(buffer)


def main(hub, out, size):
    out.mkdir(parents=True)
    parts = sorted(hub.glob("droid/flows-fs-optimized/*/package*"))
    ratio = size / sum(part.stat().st_size for part in parts)
    with multiprocessing.Pool(len(os.sched_getaffinity(0))) as pool:
        pool.starmap(work, [(part, out / part.parent.name, ratio) for part in parts], chunksize=1)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
