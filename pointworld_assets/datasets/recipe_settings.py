"""The settings that a recipe carries, and how they are laid over a home that has others."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import BaseModel, ByteSize, Field

from pointworld_assets.engine.project import Project
from pointworld_assets.workspace.errors import UsageError
from pointworld_assets.workspace.settings import Settings

_WIDENING = ("max_stride", "misfit_share")
"""A higher value of these lets more through the gate."""


class RecipeSettings(BaseModel):
    """One that is not given is the home's."""

    max_stride: int | None = Field(default=None, ge=1, le=64)
    misfit_share: float | None = Field(default=None, ge=0, le=1)
    allow_unverified: bool | None = None
    trajectories: Literal["none"] | None = None
    tar_size: ByteSize | None = Field(default=None, ge=1 << 20)

    @property
    def stated_settings(self) -> dict[str, Any]:
        return self.model_dump(mode="json", include=set(RecipeSettings.model_fields), exclude_none=True)

    def with_settings(self, shaping: Mapping[str, Any]) -> Self:
        """Those that it lacks are taken from `shaping`."""
        given = {name: shaping.get(name) for name in RecipeSettings.model_fields}
        if given["trajectories"] != "none" or self._states_the_gate:
            given["trajectories"] = None
        complete = RecipeSettings.model_validate(given | self.stated_settings)
        return self.model_copy(update=dict(complete))

    def asked_of(self, settings: Settings) -> dict[str, Any]:
        """What it changes in these settings. A home that has recordings uses them, whatever the recipe did."""
        if settings.trajectories == "none" and self._states_the_gate and not self.trajectories:
            raise UsageError(
                "The recipe's clips were checked against the robot's recordings, and TRAJECTORIES is none. "
                "Set it, or add `trajectories: none` to the recipe."
            )
        asked = self.stated_settings
        if asked.pop("trajectories", None) and settings.trajectories != "none":
            asked["allow_unverified"] = True
        return {name: value for name, value in asked.items() if value != getattr(settings, name)}

    def working_project(self, project: Project) -> Project:
        """It takes the shards' steps. The home's verdicts change only where they would withhold the recipe's clips."""
        settings, asked = project.settings, self.asked_of(project.settings)
        for name, value in asked.items():
            project.listener.say(
                f"The recipe's {name} of {value} is used, and not the home's {getattr(settings, name)}. "
                "To change that, edit the recipe."
            )
        wider = {name: asked[name] for name in _WIDENING if asked.get(name, 0) > getattr(settings, name)}
        return project.for_dataset(**wider, tar_size=ByteSize(asked.get("tar_size", settings.tar_size)))

    @property
    def _states_the_gate(self) -> bool:
        return any(getattr(self, name) is not None for name in (*_WIDENING, "allow_unverified"))
