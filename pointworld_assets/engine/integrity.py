"""Hashes stored files against their receipts, and marks what is damaged for the next run."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from pointworld_assets.clips.stored import RESTORE, RestoreFacts, flows_were_dropped
from pointworld_assets.engine.project import Project
from pointworld_assets.workspace.files import Outputs, digest_file
from pointworld_assets.workspace.home import Home, Receipt, Store


class Damage(NamedTuple):
    path: str
    cause: str
    affects: str


def check_scope(
    project: Project, store: Store, scope: str, on_bytes: Callable[[int], None] = lambda count: None
) -> list[Damage]:
    damages = []
    with store.lock(scope):
        for name, receipt in {name: store.receipt(scope, name) for name in store.steps(scope)}.items():
            affects, path = f"{name} of {scope}", store.receipt_path(scope, name)
            if not receipt or not Receipt.load_if_sound(path):
                damages.append(Damage(path, "altered", affects))
            elif receipt.void:  # The next run redoes it in any case.
                damages.append(Damage(path, f"not redone since {receipt.void}", affects))
            if not receipt or receipt.void:
                continue
            step = project.steps.get(name) if store is project.home else None
            found = []
            files = _restored_files(project.home, scope, receipt) if step and name == RESTORE else receipt.outputs
            for file, (size, digest) in files.items():
                if cause := fault(store.root / file, digest):
                    found.append(Damage(str(store.root / file), cause, affects))
                on_bytes(size)
            if found:
                store.void(scope, name, f"{os.path.relpath(found[0].path, store.root)} is {found[0].cause}")
            if step and any(damage.cause == "altered" for damage in found):
                # What was made from the file may have been made after the damage.
                for reader in project.steps.values():
                    if name in reader.reads or (step.name == RESTORE and reader.reads_clips):
                        store.void(scope, reader.name, f"it was made from a damaged {name}")
            damages += found
    return damages


def _restored_files(home: Home, shard_id: str, receipt: Receipt) -> Outputs:
    """The flows files that should be on disk, or are."""
    if adopted := receipt.facts_as(RestoreFacts).adopted:
        return {file.path: (file.size, file.digest) for file in adopted.values()}
    may_lack = home.settings.keep != "all" or flows_were_dropped(home, shard_id, receipt)
    return {name: file for name, file in receipt.outputs.items() if not may_lack or (home.root / name).exists()}


def fault(path: Path, digest: str) -> str | None:
    try:
        return None if digest_file(path) == digest else "altered"
    except FileNotFoundError:
        return "missing"
    except OSError:
        return "unreadable"
