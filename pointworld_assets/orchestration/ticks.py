"""The shard sensor and the schedule take turns: a tick's runs exist only at its end, so both could pick a shard."""

import time

import dagster as dg

_LONGEST_TICK_SECONDS = 120
"""A killed daemon leaves its tick marked as started."""
_LONGEST_WAIT_SECONDS = 20
_POLL_SECONDS = 0.1


def is_ticking(instance: dg.DagsterInstance, name: str) -> bool:
    return any(
        tick.status.value == "STARTED" and time.time() - tick.timestamp < _LONGEST_TICK_SECONDS
        for state in instance.all_instigator_state()
        if state.instigator_name == name
        for tick in instance.get_ticks(state.instigator_origin_id, state.selector_id, limit=1)
    )


def wait_for_tick(instance: dg.DagsterInstance, name: str) -> None:
    """Giving up is safe: a second run of a shard waits for its lock, and finds the work done."""
    deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
    while is_ticking(instance, name) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
