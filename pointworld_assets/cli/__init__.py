"""The `pointworld-assets` command. Each command imports what it needs, so that the quick ones stay quick."""

import io
import os
import sys


def main() -> None:
    # The arrays here are small, and a pool of BLAS threads per worker only costs start-up time.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):  # The locale may lack letters that tasks have.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        from pointworld_assets.cli.commands import app
    except KeyboardInterrupt:
        sys.exit(130)
    app(prog_name="pointworld-assets")
