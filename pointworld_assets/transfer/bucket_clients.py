"""The fsspec clients for object stores, and what their errors mean."""

import os
import re
import threading
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from pointworld_assets.transfer.retrying import ATTEMPTS
from pointworld_assets.workspace.errors import NotFoundError, PointWorldError, UnreachableError, UsageError

EXTRAS = {"s3": "s3", "gs": "gcs"}
"""By scheme."""
MOST_REQUESTS = 64
_MODULES = {"s3": "s3fs", "gs": "gcsfs"}
_SECRETS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_ADVICE = {
    "s3": "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE; and AWS_ENDPOINT_URL outside AWS.",
    "gs": "Check GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth application-default login`.",
}
_LASTING = re.compile(r"Credential|Profile|Region|ParamValidation|RefreshError|InvalidConfig")
# Those of a parent process stay here unused: collecting one would close connections that the parent shares.
_clients: dict[object, Any] = {}


def require_extra(scheme: str, address: str) -> None:
    if not find_spec(_MODULES[scheme]):
        extra = EXTRAS[scheme]
        raise UsageError(f'{address} needs the {extra} extra. In the checkout: pip install ".[{extra}]"')


def client(scheme: str, timeout: float) -> Any:
    """One for each process. It retries nothing: our own policy does."""
    key = (os.getpid(), scheme, timeout, *map(os.environ.get, (*_SECRETS, "AWS_ENDPOINT_URL", "STORAGE_EMULATOR_HOST")))
    if key not in _clients:
        with _clients.setdefault(os.getpid(), threading.Lock()):
            _clients[key] = _clients.get(key) or (_s3 if scheme == "s3" else _gcs)(timeout)
    return _clients[key]


def _s3(timeout: float) -> Any:
    from s3fs import S3FileSystem

    config = {
        "max_pool_connections": MOST_REQUESTS,
        "read_timeout": timeout,
        "connect_timeout": timeout,
        "retries": {"total_max_attempts": 1},
    }
    # Without a fixed size of parts, R2 refuses an upload.
    made = S3FileSystem(
        config_kwargs=config, fixed_upload_size=True, use_listings_cache=False, skip_instance_cache=True
    )
    made.retries = 1
    made.connect()
    return made


def _gcs(timeout: float) -> Any:
    from gcsfs.core import GCSFileSystem

    emulated = {"token": "anon"} if os.environ.get("STORAGE_EMULATOR_HOST") else {}
    patience = import_module("aiohttp").ClientTimeout(sock_connect=timeout, sock_read=timeout)
    return GCSFileSystem(requests_timeout=patience, use_listings_cache=False, skip_instance_cache=True, **emulated)


def is_transient(error: BaseException) -> bool:
    """The clients raise many kinds of error for a broken connection, so it is the lasting ones that are listed."""
    if status := _status(error):
        return status in (408, 429) or status >= 500
    lasting = (FileNotFoundError, PermissionError, PointWorldError, ValueError, TypeError)
    return isinstance(error, Exception) and not isinstance(error, lasting) and not _LASTING.search(type(error).__name__)


def describe(error: Exception, scheme: str, address: str) -> PointWorldError:
    cause = " ".join(str(error).split())[:400] or type(error).__name__
    for secret in filter(None, map(os.environ.get, _SECRETS)):
        cause = cause.replace(secret, "...")
    if isinstance(error, FileNotFoundError):
        return NotFoundError(f"{address} does not exist. Check the address.")
    if is_transient(error):
        return UnreachableError(f"{address} still failed after {ATTEMPTS} attempts ({cause}). Run again later.")
    return PointWorldError(f"{address} was refused ({cause}). {_ADVICE[scheme]}")


def _status(error: BaseException) -> int | None:
    if type(error).__module__.startswith("gcsfs"):
        return getattr(error, "code", None)
    answer = getattr(error.__cause__ or error, "response", None)
    if isinstance(answer, dict):
        return int(answer.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))
    return 403 if str(error).startswith("Forbidden") else None
