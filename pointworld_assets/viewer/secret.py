"""The secret in the viewer's address, which keeps out the machine's other users."""

import os
import re
import secrets
from contextlib import suppress
from pathlib import Path

from pointworld_assets.workspace.home import Home

_BYTES = 24


def viewer_secret(home: Home) -> str:
    """A user keeps theirs for a home, so that an open page goes on after a restart.

    Where no file can be private, each start has a new one.
    """
    secret = secrets.token_hex(_BYTES)
    if not home.takes_notes:
        return secret
    path = Path(home.receipts, "viewer", f"secret-of-{os.getuid()}")
    with suppress(OSError):
        path.parent.mkdir(exist_ok=True)
        with open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600), "r+b") as file:
            status = os.fstat(file.fileno())
            if status.st_uid != os.getuid() or status.st_mode & 0o077 or status.st_nlink > 1:
                return secret
            if re.fullmatch(b"[0-9a-f]{%d}" % len(secret), kept := file.read(len(secret))):
                return kept.decode()
            file.seek(0)
            file.write(secret.encode())
    return secret
