"""Parameter ids, by which Burn matches an optimizer's state to a model. Here they are always in their text form."""

import base64
import hashlib
import re
import uuid

from fuseline.record.burn.releases import SHORT_IDS, UUIDS

_BASE32 = re.compile("[0-9a-v]{10}|[0-9a-v]{13}")
_UUID = "[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
IN_BINCODE = re.compile(rf"\x0a[0-9a-v]{{10}}|\x0d[0-9a-v]{{13}}|\x24{_UUID}".encode())
"""Any of the three forms that Burn makes, after its length."""


def id_number(text: str) -> int:
    """What is no number is hashed, as Burn does with a UUID. It only has to be the same in all files of a run."""
    if _BASE32.fullmatch(text):
        return int.from_bytes(base64.b32hexdecode(text.upper() + "=" * (-len(text) % 8)), "little")
    return int.from_bytes(_digest(text)[:8], "little")


def id_text(number: int) -> str:
    return _base32(number.to_bytes(8, "little"))


def new_id(path: str, release: int) -> str:
    """Follows from the parameter's path, so that files that are saved at different times still match."""
    if release in UUIDS:
        return str(uuid.UUID(bytes=_digest(path), version=4))
    return _base32(_digest(path)[: 6 if release in SHORT_IDS else 8])


def loadable(text: str) -> str:
    """Old releases took any string, on which later ones panic."""
    return text if _BASE32.fullmatch(text) or re.fullmatch(_UUID, text) else id_text(id_number(text))


def _digest(text: str) -> bytes:
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=16).digest()


def _base32(content: bytes) -> str:
    return base64.b32hexencode(content).decode().rstrip("=").lower()
