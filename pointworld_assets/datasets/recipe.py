"""A dataset's recipe: all that chooses its clips and their splits. It is typed, passed from Python, or a file."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer, ValidationError, model_validator

from pointworld_assets.clips.folder import RECIPE_FILE, Layout
from pointworld_assets.datasets.quota import Quota
from pointworld_assets.datasets.recipe_settings import RecipeSettings
from pointworld_assets.droid.ids import SHARD, parse_id, scene_in
from pointworld_assets.tables.conditions import all_of
from pointworld_assets.tables.schemas import Row
from pointworld_assets.tables.splits import ListedSplit, clip_ids_in, is_split_file
from pointworld_assets.training.clip_dataset import ids_in_table
from pointworld_assets.training.index import SPLITS
from pointworld_assets.transfer.buckets import BucketPath, place_at
from pointworld_assets.workspace.errors import UsageError, explain
from pointworld_assets.workspace.files import digest_value
from pointworld_assets.workspace.settings import scheme_of
from pointworld_assets.workspace.text import read_text, read_user_file
from pointworld_assets.workspace.yaml_files import MOST_RECIPE_BYTES, MOST_SPEC_BYTES, RECIPE_TITLE, as_yaml, parse_yaml

Listed = Path | str | Iterable[str]
"""A list's file, the ids themselves, or a table with a column of them."""
IN_PYTHON = "ids given in Python"
_YAML = (".yaml", ".yml")
_NOT_IN_THE_ID = ("format", "confidence", "tar_size", "result")
_HEADER = f"{RECIPE_TITLE} To make it again, in any home:\n#   pointworld-assets subset recipe.yaml --out FOLDER\n"
_GROWTH = ("limit", "exclude")
_ABOUT_THE_RESULT = "# What it gave. Once anything above is changed, the clips are chosen again.\n"


def _as_text(value: object) -> object:
    """YAML reads `true` and `0.1` as values."""
    return str(value).lower() if isinstance(value, bool | int | float) else value


def _as_texts(value: object) -> object:
    return list(map(_as_text, value if isinstance(value, list | tuple) else [] if value is None else [value]))


def _as_lines(value: object) -> object:
    return list(filter(None, map(str.strip, value.splitlines()))) if isinstance(value, str) else value


Text = Annotated[str | None, BeforeValidator(_as_text)]
Conditions = Annotated[
    list[str], BeforeValidator(_as_texts), PlainSerializer(lambda texts: texts[0] if len(texts) == 1 else texts)
]
Ids = Annotated[list[str], BeforeValidator(_as_lines), PlainSerializer(lambda ids: "".join(f"{one}\n" for one in ids))]
"""In a file they are one text, with an id on each line, which is read many times as fast as a list."""


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


class IdList(Strict):
    name: Annotated[str, PlainSerializer(lambda name: Path(name).name)] = "ids in the recipe"
    ids: Ids


class SplitListing(Strict):
    """A split file's content."""

    name: str = "listed in the recipe"
    sha256: str = ""
    test: Ids = Field(default_factory=list)
    val: Ids = Field(default_factory=list)
    include: Ids | None = None

    def as_split(self) -> ListedSplit:
        test, val = (clip_ids_in(ids, "The recipe's split") for ids in (self.test, self.val))
        include = None if self.include is None else clip_ids_in(self.include, "The recipe's split")
        return ListedSplit(test, include, val, self.sha256)


class Result(Strict):
    """What a recipe gave. It lists the clips if the choice read something that another home may lack."""

    recipe: Text
    """The recipe's digest."""
    id: Text
    revision: Text = None
    choice: Text = None
    """The digest of the recipe without its limit and its exclusions."""
    matches: Text = None
    """A digest of what its conditions found in the home that wrote it."""
    train: Ids = Field(default_factory=list)
    val: Ids = Field(default_factory=list)
    test: Ids = Field(default_factory=list)

    @property
    def clip_ids(self) -> list[str]:
        return [*self.train, *self.val, *self.test]


