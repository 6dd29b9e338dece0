"""The snapshots of a home, for people."""

from pointworld_assets.clips.snapshot_listings import VERSIONS, Version, list_versions
from pointworld_assets.engine.display import Rows, Shown
from pointworld_assets.outputs.description import describe_data
from pointworld_assets.snapshots.reading import provenance_of
from pointworld_assets.workspace.digests import digest_value, stamp
from pointworld_assets.workspace.home import Home


def snapshots_version(home: Home) -> str:
    """Changes when one is made or deleted."""
    return digest_value([[path.name, stamp(path)] for path in sorted((home.root / VERSIONS).glob("[!.]*.json"))])


def show_snapshots(home: Home) -> Shown:
    versions, _ = list_versions(home)
    rows = (
        [v.name, f"{v.time:%Y-%m-%d %H:%M}", v.clips, v.with_data, v.revision, v.where, v.message] for v in versions
    )
    latest = (
        versions[-1].model_dump(include={"name", "message", "parent", "revision", "where", "with_data", "clips"})
        if versions
        else {}
    )
    return {
        "snapshots": ", ".join(version.name for version in versions),
        "details": Rows(["name", "time (UTC)", "clips", "with data", "revision", "where", "message"], rows),
        **latest,
    }


def describe_snapshot(version: Version) -> str:
    facts = {
        "made": f"{version.time:%Y-%m-%d %H:%M} UTC",
        "message": version.message or None,
        "where": version.where,
        "clips": f"{version.clips} in {len(version.shards)} shards",
        "with data": "yes" if version.with_data else "no",
        "tables": ", ".join(name for name, parts in version.tables.items() if parts),
        **{f"table {name}": own.edition for name, own in version.own.items()},
        "content digest": f"{digest_value([version.shards, version.tables])} (XXH3-128, over its listings and tables)",
        "source": version.source,
    }
    described = describe_data(facts, provenance_of(version), list(version.licences))
    return f"# Snapshot {version.name} of PointWorld-DROID\n\n{described}"
