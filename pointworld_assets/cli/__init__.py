"""The `pointworld-assets` command. Each command imports what it needs, so that the quick ones stay quick."""

import os


def main() -> None:
    # The arrays here are small, and a pool of BLAS threads per worker only costs start-up time.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from pointworld_assets.cli.commands import app

    app(prog_name="pointworld-assets")