class Recipe(RecipeSettings, Quota):
    model_config = ConfigDict(populate_by_name=True)

    find: Conditions = Field(default_factory=list)
    where: Conditions = Field(default_factory=list)
    test: Text = None
    val: Text = None
    allow_overlap: bool = False
    format: Layout = "wds"
    confidence: bool = False
    source: str | None = Field(default=None, alias="from")
    split: str | SplitListing | None = None
    """In place of the home's SPLIT."""
    listed: Path | IdList | None = Field(default=None, alias="list")
    exclude: list[Path | IdList] = Field(default_factory=list)
    result: Result | None = None

    @model_validator(mode="before")
    @classmethod
    def _as_people_write_it(cls, document: dict[Any, Any]) -> dict[str, Any]:
        document = {str(key).replace("-", "_"): value for key, value in document.items()}
        for key in ("list", "exclude"):
            given = document.get(key)
            for one in given if isinstance(given, list) else [given]:
                if isinstance(one, int | float | list) or (isinstance(one, str) and "\0" in one):
                    raise ValueError(f"{key} takes a file's name, or ids such as shard-000007, and not {one!r}")
        if isinstance(document.get("list"), list):
            document["list"] = {"ids": document["list"]}
        excluded = document.get("exclude") or []
        listed = excluded if isinstance(excluded, list) else [excluded]
        return document | {"exclude": [_named_id(one) or one if isinstance(one, str) else one for one in listed]}

    @classmethod
    def of(
        cls,
        listed: Listed | None = None,
        find: str | Iterable[str] | None = None,
        where: str | Iterable[str] | None = None,
        exclude: Iterable[Listed] = (),
        choose_again: bool = False,
        **options: Any,
    ) -> "Recipe":
        """`listed` may also be a `.sql` file with a condition, or a `.yaml` file with a recipe.

        Conditions and exclusions add to a recipe's own. Any other option that is not None replaces the recipe's.
        """
        exclude = list(exclude)
        if any(_suffix(one) in (".sql", *_YAML) for one in exclude):
            raise UsageError("--exclude takes a list of ids. Put a condition's opposite in --where.")
        if is_recipe_file(listed):
            base = read_recipe(str(listed))
            if choose_again:
                base = base.model_copy(update={"result": None})
        elif _suffix(listed) == ".sql":
            base = cls(where=[read_text(Path(str(listed)), MOST_SPEC_BYTES)])
        else:
            base = cls.model_validate({"list": None if listed is None else _as_list(listed)})
        added = {
            "find": [*base.find, *([find] if isinstance(find, str) else find or ())],
            "where": [*base.where, *([where] if isinstance(where, str) else where or ())],
            "exclude": [*base.exclude, *map(_as_list, exclude)],
        }
        given = {name: value for name, value in options.items() if value is not None}
        try:
            recipe = cls.model_validate(dict(base) | added | given)
        except ValidationError as error:
            raise UsageError(f"An option is wrong: {explain(error)}.") from None
        only_shards = all(map(_is_a_shard, recipe.exclude[len(base.exclude) :]))
        if base.expected and exclude and only_shards and recipe.model_copy(update={"exclude": base.exclude}).expected:
            # The way past a shard that fails leaves the other clips as they are.
            result = base.expected.model_copy(update={"recipe": recipe._digest(), "id": None})
            recipe = recipe.model_copy(update={"result": result})
        if isinstance(recipe.listed, IdList) and not recipe.listed.ids:
            raise UsageError("The list of ids is empty.")
        if not (recipe.listed or recipe.find or recipe.where or recipe.source):
            raise UsageError(
                f"{listed} must give list, find or where." if listed else "Give a LIST, --find or --where."
            )
        return recipe

    @property
    def quota(self) -> Quota:
        return Quota(**{name: getattr(self, name) for name in Quota.model_fields})

    @property
    def find_sql(self) -> str | None:
        return all_of(self.find, of_clips=False) if self.find else None

    @property
    def where_sql(self) -> str | None:
        return all_of(self.where, of_clips=True) if self.where else None

    @property
    def sql(self) -> str:
        """All its text that may name tables and columns."""
        return "\n".join([*self.find, *self.where, *filter(None, [self.balance, self.test, self.val])])

    @property
    def excluded_shards(self) -> set[str]:
        """Those that it names by themselves, or in lists that have been read."""
        ids = (one for listed in self.exclude if isinstance(listed, IdList) for one in listed.ids)
        return {one for one in ids if re.fullmatch(SHARD, one)}

    @property
    def searches_catalog(self) -> bool:
        """Whether its candidates are the clips that the home or a folder has in its tables."""
        return not (self.listed or self.find)

    @property
    def needs_measurements(self) -> bool:
        """Whether it may have to measure clips, for which the user's code must be loaded."""
        reads_clips = (self.where and not self.searches_catalog) or self.balance or self.test or self.val
        return bool(reads_clips and not self.source and not self.replay)

    @property
    def expected(self) -> Result | None:
        """What it gave, unless it has been changed since."""
        return self.result if self.result and self.result.recipe == self._digest() else None

    @property
    def replay(self) -> "Recipe | None":
        """The recipe that asks for the very clips and splits that this one gave, if it lists them."""
        if not (result := self.expected) or not result.clip_ids:
            return None
        listing = SplitListing(test=result.test, val=result.val)
        chosen = {"list": IdList(ids=result.clip_ids), "exclude": list(filter(_is_a_shard, self.exclude))}
        return Recipe.model_validate(self.stated_settings | chosen | {"split": listing, "from": self.source})

    def grown_from(self, matches: str) -> list[str]:
        """The clips that it gave with a lower limit, if its conditions now find other `matches` than they did then."""
        result = self.result
        if not result or result.choice != self._digest(*_GROWTH) or result.matches == matches:
            return []
        return result.clip_ids if len(result.clip_ids) <= (self.limit or 0) else []

    @property
    def chosen_by(self) -> dict[str, Any]:
        """For people: with its lists by name."""
        stated = {
            "list": self.listed and _name_of(self.listed),
            "find": _joined(self.find),
            "where": _joined(self.where),
            "exclude": list(map(_name_of, self.exclude)),
        }
        splits = {"test": self.test, "val": self.val, "allow_overlap": self.allow_overlap, "from": self.source}
        return _without_empty(stated) | self.quota.given | _without_empty(splits)

    @property
    def document(self) -> dict[str, Any]:
        """As its file has it, with the long lists last."""
        dumped = self.model_dump(mode="json", by_alias=True, exclude_defaults=True, exclude=set(Quota.model_fields))
        if self.exclude:
            dumped["exclude"] = [_shortest(listed) for listed in dumped["exclude"]]
        first = {key: dumped[key] for key in ("from", "find", "where") if key in dumped} | self.quota.given
        first |= {key: dumped[key] for key in ("test", "val", "allow_overlap") if key in dumped}
        return first | dumped

    def with_result(self, report: Mapping[str, Any], rows: Iterable[Row] = (), matches: str | None = None) -> Self:
        """With `rows`, it lists its clips."""
        listed = {split: list[str]() for split in SPLITS}
        for row in rows:
            listed[row["split"]].append(row["clip_id"])
        choice = self._digest(*_GROWTH) if matches else None
        made = {"id": report["id"], "revision": report["revision"], "choice": choice, "matches": matches}
        return self.model_copy(update={"result": Result.model_validate({"recipe": self._digest(), **made, **listed})})

    def to_bytes(self) -> bytes:
        return recipe_text(self.document, with_result=bool(self.result))

    def _digest(self, *without: str) -> str:
        choosing = self.model_copy(update={"result": None}).document
        return digest_value({key: value for key, value in choosing.items() if key not in (*_NOT_IN_THE_ID, *without)})


