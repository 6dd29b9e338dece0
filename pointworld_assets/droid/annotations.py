"""DROID's language instructions: where their file is, and what it says."""

import json
import re
from pathlib import Path
from typing import NamedTuple

from pointworld_assets.workspace.errors import DamagedError, UsageError
from pointworld_assets.workspace.files import digest_bytes
from pointworld_assets.workspace.settings import Settings
from pointworld_assets.workspace.text import encodable, read_user_file

FILE = "droid_language_annotations.json"
MOST_ANNOTATIONS_BYTES = 200_000_000
_HUB = re.compile(r"hf://(?:(dataset|model)s/)?([\w.-]+/[\w.-]+)(?:@(\S+?))?/?")
_FIELD = "language_instruction"


class Fetched(NamedTuple):
    content: bytes
    revision: str


def local_file(address: str) -> Path | None:
    return None if "://" in address else Path(_file_at(address))


def fetch_annotations(settings: Settings) -> Fetched:
    address = settings.annotations
    if address.startswith("hf://"):
        return _from_hub(address, settings)
    if path := local_file(address):
        content = read_user_file(path, MOST_ANNOTATIONS_BYTES)
    else:
        from pointworld_assets.transfer.network import Network

        content = Network(settings, "Check ANNOTATIONS.").fetch(_file_at(address), MOST_ANNOTATIONS_BYTES)
    return Fetched(content, f"file-{digest_bytes(content)[:16]}")


def parse_annotations(content: bytes, origin: str) -> dict[str, list[str]]:
    """Each episode's distinct, tidied instructions, by its uuid in lower case: the file's labs differ in case."""
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise DamagedError(f"{origin} is not JSON: {error}.") from None
    entries = {uuid: e for uuid, e in document.items() if isinstance(e, dict)} if isinstance(document, dict) else {}
    if document and not any(name.startswith(_FIELD) for entry in entries.values() for name in entry):
        raise DamagedError(f'{origin} does not have the form {{"<uuid>": {{"{_FIELD}1": "..."}}}}.')
    found: dict[str, list[str]] = {}
    for uuid, entry in entries.items():
        texts = [
            _tidy(text) for name, text in sorted(entry.items()) if name.startswith(_FIELD) and isinstance(text, str)
        ]
        key = _tidy(uuid).lower()
        if distinct := list(dict.fromkeys(filter(None, found.get(key, []) + texts))):
            found[key] = distinct
    return found


def _tidy(text: str) -> str:
    return " ".join(encodable(text).split())


def _file_at(address: str) -> str:
    return address if address.partition("?")[0].lower().endswith(".json") else f"{address.rstrip('/')}/{FILE}"


def _from_hub(address: str, settings: Settings) -> Fetched:
    from pointworld_assets.transfer.hub import HubSource
    from pointworld_assets.transfer.sources import Repository

    match = _HUB.fullmatch(address)
    if not match:
        raise UsageError(
            f"ANNOTATIONS cannot be {address!r}. Give hf://OWNER/NAME[@REVISION], a URL, a folder or none."
        )
    kind, repository, asked = match.groups()
    source = HubSource(repository, asked, settings, Repository(FILE, (), (), lambda path: None), kind or "model")
    revision = asked if re.fullmatch("[0-9a-f]{40}", asked or "") else source.latest_revision()
    return Fetched(source.fetch(FILE, revision, MOST_ANNOTATIONS_BYTES), revision)
