"""Hashes stored files against their receipts, and marks what is damaged for the next run."""

import os
from collections.abc import Callable
from typing import NamedTuple

from pointworld_assets.pipeline.graph import STEPS
from pointworld_assets.workspace.digests import digest_file
from pointworld_assets.workspace.store import Store


class Damage(NamedTuple):
    path: str
    cause: str
    affects: str


def check_scope(
    store: Store, scope: str, *, flows_optional: bool = False, on_bytes: Callable[[int], None] = lambda count: None
) -> list[Damage]:
    damages = []
    with store.lock(scope):
        for step, receipt in {step: store.receipt(scope, step) for step in store.steps(scope)}.items():
            if not receipt or receipt.void:  # The next run redoes it in any case.
                cause = f"not redone since {receipt.void}" if receipt else "altered"
                damages.append(Damage(store.receipt_path(scope, step), cause, f"{step} of {scope}"))
                continue
            files = {str(store.root / name): recorded for name, recorded in receipt.outputs.items()}
            files |= {path: (size, digest) for path, size, _, digest in receipt.facts.get("adopted", {}).values()}
            found = []
            for path, (size, digest) in files.items():
                fault = _fault(path, digest)
                on_bytes(size)
                if fault and not (fault == "missing" and step == "shard" and flows_optional and receipt.outputs):
                    found.append(Damage(path, fault, f"{step} of {scope}"))
            if found:
                store.void(scope, step, f"{os.path.relpath(found[0].path, store.root)} is {found[0].cause}")
            if any(damage.cause == "altered" for damage in found):
                # What was made from the file may have been made after the damage.
                for reader in (name for name, other in STEPS.items() if step in other.reads):
                    store.void(scope, reader, f"it was made from a damaged {step}")
            damages += found
    return damages


def _fault(path: str, digest: str) -> str | None:
    try:
        return None if digest_file(path) == digest else "altered"
    except FileNotFoundError:
        return "missing"
    except OSError:
        return "unreadable"
