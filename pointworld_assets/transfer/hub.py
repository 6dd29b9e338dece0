"""A repository on the Hugging Face Hub.

Its client supplies the token and the addresses. The requests are ours, since some of the client's have no time-out.
"""

import os
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from urllib.parse import quote

import huggingface_hub as hub
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import get_token_to_send, validate_repo_id  # type: ignore[attr-defined]

from pointworld_assets.transfer.network import Network
from pointworld_assets.transfer.sources import RemoteFile, Repository, Source
from pointworld_assets.workspace.errors import PointWorldError, UnreachableError, UsageError
from pointworld_assets.workspace.settings import Settings, require_host

_ADVICE = (
    "If the repository is gated or private, accept its terms on the Hub and set HF_TOKEN to a token that may read it."
)


class HubSource(Source):
    def __init__(
        self,
        repository: str,
        revision: str | None,
        settings: Settings,
        expected: Repository,
        kind: str = "dataset",
        warn: Callable[[str], None] = lambda message: None,
    ) -> None:
        self.expected = expected
        self.identity = f"hf://{kind}s/{repository}"
        try:
            validate_repo_id(repository)
        except HFValidationError as error:
            raise UsageError(f"{self.identity} is no address on the Hub: {error}") from None
        self._repository = repository
        self._kind = kind
        self._asked = revision or "main"
        self._endpoint = os.environ.get("HF_ENDPOINT", "").rstrip("/") or hub.constants.ENDPOINT
        require_host(self._endpoint, "HF_ENDPOINT")
        self._api = f"{self._endpoint}/api/{kind}s/{repository}"
        self._network = Network(settings, _ADVICE, _headers(), warn)

    def latest_revision(self) -> str:
        self._require_online()
        with self._expecting_the_hub():
            return str(self._network.get(f"{self._api}/revision/{quote(self._asked, safe='')}").json()["sha"])

    def listing(self, revision: str) -> list[RemoteFile]:
        files, url = [], f"{self._api}/tree/{revision}?recursive=true"
        with self._expecting_the_hub():
            while url:
                if not url.startswith(f"{self._endpoint}/"):  # The token goes to the Hub only.
                    url = f"{self._endpoint}/api/{url.partition('/api/')[2]}"
                page = self._network.get(url)
                files += [
                    RemoteFile(path=item["path"], size=item["size"], sha256=(item.get("lfs") or {}).get("oid"))
                    for item in page.json()
                    if item["type"] == "file" and self._is_listed(item["path"])
                ]
                url = page.links.get("next", {}).get("url", "")
        return sorted(files, key=lambda file: file.path)

    def describe(self, path: str) -> str:
        return f"{self.identity}/{path}"

    def fetch(self, path: str, revision: str, limit: int) -> bytes:
        """A small file, with no listing."""
        self._require_online()
        return self._network.fetch(self._url(path, revision), limit)

    def _stream(self, file: RemoteFile, revision: str) -> Generator[bytes, None, None]:
        return self._network.stream(self._url(file.path, revision), file.size)

    def _url(self, path: str, revision: str) -> str:
        return hub.hf_hub_url(self._repository, path, repo_type=self._kind, revision=revision, endpoint=self._endpoint)

    def _require_online(self) -> None:
        if hub.constants.HF_HUB_OFFLINE:
            raise UnreachableError(f"{self.identity} is out of reach while HF_HUB_OFFLINE is set.")

    def _is_listed(self, path: str) -> bool:
        return any(
            fnmatchcase(path, glob) and path.count("/") == glob.count("/") for glob in self.expected.listed_files
        )

    @contextmanager
    def _expecting_the_hub(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, KeyError, TypeError):
            raise PointWorldError(f"{self._endpoint} did not answer like the Hub. Check HF_ENDPOINT.") from None


def _headers() -> dict[str, str]:
    """The client's `build_hf_headers` would add telemetry, and send a request of its own to get it."""
    token = get_token_to_send(None)
    return {"user-agent": "pointworld-assets"} | ({"authorization": f"Bearer {token}"} if token else {})
