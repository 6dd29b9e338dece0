"""A request is a recipe together with what it matches: the episodes and clips that are its candidates."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from pointworld_assets.clips.reading import Reading
from pointworld_assets.datasets.condition import Condition
from pointworld_assets.datasets.quota import ANY_VALUE, Quota
from pointworld_assets.datasets.recipe import IdList, Recipe
from pointworld_assets.droid.ids import episode_in
from pointworld_assets.tables.schemas import Row
from pointworld_assets.workspace.files import digest_value


@dataclass
class Request:
    recipe: Recipe
    """With its lists read."""
    entries: list[str]
    """Clip ids and episode uuids in their published spelling, and whatever else was listed."""
    stated: Recipe
    """The folder's recipe. It is not `recipe` if it lists the clips that it gave, and just those are asked for."""
    notes: list[str] = field(default_factory=list)
    """What could not be searched, or was left out on the way."""
    values: dict[str, str] | None = None
    """By entry or episode, the value in the balanced column, if that is known before any download."""
    condition: Condition | None = None
    excluded: set[str] = field(default_factory=set)
    gaps: dict[str, int] = field(default_factory=dict)
    """How many clips have no value in the user's tables that it was chosen by."""
    taken_out: Counter[str] = field(default_factory=Counter)
    """The matches in the catalog that are not among the entries, by cause."""
    why_empty: str = ""
    is_replay: bool = False
    """Whether it asks for the clips that a recipe lists as its result."""
    states_the_gate: bool = False
    """Whether the recipe came with settings of its own, which replace the home's."""
    matches: str | None = None
    """A digest of what it found, if another home could find otherwise. The folder's recipe then lists its clips."""
    earlier: list[str] = field(default_factory=list)
    """Clips that the limit takes first, since the set that it grows has them."""
    reading: Reading | None = None

    @cached_property
    def quota(self) -> Quota:
        return self.recipe.quota

    @cached_property
    def excluded_shards(self) -> set[str]:
        """Their entries stay in `entries`, so that a quota ranks the other shards as it did."""
        return self.recipe.excluded_shards

    @cached_property
    def _names(self) -> set[str]:
        return set(self.entries)

    @property
    def stated_exclusions(self) -> list[str]:
        return [one for listed in self.stated.exclude if isinstance(listed, IdList) for one in listed.ids]

    def excludes(self, name: str) -> bool:
        return name in self.excluded or episode_in(name) in self.excluded

    def lists(self, clip_id: str) -> bool:
        return (clip_id in self._names or episode_in(clip_id) in self._names) and not self.excludes(clip_id)

    def may_overlap(self, clip_id: str) -> bool:
        """Whether the clip is taken even if it shares frames with one that is held out."""
        return self.recipe.allow_overlap or (bool(self.recipe.listed) and clip_id in self._names)

    def replays(self, stated: Recipe) -> None:
        """Note that it asks for the clips which this recipe lists as its result."""
        self.stated = stated
        self.is_replay = True

    def value_of(self, name: str) -> str:
        return self.values.get(name) or self.values.get(episode_in(name), ANY_VALUE) if self.values else ANY_VALUE

    def described(self) -> dict[str, object]:
        """For a README, which must not name local paths."""
        chosen, listed = self.stated.chosen_by, self.stated.listed
        if isinstance(listed, IdList):
            chosen["list"] = (
                f"{Path(listed.name).name}, {len(listed.ids)} ids, digest {digest_value(sorted(listed.ids))}"
            )
        if "exclude" in chosen:
            chosen["exclude"] = ", ".join(Path(name).name for name in chosen["exclude"])
        if "from" in chosen:
            chosen["from"] = Path(chosen["from"]).name
        return chosen

    def recipe_file(self, report: dict[str, Any] | None, rows: list[Row]) -> bytes:
        """With a whole folder's report and rows, it also says what it gave."""
        if not report:
            return self.stated.to_bytes()
        if self.is_replay and (result := self.stated.result):
            # Clips that the gate withholds today stay listed, and come back once it clears them.
            return self.stated.model_copy(update={"result": result.model_copy(update={"id": report["id"]})}).to_bytes()
        return self.stated.with_result(report, rows if self.matches else [], self.matches).to_bytes()
