import asyncio

import pytest

from chordal.ledger.batcher import Batcher


@pytest.mark.parametrize(
    ("serial", "expected"), [(False, [[1, 2], [3], [4]]), (True, [[1, 2], [3, 4]])]
)
def test_callers_share_a_batch_and_each_gets_its_own_reply_or_its_batchs_error(serial, expected):
    async def main():
        batches, answered = [], asyncio.Event()

        async def send(items):
            batches.append(items)
            await answered.wait()
            return [12 // item for item in items]

        batcher, futures = Batcher(send, serial), []
        for items in ([1, 2], [3], [4]):
            futures += map(batcher.add, items)
            await asyncio.sleep(0)
        answered.set()
        assert (await asyncio.gather(*futures), batches) == ([12, 6, 4, 3], expected)
        with pytest.raises(ZeroDivisionError):
            await batcher.add(0)
        assert await batcher.add(6) == 2

    asyncio.run(main())
