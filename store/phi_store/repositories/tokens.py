"""Named access tokens. Only the hash of a token is stored."""

import hashlib
import re
from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.orm import Session

from phi_common.owner_token import generate_token
from phi_core.errors import InputError
from phi_store.db.engine import get_database_time
from phi_store.db.tables import Token
from phi_store.errors import ConflictError, ForbiddenError, NotFoundError


@dataclass(frozen=True)
class User:
    """An authenticated client."""

    name: str
    admin: bool

    def check_ownership(self, owner: str) -> None:
        """Raise `ForbiddenError` unless this user is `owner` or an admin."""
        if not self.admin and self.name != owner:
            raise ForbiddenError(
                f"Only {owner} or an admin may modify this resource; the user is {self.name}."
            )


LOCAL_USER = User("local", admin=True)
"""The user of the owner's token. Stored jobs have this name as their `owner`."""


def _hash_secret(secret: str) -> str:
    # 256 random bits need no salt and no slow hash.
    return hashlib.sha256(secret.encode()).hexdigest()


def create_token(session: Session, name: str, *, admin: bool) -> str:
    """Create a token for the user `name`, and return its secret, which is not stored.

    Raises `InputError` if `name` is invalid, and `ConflictError` if it has an unrevoked token.
    """
    if not re.fullmatch(r"[\w.@-]{1,64}", name) or name == LOCAL_USER.name:
        raise InputError(
            f"The token's `name` must be 1 to 64 letters, digits or ._@- and must not be "
            f"{LOCAL_USER.name!r}; got {name!r}."
        )
    existing_token = session.get(Token, name)
    if existing_token and not existing_token.revoked:
        raise ConflictError(f"{name} already has a token. Revoke it first.")
    secret = generate_token()
    session.merge(
        Token(
            name=name,
            hash=_hash_secret(secret),
            admin=admin,
            revoked=False,
            created_at=get_database_time(session),
        )
    )
    return secret


def revoke_token(session: Session, name: str) -> None:
    """Revoke the token of the user `name`. Raises `NotFoundError` if there is none."""
    token = session.get(Token, name)
    if token is None:
        raise NotFoundError(f"There is no token with the name {name!r}.")
    token.revoked = True


def list_tokens(session: Session) -> list[Token]:
    """Return all tokens, including revoked ones, by name."""
    return list(session.scalars(select(Token).order_by(Token.name)))


def identify_user(session: Session, secret: str) -> User | None:
    """Return the user of the token `secret`, or None if it is unknown or revoked."""
    token = session.scalar(select(Token).where(Token.hash == _hash_secret(secret), ~Token.revoked))
    return User(token.name, token.admin) if token else None
