"""The fsspec clients for object stores, and what their errors mean."""

import inspect
import os
import re
import threading
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from pointworld_assets.workspace.errors import NotFoundError, PointWorldError, UnreachableError, UsageError
from pointworld_assets.workspace.files import stamp
from pointworld_assets.workspace.install import is_light
from pointworld_assets.workspace.workers import MOST_THREADS

EXTRAS = {"s3": "s3", "gs": "gcs"}
"""By scheme."""
_MODULES = {"s3": "s3fs", "gs": "gcsfs"}
_SECRETS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_SETTINGS = (*_SECRETS, "AWS_PROFILE", "AWS_ENDPOINT_URL", "STORAGE_EMULATOR_HOST")
_PROFILE_FILES = {"AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials", "AWS_CONFIG_FILE": "~/.aws/config"}
_ADVICE = {
    "s3": "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE; and AWS_ENDPOINT_URL outside AWS.",
    "gs": "Check GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth application-default login`.",
}
_MAY_BE_ABSENT = "S3 gives that answer for an absent object too, unless you have the right s3:ListBucket on its bucket."
_LASTING = re.compile(r"Credential|Profile|Region|ParamValidation|RefreshError|InvalidConfig")
# Those of a parent process stay here unused: collecting one would close connections that the parent shares.
_clients: dict[object, Any] = {}


def require_extra(scheme: str, address: str) -> None:
    if not find_spec(_MODULES[scheme]):
        extra, project = EXTRAS[scheme], "pointworld-assets-loader" if is_light() else "pointworld-assets"
        raise UsageError(f'{address} needs the {extra} extra. Run: pip install "{project}[{extra}]"')


def client(scheme: str, timeout: float) -> Any:
    """One for each process. It retries nothing: our own policy does.

    A client reads a profile's files only once, so a new one is made when they change.
    """
    files = (stamp(os.path.expanduser(os.environ.get(name, path))) for name, path in _PROFILE_FILES.items())
    key = (os.getpid(), scheme, timeout, *map(os.environ.get, _SETTINGS), *files)
    if key not in _clients:
        with _clients.setdefault(os.getpid(), threading.Lock()):
            _clients[key] = _clients.get(key) or (_s3 if scheme == "s3" else _gcs)(timeout)
    return _clients[key]


def _s3(timeout: float) -> Any:
    from s3fs import S3FileSystem

    config = {
        "max_pool_connections": MOST_THREADS,
        "read_timeout": timeout,
        "connect_timeout": timeout,
        "retries": {"total_max_attempts": 1},
        "request_checksum_calculation": "when_required",  # R2 is reported to refuse checksum trailers.
    }
    made = S3FileSystem(config_kwargs=config, use_listings_cache=False, skip_instance_cache=True)
    made.retries = 1
    made.connect()
    return made


def _gcs(timeout: float) -> Any:
    from gcsfs.core import GCSFileSystem

    emulated = {"token": "anon"} if os.environ.get("STORAGE_EMULATOR_HOST") else {}
    patience = import_module("aiohttp").ClientTimeout(sock_connect=timeout, sock_read=timeout)
    made = GCSFileSystem(requests_timeout=patience, use_listings_cache=False, skip_instance_cache=True, **emulated)
    # gcsfs has no setting for its own retries, which also log a traceback for each failure.
    made._request = partial(inspect.unwrap(GCSFileSystem._request), made)
    return made


def is_transient(error: BaseException) -> bool:
    """The clients raise many kinds of error for a broken connection, so it is the lasting ones that are listed."""
    if status := _status(error):
        return status in (408, 429) or status >= 500 or has_expired(error)
    lasting = (FileNotFoundError, PermissionError, PointWorldError, ValueError, TypeError)
    return isinstance(error, Exception) and not isinstance(error, lasting) and not _LASTING.search(type(error).__name__)


def is_silence(error: BaseException) -> bool:
    return not _status(error)


def describe(error: Exception, scheme: str, address: str, effort: str) -> PointWorldError:
    cause = " ".join(str(error).split())[:400] or type(error).__name__
    for secret in filter(None, map(os.environ.get, _SECRETS)):
        cause = cause.replace(secret, "...")
    if isinstance(error, FileNotFoundError):
        return NotFoundError(f"{address} does not exist. Check the address.")
    if has_expired(error):
        return PointWorldError(f"{address} was refused ({cause}). Renew the session token, and run again.")
    if is_transient(error):
        return UnreachableError(f"{address} still failed after {effort} ({cause}). Run again later.")
    may_be_absent = [_MAY_BE_ABSENT] if scheme == "s3" and _s3_code(error) in ("403", "AccessDenied") else []
    return PointWorldError(" ".join([f"{address} was refused ({cause}).", *may_be_absent, _ADVICE[scheme]]))


def has_expired(error: BaseException) -> bool:
    """That is worth retrying, since the profile may be renewed meanwhile. An answer to HEAD has only its status."""
    return _s3_code(error) in ("ExpiredToken", "TokenRefreshRequired", "400")


def _status(error: BaseException) -> int | None:
    if type(error).__module__.startswith("gcsfs"):
        return getattr(error, "code", None)
    if answer := _s3_answer(error):
        return int(answer.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))
    return 403 if str(error).startswith("Forbidden") else None


def _s3_code(error: BaseException) -> str | None:
    code: str | None = _s3_answer(error).get("Error", {}).get("Code")
    return code


def _s3_answer(error: BaseException) -> dict[str, Any]:
    answer = getattr(error.__cause__ or error, "response", None)
    return answer if isinstance(answer, dict) else {}
