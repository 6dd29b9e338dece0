"""The files with which every output folder explains itself: `clips.parquet`, a README, a report and the licence."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from pydantic_core import to_json

from pointworld_assets.droid.ids import episode_of
from pointworld_assets.tables.parquet import encode_table
from pointworld_assets.tables.schemas import FOLDER_CLIPS, INSTRUCTION_SEPARATOR, Row
from pointworld_assets.workspace.text import for_terminal

CLIPS_FILE, README, REPORT_FILE = "clips.parquet", "README.md", "report.json"


class Provenance(NamedTuple):
    revision: str
    settings: Mapping[str, object]
    synthetic: bool


@dataclass
class Description:
    title: str
    facts: dict[str, object]
    """How the clips were chosen, and how many there are."""
    provenance: Provenance | None
    """None for a mixture of other data."""
    licences: Mapping[str, bytes]
    rows: Iterable[Row]
    instructions: Mapping[str, list[str]]
    """By uuid in lower case."""
    report: dict[str, Any]
    summary: Sequence[str] = ()

    def files(self, content_digest: str) -> dict[str, bytes]:
        """Also adds the digest to the report."""
        self.report |= {"content_digest": content_digest, "provenance": self.provenance and self.provenance._asdict()}
        digest = {"content digest": f"{content_digest} (XXH3-128, over the data files' names, sizes and digests)"}
        described = describe_data(self.facts | digest, self.provenance, list(self.licences))
        described = (
            "".join(f"    {for_terminal(line)}\n" for line in self.summary) + "\n" * bool(self.summary) + described
        )
        return {
            CLIPS_FILE: encode_table(FOLDER_CLIPS, map(self._with_instructions, self.rows)),
            README: f"# {self.title}\n\n{CLIPS_FILE} has a row for each of its clips.\n\n{described}".encode(),
            **self.licences,
            REPORT_FILE: to_json(self.report, indent=1),
        }

    def _with_instructions(self, row: Row) -> Row:
        texts = self.instructions.get(episode_of(row["clip_id"]).lower(), [])
        return row | {"instructions": INSTRUCTION_SEPARATOR.join(texts) or None, "instruction_list": texts}


def describe_data(facts: Mapping[str, object], provenance: Provenance | None, licences: list[str]) -> str:
    """As Markdown that also reads well in a terminal. The user's text is inert in its indented block."""
    listed = dict(facts)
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
    revision = for_terminal(provenance.revision)
    return f"""{block}
## Licence

{terms} A copy that you pass on must carry {for_terminal(" and ".join(licences)) or "the release's licence"}.
The robot recordings and the language instructions are the DROID project's.

## Citation

    NVIDIA. PointWorld-DROID, revision {revision}. Hugging Face dataset nvidia/PointWorld-DROID.
    Made from DROID: A Large-Scale In-The-Wild Robot Manipulation Dataset, by the DROID team.
"""
