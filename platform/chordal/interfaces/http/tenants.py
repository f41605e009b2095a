"""Routes for tenants' settings and spending."""

from typing import cast

from fastapi import APIRouter

from chordal.client.fields import TenantFields
from chordal.core.errors import Forbidden
from chordal.core.quotas import Tenant, TenantSettings
from chordal.interfaces.http.access import Caller

router = APIRouter(prefix="/tenants", tags=["tenants"])


@router.get("")
async def list_tenants(caller: Caller) -> list[Tenant]:
    """List the tenants that have their own settings, or a finished task from this month."""
    caller.require_operator("The list covers every tenant")
    return await caller.client.tenants()


@router.get("/{name:path}")
async def get_tenant(caller: Caller, name: str) -> Tenant:
    """Its settings and its spending. A tenant's token may read its own."""
    if caller.holder.user:
        raise Forbidden("The spending covers every user, and this token is limited to one.")
    return await caller.client.tenant(caller.tenant(name) or name)


@router.patch("/{name:path}")
async def set_tenant(caller: Caller, name: str, settings: TenantSettings) -> Tenant:
    """Override the project file in the fields that are given. Null lifts a limit."""
    caller.require_deciding_operator("change a tenant's settings")
    return await caller.client.set_tenant(name, **cast(TenantFields, settings.given()))


@router.post("/{name:path}/reset")
async def reset_tenant(caller: Caller, name: str) -> Tenant:
    """Go back to the project file's settings."""
    caller.require_deciding_operator("change a tenant's settings")
    return await caller.client.reset_tenant(name)
