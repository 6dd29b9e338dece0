"""The one retry policy."""

from collections.abc import Callable
from typing import TypeVar

from tenacity import RetryCallState, Retrying, retry_if_exception, stop_after_attempt, wait_exponential_jitter

T = TypeVar("T")

ATTEMPTS = 6
LONGEST_WAIT = 330  # The Hub's rate limit window is five minutes.


def with_retries(
    call: Callable[[], T],
    first_wait: float,
    is_transient: Callable[[BaseException], bool],
    asked_wait: Callable[[BaseException | None], float] = lambda error: 0,
) -> T:
    """`asked_wait` gives the pause that a server asked for."""
    backoff = wait_exponential_jitter(multiplier=first_wait, max=LONGEST_WAIT, jitter=first_wait)

    def wait(state: RetryCallState) -> float:
        return max(backoff(state), min(asked_wait(state.outcome.exception() if state.outcome else None), LONGEST_WAIT))

    return Retrying(retry=retry_if_exception(is_transient), stop=stop_after_attempt(ATTEMPTS), wait=wait, reraise=True)(
        call
    )