def recipe_text(document: Mapping[str, Any], with_result: bool) -> bytes:
    asked = {key: value for key, value in document.items() if key != "result"}
    ending = _ABOUT_THE_RESULT + as_yaml({"result": document["result"]}) if with_result else ""
    return f"{_HEADER}{as_yaml(asked)}{ending}".encode()


def is_recipe_file(listed: Listed | None) -> bool:
    return _suffix(listed) in _YAML


def recipe_content(place: str) -> bytes:
    """Of a file, or of an object in a bucket."""
    file = place_at(place)
    return file.fetch(MOST_RECIPE_BYTES) if isinstance(file, BucketPath) else read_user_file(file, MOST_RECIPE_BYTES)


def read_recipe(place: str) -> Recipe:
    """The files that it names lie beside it."""
    recipe, folder = parse_yaml(recipe_content(place), place, Recipe), Path(place).absolute().parent
    if blank := [key for key in ("test", "val") if key in recipe.model_fields_set and not getattr(recipe, key)]:
        raise UsageError(f"{place}: {blank[0]} has no value. Give one, such as none, or delete the line.")

    def beside(listed: Path | IdList | None) -> Path | IdList | None:
        return folder / listed if isinstance(listed, Path) else listed

    placed: dict[str, object] = {"listed": beside(recipe.listed), "exclude": list(map(beside, recipe.exclude))}
    if isinstance(recipe.split, str) and is_split_file(recipe.split):
        placed["split"] = str(folder / recipe.split)
    if recipe.source and not scheme_of(recipe.source):
        placed["source"] = str(folder / recipe.source)
    return recipe.model_copy(update=placed)


def _suffix(listed: Listed | None) -> str | None:
    return Path(listed).suffix.lower() if isinstance(listed, Path | str) else None


def _named_id(text: str) -> IdList | None:
    return IdList(name=text, ids=[text]) if re.fullmatch(SHARD, text) or parse_id(text) else None


def _is_a_shard(listed: Path | IdList) -> bool:
    return isinstance(listed, IdList) and bool(re.fullmatch(SHARD, listed.name))


def _as_list(listed: Listed) -> Path | IdList:
    if not isinstance(listed, Path | str):
        return IdList(name=IN_PYTHON, ids=list(map(str, ids_in_table(listed))))
    if os.path.exists(f"{listed}/{RECIPE_FILE}"):
        raise UsageError(f"{listed} is a folder. Give its {RECIPE_FILE} or its clips.parquet, or use --from.")
    if Path(listed).is_file():
        return Path(listed).absolute()
    if isinstance(listed, str) and scene_in(listed):
        return IdList(name=IN_PYTHON, ids=[listed])
    return _named_id(str(listed)) or Path(listed).absolute()


def _joined(conditions: list[str]) -> str:
    return conditions[0] if len(conditions) == 1 else " AND ".join(f"({one})" for one in conditions)


def _name_of(listed: Path | IdList) -> str:
    return str(listed) if isinstance(listed, Path) else listed.name


def _shortest(listed: Any) -> Any:
    """A shard or an id that was given by itself needs no name."""
    return listed["name"] if isinstance(listed, dict) and listed["ids"] == f"{listed.get('name')}\n" else listed


def _without_empty(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value}
