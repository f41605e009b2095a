-- Borrows finished tasks from the outbox. They come up again unless they are purged in time.
local count, borrow = unpack(ARGV)
local found = {}
for i, id in ipairs(redis.call('ZRANGE', 'chordal:outbox', 0, now, 'BYSCORE', 'LIMIT', 0, count)) do
  redis.call('ZADD', 'chordal:outbox', now + borrow, id)
  found[i] = redis.call('LRANGE', 'chordal:journal:' .. id, 0, -1)
end
return found
