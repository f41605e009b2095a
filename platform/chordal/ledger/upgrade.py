"""Brings the keys of an older ledger up to date. Each step is safe to repeat."""

from chordal.ledger.celery_messages import TASKS
from chordal.ledger.connection import Link


async def from_format_1(link: Link) -> None:
    """Index each tenant's tasks, and queue the turns that waited in a rate limit's list."""
    keys = link.keys
    async for page in link.pages("ZSCAN", keys.live):
        ids = [id.decode() for id in page[::2]]
        tenants = await link.pipeline(*(("HGET", keys.task + id, "tenant") for id in ids))
        entries = zip(ids, page[1::2], tenants, strict=True)
        await link.pipeline(
            *(
                link.forced("ZADD", keys.live_of + of.decode(), at, id)
                for id, at, of in entries
                if of
            )
        )
    for model in await link("SMEMBERS", keys.gates):
        lists = f"{keys.gate}waiting:{model.decode()}", keys.queue + TASKS
        move = link.forced("LMOVE", *lists, "LEFT", "RIGHT")
        while count := await link("LLEN", lists[0]):
            await link.pipeline(*[move] * min(count, 1000))
