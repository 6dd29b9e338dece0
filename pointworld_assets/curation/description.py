"""The files with which a subset explains itself: `clips.parquet` and a README."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pointworld_assets.clips.folders import REPORT, SUBSET
from pointworld_assets.clips.stored import GATE
from pointworld_assets.curation.request import Request
from pointworld_assets.droid.citation import describe_data
from pointworld_assets.droid.ids import clip_order, episode_of, lab_of
from pointworld_assets.engine.access import judged_clips
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.shard import Shard
from pointworld_assets.tables.parquet import encode_table, read_rows
from pointworld_assets.tables.schemas import INSTRUCTION_SEPARATOR, SUBSET_CLIPS, Row
from pointworld_assets.workspace.atomic import Staging
from pointworld_assets.workspace.digests import digest_value
from pointworld_assets.workspace.errors import PointWorldError
from pointworld_assets.workspace.settings import SHAPING_SETTINGS
from pointworld_assets.workspace.store import Receipt, Store

CLIPS_FILE, README = "clips.parquet", "README.md"
_ROWS = "rows"


def keep_rows(out: Store, shard: Shard, labels: dict[str, str], afresh: bool) -> None:
    """Each shard's rows wait in the folder, since its chunk may not be the one that ends last."""
    name = _rows_name(out, shard.id)
    if not labels or (not afresh and (out.root / name).exists()):
        return
    known: dict[str, Row] = {}
    if shard.verdict.covers_scan:  # A subset of format 1 kept its verdicts to itself.
        judged = {row["clip_id"]: row for row in shard.table(GATE)}
        clips = judged_clips(shard, set(map(episode_of, labels)), shard.project.fetch_split())
        known = {row["clip_id"]: judged[row["clip_id"]] | row for row in clips}
    rows = (known.get(clip_id) or _bare_row(shard.id, clip_id, split) for clip_id, split in labels.items())
    with out.staging(shard.id, _ROWS) as staging:
        staging.write(name, encode_table(SUBSET_CLIPS, rows))
        staging.publish()


def fetch_instructions(project: Project) -> list[str]:
    """Returns notes. Whoever reads from a copy of the release may be offline, so must ask for them."""
    settings, tables = project.settings, project.tables
    try:
        if settings.was_given("annotations") or not settings.was_given("source"):
            tables.prepare(["instructions"])
    except PointWorldError as error:
        return [f"{CLIPS_FILE} has no instructions. {error}"]
    return []


def stage_description(project: Project, out: Store, staging: Staging, report: dict[str, Any], request: Request) -> None:
    """Also adds the content's digest to the report."""
    receipts = {s["shard_id"]: r for s in report["shards"] if (r := out.receipt(s["shard_id"], SUBSET))}
    report["content_digest"] = digest_value({name: file for r in receipts.values() for name, file in r.outputs.items()})
    ours = earlier.outputs if (earlier := out.receipt(REPORT, REPORT)) else {}
    contents = {
        CLIPS_FILE: encode_table(SUBSET_CLIPS, _all_rows(project, out, receipts)),
        README: _readme(project, report, request).encode(),
    }
    for name, content in contents.items():
        if name in ours or not out.holds(name):
            staging.write(name, content)
        else:
            report["notes"].append(f"{name} is somebody else's file, and is left as it is.")


def _rows_name(out: Store, shard_id: str) -> str:
    return f"{out.bookkeeping.name}/{_ROWS}/{shard_id}.parquet"


def _bare_row(shard_id: str, clip_id: str, split: str) -> Row:
    uuid, start, end = clip_order(clip_id)
    named = {"clip_id": clip_id, "episode_uuid": uuid, "shard_id": shard_id, "lab": lab_of(uuid)}
    return named | {"start_frame": start, "end_frame": end, "split": split, "usable": True}


def _all_rows(project: Project, out: Store, receipts: dict[str, Receipt]) -> Iterator[Row]:
    for shard_id, receipt in receipts.items():
        path = out.root / _rows_name(out, shard_id)
        kept = {row["clip_id"]: row for row in read_rows(path)} if path.exists() else {}
        for clip_id, split in receipt.facts["clips"].items():
            texts = project.tables.instructions.get(episode_of(clip_id).lower(), [])
            said = {"instructions": INSTRUCTION_SEPARATOR.join(texts) or None, "instruction_list": texts}
            yield (kept.get(clip_id) or _bare_row(shard_id, clip_id, split)) | said | {"split": split}


def _readme(project: Project, report: dict[str, Any], request: Request) -> str:
    chosen = dict(request.chosen_by)
    if "list" in chosen:
        chosen["list"] = (
            f"{Path(chosen['list']).name}, {len(request.entries)} ids, digest {digest_value(sorted(request.entries))}"
        )
    if "exclude" in chosen:
        chosen["exclude"] = ", ".join(Path(name).name for name in chosen["exclude"])
    chosen |= {f"table {name}": edition for name, edition in report["tables"].items()}
    revisions = sorted({shard.get("revision") or report["revision"] for shard in report["shards"]})
    counts = {
        "clips": f"{report['found']}, of which {report['test_clips']} are test clips",
        "missing": f"{report['expected'] - report['found']} (report.json lists them)",
        "content digest": f"{report['content_digest']} (XXH3-128, over the data files' names, sizes and digests)",
    }
    settings = project.settings.model_dump(mode="json", include=SHAPING_SETTINGS)
    licences = [path.name for path in project.release.licences(project.home)]
    described = describe_data(chosen | counts, ", ".join(revisions), settings, licences, project.manifest.synthetic)
    return f"# A subset of PointWorld-DROID\n\n{CLIPS_FILE} has a row for each of its clips.\n\n{described}"
