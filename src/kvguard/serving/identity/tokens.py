"""From a JWT to the tenant, user and plan that it names (G1).

Only the policy says which algorithms and keys count. Nothing that a token says is repeated in an error.
"""

import re
import time
from collections.abc import Mapping, Sequence
from typing import Any

import jwt

from kvguard.policy.schema import JwtTable
from kvguard.serving.identity.context import Principal
from kvguard.serving.identity.key_sets import Key, KeySet
from kvguard.serving.refusals import Refusal

CLOCK_SKEW_SECONDS = 60
"""How far a provider's clock may be ahead, for `nbf` and `iat`. `exp` gets no allowance."""

_FORM = re.compile(r"ey[\w-]+\.[\w-]+\.[\w-]*", re.ASCII)
_CAUSES: dict[type[Exception], str] = {
    jwt.InvalidIssuerError: "it is from another issuer",
    jwt.InvalidAudienceError: "it is for another audience",
    jwt.ImmatureSignatureError: "its time has not come yet",
    jwt.MissingRequiredClaimError: "it lacks exp, iss or aud",
}


def is_token(credential: str) -> bool:
    return _FORM.fullmatch(credential) is not None


async def read_token(settings: JwtTable, keys: KeySet, token: str) -> Principal:
    """Raises Refusal. A token is called expired only if nothing else is wrong with it."""
    try:
        header = jwt.get_unverified_header(token)
    except (jwt.PyJWTError, RecursionError, ValueError):
        raise _invalid("it is malformed") from None
    if (algorithm := header.get("alg")) not in settings.algorithms:
        raise _invalid("its algorithm is not accepted")
    found = [key for key in await keys.find(header.get("kid")) if key.algorithm in (algorithm, None)]
    claims = _verify(settings, found, token)
    if (tenant := _claim(claims, settings.tenant_claim)) is None:
        raise _invalid(f"it lacks the claim {settings.tenant_claim}")
    user, plan = _claim(claims, settings.user_claim), _claim(claims, settings.plan_claim)
    if type(claims["exp"]) not in (int, float):
        raise _invalid("its exp is not a number")
    if not time.time() < claims["exp"]:
        raise Refusal("token_expired", "the token has expired")
    return Principal(tenant, user, plan=plan, source="token")


def _verify(settings: JwtTable, keys: Sequence[Key], token: str) -> dict[str, Any]:
    for key in keys:
        try:
            return jwt.decode(
                token,
                key.public,
                algorithms=settings.algorithms,
                issuer=settings.issuer,
                audience=settings.audience,
                leeway=CLOCK_SKEW_SECONDS,
                # PyJWT would refuse a `sub` or `jti` that is an integer.
                options={"require": ["exp"], "verify_exp": False, "verify_sub": False, "verify_jti": False},
            )
        except (jwt.InvalidSignatureError, jwt.InvalidKeyError, TypeError):
            continue  # another key's signature, or a key of another type
        except (jwt.PyJWTError, OverflowError, RecursionError, ValueError) as error:
            raise _invalid(_CAUSES.get(type(error), "it is malformed")) from None
    raise _invalid("none of the provider's keys has signed it")


def _claim(claims: Mapping[str, Any], name: str | None) -> str | None:
    """A name with dots is first taken as it is, as for a URL, and then as a path into nested objects."""
    if name is None:
        return None
    value: Any = claims
    for part in [name] if name in claims else name.split("."):
        value = value.get(part) if isinstance(value, dict) else None
    if value is None or type(value) in (str, int):
        return None if value in (None, "") else str(value)
    raise _invalid(f"its claim {name} is neither text nor an integer")


def _invalid(cause: str) -> Refusal:
    return Refusal("token_invalid", f"the token is not valid: {cause}")
