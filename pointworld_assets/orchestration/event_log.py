"""Dagster's one-file SQLite event log, with its connection kept open.

The stock logs build an engine, compile their SQL and checkpoint the file for every query, which is most of
what a run costs. Dagster exports no storage class publicly; its version is pinned exactly.
"""

import os
from functools import cached_property
from typing import Any

import sqlalchemy
from dagster._core.storage.event_log import ConsolidatedSqliteEventLogStorage, SqlPollingEventWatcher

_BUSY_SECONDS = 120


class EventLog(ConsolidatedSqliteEventLogStorage):
    @cached_property
    def _engine(self) -> sqlalchemy.Engine:
        url = sqlalchemy.URL.create("sqlite", database=self.get_db_path())  # type: ignore[no-untyped-call]
        engine = sqlalchemy.create_engine(url, max_overflow=-1, connect_args={"timeout": _BUSY_SECONDS})
        os.register_at_fork(before=engine.dispose)  # An SQLite connection must not cross a fork.
        return engine

    @cached_property
    def _watcher(self) -> SqlPollingEventWatcher:
        # The stock watcher waits for checkpoints, which are now rare.
        return SqlPollingEventWatcher(self)

    def _connect(self) -> Any:
        return self._engine.begin()

    def watch(self, run_id: str, cursor: str | None, callback: Any) -> None:
        self._watcher.watch_run(run_id, cursor, callback)

    def end_watch(self, run_id: str, handler: Any) -> None:
        self._watcher.unwatch_run(run_id, handler)

    def dispose(self) -> None:
        self._watcher.close()
        self._engine.dispose()
