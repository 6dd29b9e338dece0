"""Hashes all that a home stores, and the folders on disk that it wrote."""

from collections.abc import Iterator

from pointworld_assets.clips.folder import KINDS
from pointworld_assets.clips.known_folders import known_folders
from pointworld_assets.droid.manifest import MANIFEST_COPY, RELEASE
from pointworld_assets.engine.integrity import Damage, check_scope, fault
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.selection import WANTED, Wanted
from pointworld_assets.snapshots.upkeep import check_store
from pointworld_assets.tables.user_table import RECORD, UserTable, damaged_table
from pointworld_assets.workspace.errors import PointWorldError
from pointworld_assets.workspace.home import Home


def verify_home(project: Project) -> tuple[list[Damage], int]:
    """The damage found, which is marked for the next run to repair, and the bytes read."""
    home = project.home
    stores = [home, *(folder for folder in known_folders(home, *KINDS) if not folder.uploads)]
    scopes = [(store, scope) for store in stores for scope in store.scopes()]
    if not scopes and not (home.root / "snapshots").is_dir():
        raise PointWorldError(f"{home.root} holds nothing to verify. Name another home with --home.")
    done, total = 0, sum(receipt.size for store in stores for receipt in store.all_receipts() if receipt)

    def advance(count: int) -> None:
        nonlocal done
        done += count
        project.progress("verify")(done, max(done + 1, total))

    damages = [*_lost_records(project), *_damaged_user_tables(home)]
    for store, scope in scopes:
        damages += check_scope(project, store, scope, advance)
    return damages + check_store(home, advance), done


def _damaged_user_tables(home: Home) -> Iterator[Damage]:
    """A measurement's rows have receipts. The others cannot be made again from the home."""
    for path in sorted(home.root.glob(f"tables/*/{RECORD}")):
        affects, own = str(damaged_table(home, path.parent.name)), UserTable.load_if_sound(path)
        if not own:
            yield Damage(str(path), "altered", affects)
        elif own.rows_digest and (cause := fault(rows := own.files(home)[0], own.rows_digest)):
            yield Damage(str(rows), cause, affects)


def _lost_records(project: Project) -> Iterator[Damage]:
    home, steps = project.home, project.steps
    if (home.root / WANTED).exists() and not Wanted.load_if_sound(home.root / WANTED):
        yield Damage(str(home.root / WANTED), "altered", "the wanted shards: save them again with `plan --save`")
    if (home.root / MANIFEST_COPY).exists() and RELEASE not in home.steps(RELEASE):
        yield Damage(home.receipt_path(RELEASE, RELEASE), "missing", RELEASE)
    for scope in (scope for scope in home.scopes() if scope.startswith("shard-")):
        with home.lock(scope):
            present = set(home.steps(scope))
            read = {name for step in present & steps.keys() for name in steps[step].reads}
            for step in (step for step in steps if step not in present):
                if step in read or any(any(home.root.glob(pattern)) for pattern in steps[step].files(scope)):
                    yield Damage(home.receipt_path(scope, step), "missing", f"{step} of {scope}")
