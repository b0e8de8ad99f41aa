"""The secrets of one question's masks, and their Shamir shares on the way to the partners.

All shares travel in one broadcast, each sealed for its holder. Each also has a public hash, so a false reveal
is told from a true one, and the dealer's public key and hashed seed show whether the rebuilt secret is right.
"""

import hashlib
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from wardmesh.models.joint.messages import Dealt, digest
from wardmesh.models.privacy import masking, shamir

_SEALED_BYTES, _CHECK_BYTES = 2 * shamir.SECRET_BYTES + 16, 16


@dataclass(frozen=True)
class Dealer:
    """One member in one window. `secret` is that of its offer, and `partners` has each one's public key."""

    name: str
    secret: bytes
    window: bytes
    partners: Mapping[str, bytes]
    quorum: int

    def deal(self, step: int, key: bytes, seed: bytes) -> Dealt:
        keys, seeds = (shamir.split(each, self.partners, self.quorum) for each in (key, seed))
        nonce = secrets.token_bytes(12)
        sealed = (
            self._cipher(step, self.name, holder).encrypt(nonce, keys[holder] + seeds[holder], None)
            for holder in self._places
        )
        checks = (_check(keys[holder]) + _check(seeds[holder]) for holder in self._places)
        return Dealt(
            public=masking.public_key(key),
            seed_check=digest(seed),
            nonce=nonce,
            sealed=b"".join(sealed),
            checks=b"".join(checks),
        )

    def fits(self, dealt: Dealt) -> bool:
        holders = len(self.partners)
        return (len(dealt.sealed), len(dealt.checks)) == (holders * _SEALED_BYTES, holders * 2 * _CHECK_BYTES)

    def held(self, step: int, dealer: str, dealt: Dealt, *, seed: bool) -> bytes | None:
        """This member's share of one of the dealer's secrets, unless the dealer has given it a false one."""
        sealed = _part(dealt.sealed, self._places[self.name], _SEALED_BYTES)
        try:
            both = self._cipher(step, dealer, self.name).decrypt(dealt.nonce, sealed, None)
        except InvalidTag:
            return None
        share = _part(both, seed, shamir.SECRET_BYTES)
        return share if self.is_true(dealt, self.name, share, seed=seed) else None

    def is_true(self, dealt: Dealt, holder: str, share: bytes, *, seed: bool) -> bool:
        return _check(share) == _part(dealt.checks, 2 * self._places[holder] + seed, _CHECK_BYTES)

    def rebuilt(self, dealt: Dealt, shares: Mapping[str, bytes], *, seed: bool) -> bytes | None:
        """From a quorum of true shares. None if they are not those of the secret that the dealer named."""
        secret = shamir.join({holder: shares[holder] for holder in sorted(shares)[: self.quorum]})
        right = digest(secret) == dealt.seed_check if seed else masking.public_key(secret) == dealt.public
        return secret if right else None

    @cached_property
    def _places(self) -> dict[str, int]:
        return {name: place for place, name in enumerate(sorted(self.partners))}

    @cached_property
    def _shared(self) -> dict[str, bytes]:
        return masking.shared_secrets(self.secret, self.partners)

    def _cipher(self, step: int, dealer: str, holder: str) -> AESGCM:
        """Tied to the window, so a holder opens a share only among the partners that it was made for."""
        other = holder if dealer == self.name else dealer
        return AESGCM(masking.derived(self._shared[other], digest(self.window, step, dealer, holder)))


def _check(share: bytes) -> bytes:
    return hashlib.sha256(b"wardmesh share" + share).digest()[:_CHECK_BYTES]


def _part(parts: bytes, place: int, size: int) -> bytes:
    return parts[place * size : (place + 1) * size]
