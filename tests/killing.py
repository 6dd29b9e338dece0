"""Runs the command and sends its whole process group SIGKILL at the n-th change that it makes to files.

Usage: python -m tests.killing COUNTER N ARGUMENTS... With N = 0 nothing is killed, and COUNTER's size is the
number of changes. `killed` runs it from a test.
"""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path


def killed(point, *arguments):
    """Returns how many changes the command got to."""
    with tempfile.NamedTemporaryFile() as counter:
        command = [sys.executable, "-m", "tests.killing", counter.name, str(point), *map(str, arguments)]
        result = subprocess.run(command, cwd=Path(__file__).parents[1], start_new_session=True, capture_output=True)
        assert (result.returncode == -signal.SIGKILL) == bool(point), result.stderr.decode()
        return os.path.getsize(counter.name)


def main():
    from pointworld_assets import cli
    from pointworld_assets.workspace.atomic import StagedFile

    counter, point = os.open(sys.argv.pop(1), os.O_WRONLY | os.O_APPEND), int(sys.argv.pop(1))

    def counted(function):
        def wrapper(*arguments, **options):
            os.write(counter, b".")
            if 0 < point <= os.fstat(counter).st_size:
                os.killpg(0, signal.SIGKILL)
            return function(*arguments, **options)

        return wrapper

    for owner, name in ((os, "replace"), (os, "rename"), (os, "unlink"), (StagedFile, "close")):
        setattr(owner, name, counted(getattr(owner, name)))
    cli.main()


if __name__ == "__main__":
    main()
