"""The steps in order, and the assets that they make up."""

from collections.abc import Iterable
from itertools import dropwhile
from typing import Any

from pointworld_assets.engine.step import Step


class Graph(dict[str, Step[Any]]):
    def __init__(self, steps: Iterable[Step[Any]]) -> None:
        super().__init__((step.name, step) for step in steps)

    @property
    def assets(self) -> list[str]:
        return [step.name for step in self.values() if step.asset]

    def asset_of(self, name: str) -> str:
        later = dropwhile(lambda step: step.name != name, self.values())
        return next(step.name for step in later if step.asset)

    def steps_of(self, asset: str) -> list[Step[Any]]:
        return [step for step in self.values() if step.name == asset or self._is_part(step, asset)]

    def _is_part(self, step: Step[Any], asset: str) -> bool:
        return not step.is_own and self.asset_of(step.name) == asset

    def parents(self, asset: str) -> list[str]:
        steps = self.steps_of(asset)
        read = {self.asset_of(name) for step in steps for name in step.reads} - {asset}
        return sorted(read) or [step.asset.after for step in steps if step.asset and step.asset.after]
