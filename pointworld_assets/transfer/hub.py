"""A release on the Hugging Face Hub."""

import os
from collections.abc import Iterator
from fnmatch import fnmatchcase

import huggingface_hub as hub
from huggingface_hub.errors import HFValidationError, OfflineModeIsEnabled
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from pointworld_assets.transfer.network import Network
from pointworld_assets.transfer.sources import RemoteFile, Repository, Source
from pointworld_assets.workspace.errors import PointWorldError, UnreachableError, UsageError
from pointworld_assets.workspace.settings import Settings


class HubSource(Source):
    def __init__(self, repository: str, revision: str | None, settings: Settings, expected: Repository) -> None:
        self.expected = expected
        self.identity = f"hf://datasets/{repository}"
        self._repository = repository
        self._asked = revision or "main"
        self._timeout = settings.timeout_seconds
        self._api = hub.HfApi(endpoint=os.environ.get("HF_ENDPOINT", "").rstrip("/") or None)
        # Not the Hub client's own session, which it closes after a connection error.
        self._network = Network(settings)

    def latest_revision(self) -> str:
        address = f"{self.identity}@{self._asked}"
        try:
            info = self._network.retry(
                address, lambda: self._api.dataset_info(self._repository, revision=self._asked, timeout=self._timeout)
            )
        except HFValidationError as error:
            raise UsageError(f"SOURCE cannot be {address}: {error}") from None
        except OfflineModeIsEnabled:
            raise UnreachableError(f"{address} is out of reach while HF_HUB_OFFLINE is set.") from None
        except (ValueError, KeyError, TypeError):
            info = None
        if not info or not info.sha:
            raise PointWorldError(f"{self._api.endpoint} did not answer like the Hub. Check HF_ENDPOINT.")
        return info.sha

    def listing(self, revision: str) -> list[RemoteFile]:
        def list_tree() -> list[hub.RepoFile | hub.RepoFolder]:
            hub.get_session().timeout = self._timeout  # It has none, and this call takes none.
            return list(
                self._api.list_repo_tree(self._repository, repo_type="dataset", revision=revision, recursive=True)
            )

        tree = self._network.retry(f"{self.identity}@{revision}", list_tree)
        globs = self.expected.listed_files
        return [
            RemoteFile(path=item.path, size=item.size, sha256=item.lfs.sha256 if item.lfs else None)
            for item in sorted(tree, key=lambda item: item.path)
            if isinstance(item, hub.RepoFile)
            and any(fnmatchcase(item.path, glob) and item.path.count("/") == glob.count("/") for glob in globs)
        ]

    def describe(self, path: str) -> str:
        return f"{self.identity}/{path}"

    def _stream(self, path: str, revision: str) -> Iterator[bytes]:
        url = hub.hf_hub_url(
            self._repository, path, repo_type="dataset", revision=revision, endpoint=self._api.endpoint
        )
        return self._network.stream(url, build_hf_headers(library_name="pointworld-assets"))
