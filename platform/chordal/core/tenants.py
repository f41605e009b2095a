"""How a tenant is named in paths and keys, and what plug-ins are told when one is forgotten."""

from dataclasses import dataclass
from hashlib import sha256


def tenant_id(tenant: str) -> str:
    """Return 32 hex digits that identify a tenant, whatever characters its name has."""
    return sha256(tenant.encode(errors="surrogatepass")).hexdigest()[:32]


@dataclass(frozen=True)
class Erasure:
    """One run of `forget`. It is kept after the tenant's data is gone, so it holds no name."""

    tenant_id: str
    """What the function `tenant_id` returns for the forgotten tenant."""
    at: float
    """The time on Redis's clock. Later data belongs to a new tenant with the same name."""
