"""SMART Backend Services: the node's key, and the signed assertion that it trades for a token."""

import base64
import hashlib
import json
import time
import uuid
from pathlib import Path
from typing import Any

import jwt
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from wardmesh.streams.ehr.settings import FhirSettings
from wardmesh.streams.errors import InputError

ASSERTION_S = 240
"""The most is five minutes, and the server's clock may be a little behind."""


def new_key() -> str:
    """As PEM. Servers must take RS384 and ES384 alike, but some take only the first."""
    key = rsa.generate_private_key(65537, 3072)
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    return key.private_bytes(*form).decode()


class ClientKey:
    def __init__(self, settings: FhirSettings, folder: Path) -> None:
        path, self._client = folder / settings.key_file, settings.client_id
        try:
            key = serialization.load_pem_private_key(path.read_bytes(), None)
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}; make a key with `wardmesh fhir key`") from None
        except (ValueError, TypeError, UnsupportedAlgorithm):
            key = None
        is_rsa = isinstance(key, rsa.RSAPrivateKey) and key.key_size >= 2048
        is_p384 = isinstance(key, ec.EllipticCurvePrivateKey) and isinstance(key.curve, ec.SECP384R1)
        if not (isinstance(key, rsa.RSAPrivateKey | ec.EllipticCurvePrivateKey) and (is_rsa or is_p384)):
            raise InputError(
                f"{path}: SMART needs a private key in PEM with no password: RSA-2048 or more, or P-384"
            )
        self._key, self._algorithm = key, "RS384" if is_rsa else "ES384"
        whole = jwt.get_algorithm_by_name(self._algorithm).to_jwk(key.public_key(), as_dict=True)
        self._public = {name: whole[name] for name in ("crv", "e", "kty", "n", "x", "y") if name in whole}
        digest = hashlib.sha256(json.dumps(self._public, separators=(",", ":")).encode()).digest()
        self._id = settings.key_id or base64.urlsafe_b64encode(digest).decode().rstrip("=")  # RFC 7638

    @property
    def jwks(self) -> dict[str, Any]:
        """What the server's administrator registers."""
        return {"keys": [self._public | {"kid": self._id, "alg": self._algorithm, "use": "sig"}]}

    def token_request(self, token_url: str, scope: str) -> dict[str, str]:
        claims = {"iss": self._client, "sub": self._client, "aud": token_url, "jti": str(uuid.uuid4())}
        timed = {**claims, "exp": int(time.time()) + ASSERTION_S}
        return {
            "grant_type": "client_credentials",
            "scope": scope,
            "client_assertion_type": "urn:ietf:params:oauth:client-assertion-type:jwt-bearer",
            "client_assertion": jwt.encode(timed, self._key, self._algorithm, {"kid": self._id}),
        }
