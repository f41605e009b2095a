"""Routes that add, search, list and delete a tenant's documents."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from chordal.core.corpus import Content, DocumentQuery, DocumentSummary, Passage, TextDocument
from chordal.core.errors import Forbidden
from chordal.core.record import Record
from chordal.interfaces.http.access import Access, Caller, needs
from chordal.interfaces.http.tasks import link_next

router = APIRouter(tags=["documents"])
Tenant = Annotated[
    str | None, Query(description="Whose documents. By default, the token's tenant.")
]


class DocumentBatch(Record):
    documents: list[TextDocument]
    """The documents to add or replace."""


class Changed(Record):
    changed: int
    """How many documents were added, replaced by other content, or deleted."""


@router.post("/documents")
async def add_documents(caller: Caller, body: DocumentBatch, tenant: Tenant = None) -> Changed:
    """Add documents, and replace those that have the same ids."""
    owner = _owner(caller, tenant, write=True)
    return Changed(changed=await caller.client.documents.add_many(body.documents, owner))


@router.post("/documents/search")
async def search_documents(
    caller: Caller, body: DocumentQuery, tenant: Tenant = None
) -> list[Passage]:
    """Find the passages that best match a query. Each has an id to cite."""
    owner = _owner(caller, tenant)
    return await caller.client.documents.search(body.query, owner, body.limit, body.metadata)


@router.get("/documents")
async def list_documents(
    caller: Caller,
    request: Request,
    response: Response,
    tenant: Tenant = None,
    after: Annotated[str, Query(description="For the next page, the last document's id.")] = "",
    limit: Annotated[int, Query(description="The most documents to return.")] = 100,
) -> list[DocumentSummary]:
    """List documents in order of id. After a full page, the `Link` header leads to the next."""
    found = await caller.client.documents.list(_owner(caller, tenant), limit, after)
    if len(found) == limit:
        link_next(request, response, after=found[-1].id)
    return found


@router.put("/documents/{id:path}")
async def put_document(caller: Caller, id: str, body: Content, tenant: Tenant = None) -> Changed:
    """Add a document, or replace the one with this id."""
    owner = _owner(caller, tenant, write=True)
    added = await caller.client.documents.add(id, body.text, body.metadata, owner)
    return Changed(changed=int(added))


@router.get("/documents/{id:path}")
async def get_document(caller: Caller, id: str, tenant: Tenant = None) -> TextDocument:
    return await caller.client.documents.get(id, _owner(caller, tenant))


@router.delete("/documents/{id:path}")
async def delete_document(caller: Caller, id: str, tenant: Tenant = None) -> Changed:
    await caller.client.documents.delete(id, _owner(caller, tenant, write=True))
    return Changed(changed=1)


def _owner(caller: Access, tenant: str | None, write: bool = False) -> str | None:
    """Return the tenant whose documents a request is for, if its token has the right."""
    allowed = caller.holder.documents
    if not allowed or (write and allowed == "read"):
        raise Forbidden(
            f"This token may not {'change' if write else 'read'} documents. {needs('documents')}"
        )
    return caller.tenant(tenant)
