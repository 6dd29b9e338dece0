"""Commands in processes of their own. They are forked from one that has the imports done, which saves seconds."""

import multiprocessing
import os
import signal
import sys
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

from pointworld_assets import cli
from pointworld_assets.workspace.files import StagedFile

_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(
    [
        "pytest",
        "pandas",
        "pointworld_assets.making",
        "pointworld_assets.cli.app",
        "pointworld_assets.orchestration.runner",
        __name__,
    ]
)


class Command:
    """It leads a process group, which ends with the block. `prepare` is called in that process first."""

    def __init__(self, *arguments, prepare=None):
        self._stderr = Path(tempfile.mkdtemp(dir="."), "stderr").absolute()
        self._process = _processes.Process(target=_run, args=(dict(os.environ), self._stderr, prepare, arguments))
        self._process.start()
        self.pid, self.kill = self._process.pid, self._process.kill

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self.wait()

    def wait(self):
        """Returns the exit status."""
        self._process.join()
        return self._process.exitcode

    @property
    def stderr(self):
        self.wait()
        return self._stderr.read_text()


def killed(point, *arguments):
    """Sends SIGKILL at the n-th change to files, or at 0 never. Returns how many changes the command got to."""
    with tempfile.NamedTemporaryFile() as counter:
        with Command(*arguments, prepare=partial(_kill_at, point, counter.name)) as command:
            assert (command.wait() == -signal.SIGKILL) == bool(point), command.stderr
        return os.path.getsize(counter.name)


def killed_if_it_gets_to(point, *arguments):
    """Returns the exit status."""
    with (
        tempfile.NamedTemporaryFile() as counter,
        Command(*arguments, prepare=partial(_kill_at, point, counter.name)) as command,
    ):
        assert "Traceback" not in command.stderr
        return command.wait()


def _run(environment, stderr, prepare, arguments):
    os.setsid(), os.environ.clear(), os.environ.update(environment)
    os.dup2(os.open(stderr, os.O_WRONLY | os.O_APPEND | os.O_CREAT), 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.argv[1:] = map(str, arguments)
    if prepare:
        prepare()
    cli.main()


def _kill_at(point, counter_name):
    counter = os.open(counter_name, os.O_WRONLY | os.O_APPEND)

    def counted(function):
        def wrapper(*arguments, **options):
            os.write(counter, b".")
            if 0 < point <= os.fstat(counter).st_size:
                os.killpg(0, signal.SIGKILL)
            return function(*arguments, **options)

        return wrapper

    for owner, name in ((os, "replace"), (os, "rename"), (os, "unlink"), (StagedFile, "close")):
        setattr(owner, name, counted(getattr(owner, name)))


def die_at_the_catalogs_last_event(stored):
    import dagster as dg

    store = dg.DagsterInstance.handle_new_event

    def dying(instance, event, **options):
        last = event.job_name == "refresh_catalog" and event.dagster_event_type == dg.DagsterEventType.RUN_SUCCESS
        if stored or not last:
            store(instance, event, **options)
        if last:
            os._exit(9)

    dg.DagsterInstance.handle_new_event = dying
