"""The files with which every output folder explains itself: `clips.parquet`, a README, a report and the licence."""

import re
import textwrap
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from pydantic_core import to_json

from pointworld_assets.clips.folder import RECIPE_FILE
from pointworld_assets.datasets.audit import audit, audit_lines
from pointworld_assets.droid.ids import episode_of
from pointworld_assets.engine.project import Project
from pointworld_assets.tables.parquet import encode_table
from pointworld_assets.tables.schemas import FOLDER_CLIPS, INSTRUCTION_SEPARATOR, Row
from pointworld_assets.training.opening import REPORT_FILE
from pointworld_assets.workspace.settings import Settings
from pointworld_assets.workspace.text import for_terminal

CLIPS_FILE, README = "clips.parquet", "README.md"
Report = dict[str, Any]
_COUNTS = ("clips", "missing", "samples", "left out")


class Provenance(NamedTuple):
    revision: str
    settings: Mapping[str, object]
    synthetic: bool

    @classmethod
    def of(cls, project: Project, revisions: Iterable[str] = ()) -> "Provenance":
        """For a folder whose shards came from these revisions of the home's release."""
        revision = ", ".join(sorted(set(revisions))) or project.release.revision
        return cls(revision, project.settings.shaping, project.manifest.synthetic)


@dataclass
class Description:
    title: str
    facts: dict[str, object]
    """How the clips were chosen, and how many there are."""
    provenance: Provenance | None
    """None for a mixture of other data."""
    licences: Mapping[str, bytes]
    report: Report
    summary: Sequence[str] = ()
    excluded: Collection[str] = ()
    """The clips that the recipe leaves out by their ids."""

    def files(self, rows: list[Row], dataset_id: str | None, files_digest: str) -> dict[str, bytes]:
        """Also adds the id and the origin to the report. Without an id, `content_digest` is that of its files."""
        provenance = self.provenance and self.provenance._replace(settings=public_settings(self.provenance.settings))
        origin = {name: str(value) for name, value in self.facts.items() if value is not None}
        self.report |= {"id": dataset_id, "content_digest": dataset_id or files_digest, "origin": origin}
        self.report["provenance"] = provenance and provenance._asdict()
        described = describe_data(dataset_id, self.facts, provenance, list(self.licences))
        if dataset_id and (earlier := self.report.get("recipe_gave")) not in (None, dataset_id):
            self.report["notes"].append(f"When the recipe was written, it gave the id {earlier}.")
        self.report["audit"] = audit(rows, self.excluded)
        if summary := [*self.summary, *audit_lines(self.report["audit"])]:
            described = "".join(f"    {for_terminal(line)}\n" for line in summary) + f"\n{described}"
        contents = f"{CLIPS_FILE} has a row for each of its clips, and {RECIPE_FILE} makes it again."
        return {
            CLIPS_FILE: encode_table(FOLDER_CLIPS, rows),
            README: f"# {self.title}\n\n{contents}\n\n{described}".encode(),
            **self.licences,
            REPORT_FILE: to_json(self.report, indent=1),
        }


def recipe_in_words(origin: Mapping[str, str]) -> dict[str, str]:
    """From a report's `origin`, which also has some counts."""
    return {name: text for name, text in origin.items() if name not in _COUNTS}


def with_instructions(row: Row, instructions: Mapping[str, list[str]]) -> Row:
    """`instructions` are by uuid in lower case. A row keeps those that it has."""
    texts = instructions.get(episode_of(row["clip_id"]).lower()) or row.get("instruction_list") or []
    return row | {"instructions": INSTRUCTION_SEPARATOR.join(texts) or None, "instruction_list": texts}


def public_settings(settings: Mapping[str, object]) -> dict[str, object]:
    """Without the user's own paths and addresses."""
    public = dict(settings)
    if "trajectories" in public and public["trajectories"] not in (
        "none",
        Settings.model_fields["trajectories"].default,
    ):
        public["trajectories"] = "a copy of raw DROID"
    if "split" in public:
        public["split"] = str(public["split"]).rpartition("/")[2]
    return public


def describe_data(
    dataset_id: str | None, facts: Mapping[str, object], provenance: Provenance | None, licences: list[str]
) -> str:
    """As Markdown that also reads well in a terminal. The user's text is inert in its indented block."""
    listed = {"id": dataset_id, **facts}
    if provenance:
        listed["revision"] = provenance.revision
        listed |= {name.upper(): value for name, value in sorted(provenance.settings.items())}
    block = "".join(f"    {name}: {for_terminal(value)}\n" for name, value in listed.items() if value is not None)
    if not provenance:
        return block
    terms = (
        "The data is synthetic: none of it comes from the real release."
        if provenance.synthetic
        else "PointWorld-DROID is under the NVIDIA License, which allows non-commercial use only."
    )
    citation = textwrap.indent(bibtex(provenance, dataset_id), "    ")
    return f"""{block}
## Licence

{terms} A copy that you pass on must carry {for_terminal(" and ".join(licences)) or "the release's licence"}.
The robot recordings and the language instructions are the DROID project's.

## Citation

{citation}"""


def bibtex(provenance: Provenance, dataset_id: str | None) -> str:
    revision = re.sub(r"[^A-Za-z0-9., -]", "-", provenance.revision)
    data = "Synthetic data in the format of" if provenance.synthetic else "Data from"
    return f"""\
@article{{huang2026pointworld,
  title = {{{{PointWorld}}: Scaling {{3D}} World Models for In-The-Wild Robotic Manipulation}},
  author = {{Huang, Wenlong and Chao, Yu-Wei and Mousavian, Arsalan and Liu, Ming-Yu and Fox, Dieter and Mo, Kaichun
    and Li, Fei-Fei}},
  journal = {{arXiv preprint arXiv:2601.03782}},
  year = {{2026}},
  note = {{{data} nvidia/PointWorld-DROID, revision {revision}{f", dataset id {dataset_id}" if dataset_id else ""}}}
}}
@article{{khazatsky2024droid,
  title = {{{{DROID}}: A Large-Scale In-The-Wild Robot Manipulation Dataset}},
  author = {{Khazatsky, Alexander and Pertsch, Karl and others}},
  journal = {{arXiv preprint arXiv:2403.12945}},
  year = {{2024}}
}}
"""
