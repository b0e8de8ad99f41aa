"""Pairwise masking (Bonawitz et al., CCS 2017): members learn a sum and none of its terms.

    masked_i = plain_i + PRG(seed_i) + sum over j of ±PRG(X25519(key_i, key_j), i, j)

The sign is + where i < j, so the pairs' masks cancel in the sum. To remove the rest, the members rebuild from
their shares a contributor's `seed`, or the `key` of a partner that did not contribute. They never rebuild
both, and one alone leaves a term hidden.

Averaging sums round(scale n_i w_i) modulo 2^32, and joint noise sums noised integers modulo 2^64.
"""

from collections.abc import Iterable, Mapping
from functools import reduce
from operator import add
from typing import Annotated, TypeVar

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from numpy.typing import NDArray
from pydantic import AfterValidator, Field, StrictBytes

from wardmesh.models.privacy.shamir import SECRET_BYTES

U = TypeVar("U", np.uint32, np.uint64)

Weights = NDArray[np.float32]
Ring = NDArray[np.uint32]
"""Integers modulo 2**32: the weights in fixed point, the count of records, and a 1 to check the sum by."""

TRAILER = 2
LARGEST_WEIGHT = 32.0
MAX_MAGNITUDE = 7


def magnitude(records: int) -> int:
    """The count's number of hexadecimal digits: enough to agree on a scale, while the count stays masked."""
    return (records.bit_length() + 3) // 4


def scale_for(magnitudes: Iterable[int]) -> float:
    """The finest fixed point at which these partners' weighted sum cannot wrap around."""
    return 2**31 / (LARGEST_WEIGHT * sum(1 << 4 * each for each in magnitudes))


def public_key(key: bytes) -> bytes:
    return X25519PrivateKey.from_private_bytes(key).public_key().public_bytes_raw()


def require_usable(public: bytes) -> bytes:
    """Raise ValueError for a point of low order, with which a pair's mask would be known to all."""
    _PROBE.exchange(X25519PublicKey.from_public_bytes(public))
    return public


def quantise(weights: Weights, records: int, scale: float) -> Ring:
    fixed = np.rint(np.clip(weights, -LARGEST_WEIGHT, LARGEST_WEIGHT).astype(np.float64) * (records * scale))
    return np.append(fixed, [records, 1]).astype(np.int64).astype(np.uint32)


def mask(plain: NDArray[U], name: str, key: bytes, seed: bytes, partners: Mapping[str, bytes]) -> NDArray[U]:
    return plain + _stream(seed, plain) + _pair_masks(name, key, partners, plain)


def total(
    masked: Mapping[str, NDArray[U]], secrets: Mapping[str, bytes], partners: Mapping[str, bytes]
) -> NDArray[U]:
    """The sum of what the contributors masked, given each one's seed and each other partner's key."""
    found = reduce(add, masked.values())
    contributors = {name: partners[name] for name in masked}
    for name in partners:
        if name in masked:
            found = found - _stream(secrets[name], found)
        else:
            found = found + _pair_masks(name, secrets[name], contributors, found)
    return found


def unmask(
    updates: Mapping[str, Ring], secrets: Mapping[str, bytes], partners: Mapping[str, bytes], scale: float
) -> Weights | None:
    """The average of quantised updates; None if a secret is false."""
    summed = total(updates, secrets, partners)
    records, terms = map(int, summed[-TRAILER:])
    if terms != len(updates) or not records:
        return None
    average: Weights = (summed[:-TRAILER].view(np.int32) / (records * scale)).astype(np.float32)
    return average


def shared_secrets(key: bytes, partners: Mapping[str, bytes]) -> dict[str, bytes]:
    """What `key` agrees on with each of these public keys."""
    private = X25519PrivateKey.from_private_bytes(key)
    return {
        name: private.exchange(X25519PublicKey.from_public_bytes(each)) for name, each in partners.items()
    }


def derived(secret: bytes, purpose: bytes) -> bytes:
    return HKDF(SHA256(), length=32, salt=None, info=purpose).derive(secret)


def _pair_masks(name: str, key: bytes, partners: Mapping[str, bytes], like: NDArray[U]) -> NDArray[U]:
    masks = np.zeros_like(like)
    for partner, secret in shared_secrets(key, partners).items():
        if partner != name:
            # Without the names, a member who copied another's public key could make two masks cancel.
            stream = _stream(secret + " ".join(sorted((name, partner))).encode(), like)
            masks += stream if name < partner else -stream
    return masks


def _stream(secret: bytes, like: NDArray[U]) -> NDArray[U]:
    # A fixed nonce is safe, as every secret is drawn for one round and gives one stream.
    cipher = Cipher(algorithms.AES(derived(secret, b"wardmesh mask")), modes.CTR(bytes(16))).encryptor()
    return np.frombuffer(cipher.update(bytes(like.nbytes)), like.dtype.newbyteorder("<"))


_PROBE = X25519PrivateKey.generate()

Bytes32 = Annotated[StrictBytes, Field(min_length=SECRET_BYTES, max_length=SECRET_BYTES)]
PublicKey = Annotated[Bytes32, AfterValidator(require_usable)]
