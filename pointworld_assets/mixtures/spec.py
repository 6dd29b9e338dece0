"""A mixture's YAML file: tarmix's keys, and ours."""

import os
import re
from itertools import accumulate
from pathlib import Path
from typing import Any, Literal, Self

import bracex
from pydantic import Field, field_validator, model_validator

from pointworld_assets.datasets.recipe import Ids, Strict, Text, recipe_content, recipe_text
from pointworld_assets.datasets.recipe_settings import RecipeSettings
from pointworld_assets.training.decode import IMAGE_FORMATS, extension
from pointworld_assets.workspace.errors import without_secrets
from pointworld_assets.workspace.files import digest_value
from pointworld_assets.workspace.yaml_files import Whole, parse_yaml

MOST_BUFFER = 10_000_000
MOST_COUNT = 10**15
MOST_TARS = 1_000_000
_MOST_BRACES = 100
_TOO_MANY = f"shards name more than the limit of {MOST_TARS:,} tars"


class FieldChange(Strict):
    old: str = Field(alias="from", min_length=1)
    new: str = Field(alias="to", pattern=r"^[^/\x00-\x1f]*$")


class SourceSpec(Strict):
    shards: list[str] | None = Field(None, min_length=1)
    where: Text = Field(None, min_length=1)
    split: Literal["train", "test", "all"] | None = None
    weight: float = Field(1, ge=0, le=1e100)
    probability: float = Field(1, ge=0, le=1)
    nstreams: Whole = Field(1, ge=1, le=256)
    nrepeats: Whole = Field(1, ge=0, le=MOST_COUNT)
    shuffle: Whole = Field(0, ge=0, le=MOST_BUFFER)
    allow_missing: bool = False
    rename: list[FieldChange] = Field(default_factory=list)
    convert: list[FieldChange] = Field(default_factory=list)

    @field_validator("shards", mode="before")
    @classmethod
    def _one_or_many(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value

    @field_validator("convert")
    @classmethod
    def _only_images(cls, changes: list[FieldChange]) -> list[FieldChange]:
        for change in changes:
            if extension(change.new) not in IMAGE_FORMATS:
                raise ValueError(f"cannot convert to {change.new!r}; the formats are {', '.join(IMAGE_FORMATS)}")
        return changes

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if (self.shards is None) == (self.where is None):
            raise ValueError("give either shards or where")
        if self.split and not self.where:
            raise ValueError("split goes with where")
        return self

    @property
    def name(self) -> str:
        return self.where or ", ".join(map(without_secrets, self.shards or ()))


class ListedStream(Strict):
    shard: str
    split: str = Field(pattern="^(train|test)$")
    clips: Ids


class MixResult(Strict):
    """What a spec gave."""

    recipe: str
    """The spec's digest."""
    id: str | None
    sources: list[list[ListedStream]]
    """For each source that has a condition, the clips that met it."""


class MixSpec(RecipeSettings, Strict):
    sources: list[SourceSpec] = Field(min_length=1, max_length=1000)
    shuffle: Whole = Field(0, ge=0, le=MOST_BUFFER)
    seed: Whole = 0
    stop: Literal["first", "all"] = "first"
    count: Whole | None = Field(None, ge=0, le=MOST_COUNT)
    skip: Whole = Field(0, ge=0, le=MOST_COUNT)
    allow_overlap: bool = False
    relative_to: str = "."
    """The folder in which its tars are looked for, from that of its file."""
    result: MixResult | None = None

    def recorded(self) -> dict[str, Any]:
        """What decides how it draws from its sources."""
        return self._public(include={"sources", "shuffle", "seed", "stop", "count"})

    @property
    def expected(self) -> MixResult | None:
        """What it gave, unless it has been changed since."""
        return self.result if self.result and self.result.recipe == self._digest else None

    @property
    def has_secrets(self) -> bool:
        return any(without_secrets(name) != name for source in self.sources for name in source.shards or ())

    def with_result(self, dataset_id: str | None, sources: list[list[ListedStream]]) -> Self:
        return self.model_copy(update={"result": MixResult(recipe=self._digest, id=dataset_id, sources=sources)})

    def to_bytes(self) -> bytes:
        document = self._public(by_alias=True, exclude_defaults=True)
        return recipe_text({"sources": document["sources"]} | document, with_result=bool(self.expected))

    @property
    def _digest(self) -> str:
        return digest_value(self._public(exclude={"result", "tar_size"}))

    def _public(self, **options: Any) -> dict[str, Any]:
        spec = self.model_dump(mode="json", **options)
        for source in (source for source in spec["sources"] if source.get("shards")):
            source["shards"] = list(map(without_secrets, source["shards"]))
        return spec

    @property
    def conditions(self) -> list[str]:
        return [source.where for source in self.sources if source.where]

    @property
    def sql(self) -> str:
        return "\n".join(self.conditions)

    @model_validator(mode="after")
    def _some_weight(self) -> Self:
        if not any(source.weight for source in self.sources):
            raise ValueError("every source has weight 0")
        return self

    @model_validator(mode="after")
    def _within_limits(self) -> Self:
        counts = accumulate(len(names_for(pattern)) for source in self.sources for pattern in source.shards or ())
        if any(count > MOST_TARS for count in counts):
            raise ValueError(_TOO_MANY)
        return self


def names_for(pattern: str) -> list[str]:
    """The names that its braces stand for. A backslash and a dollar sign are plain characters, as in tarmix."""
    if pattern.count("{") > _MOST_BRACES:
        raise ValueError(f"a pattern in shards has more than the limit of {_MOST_BRACES} braces")
    if pattern.count("{") != pattern.count("}"):
        raise ValueError(f"shards {without_secrets(pattern)!r} has a brace that is not matched")
    try:
        return bracex.expand(re.sub(r"[\\$]", r"\\\g<0>", pattern), limit=MOST_TARS) or [pattern]
    except bracex.ExpansionLimitException:
        raise ValueError(_TOO_MANY) from None


def read_spec(path: Path) -> MixSpec:
    spec = parse_yaml(recipe_content(str(path)), path, MixSpec)
    return spec.model_copy(update={"relative_to": os.path.abspath(path.parent / spec.relative_to)})
