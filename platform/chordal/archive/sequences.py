"""The one counter that orders every change to the archive."""

from sqlalchemy import Connection, update

from chordal.archive import tables


def reserve(connection: Connection, count: int) -> int:
    """The first of `count` new sequences. The counter stays locked until the commit, so writers
    take turns: none stores a task twice, and no sequence appears before a lower one."""
    counter = tables.archive.c.sequence
    advance = update(tables.archive).values(sequence=counter + count).returning(counter)
    return int(connection.execute(advance).scalar_one()) - count + 1
