-- Renews a worker's lease. When nobody has renewed for a while, the fault was Redis's or the
-- network's, so everyone gets a lease's time to come back before being judged.
local worker, queues = unpack(ARGV)
if now - (redis.call('HGET', 'chordal:pulse', 'last') or now) > LEASE / 2 then
  redis.call('HSET', 'chordal:pulse', 'grace', now + LEASE)
end
redis.call('HSET', 'chordal:pulse', 'last', now)
redis.call('SET', 'chordal:worker:' .. worker, queues, 'PX', LEASE)
redis.call('ZADD', 'chordal:workers', now + LEASE, worker)
redis.call('ZREMRANGEBYSCORE', 'chordal:workers', 0, now)
