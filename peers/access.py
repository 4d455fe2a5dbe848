"""The secret that admits a peer to a run. Only proofs of it ever leave the process."""

import codecs
import os
import re
import secrets
import unicodedata
from pathlib import Path

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import constant_time, hashes, hmac
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt

KEY_VARIABLE = "PEERMEAN_ACCESS_KEY"
KEY_FILE_VARIABLE = "PEERMEAN_ACCESS_KEY_FILE"
PREFIX = "pmk1_"  # the format's version
MAX_KEY_FILE = 4096
NONCE_BYTES = 12

AccessKey = str | bytes | os.PathLike[str] | None

_WHOLE_KEY = re.compile(f"{PREFIX}[0-9a-f]{{64}}")
_DAMAGED_KEY = re.compile(f"^{PREFIX}|^(pmk1|.?[pmk1]{{1,4}}_)[0-9a-f]{{64}}$")  # which must not pass as another key
_QUOTES = "'\"`\u2018\u2019\u201c\u201d"


def generate() -> str:
    return PREFIX + secrets.token_hex(32)


def secret_from(given: AccessKey) -> bytes | None:
    """Return the secret that the argument or the environment holds or points to. Errors never quote it."""
    if given is None:
        file = os.environ.get(KEY_FILE_VARIABLE, "").strip()
        given = os.environ.get(KEY_VARIABLE, "").strip() or (Path(file) if file else None)
    if given is None:
        return None
    if isinstance(given, str) and (given.strip().endswith(".key") or os.path.isfile(given)):
        given = Path(given.strip())  # a file's name would make a weak key, and the mistake would not show
    if isinstance(given, os.PathLike):
        return _cleaned(_read(Path(os.path.expanduser(given))), f"The key file {given}")
    if not isinstance(given, str | bytes):
        raise TypeError(f"access_key must be a string or the path of a key file, not {type(given).__name__}")
    return _cleaned(given, "access_key")


class RunKey:
    """What a secret becomes within one run. scrypt makes guessing a weak one slow."""

    def __init__(self, secret: bytes, run: str) -> None:
        derived = Scrypt(salt=f"peermean/{run}".encode(), length=64, n=1 << 14, r=8, p=1).derive(secret)
        self._for_proofs = derived[:32]
        self._cipher = ChaCha20Poly1305(derived[32:])

    def proof(self, prover: str, verifier: str, prover_nonce: bytes, verifier_nonce: bytes) -> bytes:
        code = hmac.HMAC(self._for_proofs, hashes.SHA256())
        code.update(msgspec.msgpack.encode([prover, verifier, prover_nonce, verifier_nonce]))
        return code.finalize()

    def is_proof(self, shown: bytes, prover: str, verifier: str, prover_nonce: bytes, verifier_nonce: bytes) -> bool:
        return constant_time.bytes_eq(shown, self.proof(prover, verifier, prover_nonce, verifier_nonce))

    def seal(self, content: bytes, author: str) -> bytes:
        nonce = os.urandom(NONCE_BYTES)
        return nonce + self._cipher.encrypt(nonce, content, author.encode())

    def unseal(self, sealed: bytes, author: str) -> bytes | None:
        try:
            return self._cipher.decrypt(sealed[:NONCE_BYTES], sealed[NONCE_BYTES:], author.encode())
        except (InvalidTag, ValueError):
            return None


def key_for(run: str, given: AccessKey) -> RunKey | None:
    secret = secret_from(given)
    return None if secret is None else RunKey(secret, run)


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_KEY_FILE + 1)
    except OSError as error:
        name = "that was named" if PREFIX in str(path) else path
        raise ValueError(f"Cannot read the key file {name}: {error.strerror}. `peermean keygen` makes one.") from None
    if len(content) > MAX_KEY_FILE:
        raise ValueError(f"{path} is too large to be a key file. `peermean keygen` makes one.")
    return content


def _cleaned(key: str | bytes, source: str) -> bytes:
    """Undo what editors, shells and chat programs do to a line of text."""
    if isinstance(key, bytes):
        raw = key
        try:
            key = raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8")
        except UnicodeDecodeError:
            return raw
    text = unicodedata.normalize("NFC", key).strip("\ufeff\x1a").strip().strip(_QUOTES).strip()
    if not text:
        raise ValueError(f"{source} is empty. `peermean keygen` makes a key.")
    joined = "".join(text.split()).lower()
    if _WHOLE_KEY.fullmatch(joined):
        return joined.encode()
    if _DAMAGED_KEY.search(joined):
        raise ValueError(f"{source} is not a whole key: some characters are missing, extra or wrong. Copy it again.")
    return text.encode(errors="surrogateescape")
