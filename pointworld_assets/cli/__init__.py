"""The `pointworld-assets` command. Each command imports what it needs, so that the quick ones stay quick."""

import atexit
import ctypes
import gc
import io
import os
import sys

_M_ARENA_MAX = -8


def main() -> None:
    # The arrays here are small, and a pool of BLAS threads per worker only costs start-up time.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Imports and receipts make many lasting objects, which the collector would search again and again.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    # Once glibc has seen a block this large freed, it reuses each clip's memory and spares the page faults.
    bytes(30 << 20)
    # With a heap for each thread, a download's threads would each hold on to the most that they ever had.
    os.environ.setdefault("MALLOC_ARENA_MAX", "1")
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        set_option(_M_ARENA_MAX, 1)
    if isinstance(sys.stdout, io.TextIOWrapper):  # The locale may lack letters that tasks have.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        from pointworld_assets.cli.app import app
    except KeyboardInterrupt:
        sys.exit(130)
    app(prog_name="pointworld-assets")
