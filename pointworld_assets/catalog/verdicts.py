"""What the gate's verdicts mean for a shard and for a clip."""

from collections import Counter
from collections.abc import Iterable

from pointworld_assets.workspace.settings import Settings


def why_blocked(verdicts: Iterable[str], settings: Settings) -> str | None:
    """Why `stride_fits` fails for a shard with these verdicts, or None if it passes."""
    counts = Counter(verdicts)
    total = counts.total()
    if counts["misfit"] and counts["misfit"] / total > settings.misfit_share:
        return f"{counts['misfit']} of {total} clips misfit the robot's recording"
    if settings.trajectories != "none" and 2 * counts["unverified"] > total:
        return f"{counts['unverified']} of {total} clips are unverified: their trajectories are missing or unreadable"
    return None


def lets_through(verdict: str, settings: Settings) -> bool:
    if verdict == "unverified":
        return settings.allow_unverified or settings.trajectories == "none"
    return verdict in ("fits", "jitter")
