-- Stores a checkpoint with the copies that it needs, then drops older ones to make room.
-- An owner is a workspace: a tenant's id, or `project`.
--
-- TASK        hash  at:ID (a checkpoint), order:ID (its time), copy:DIGEST; dropped
-- work:OWNER  zset  recent writes and commands, by when they ended or must end
-- locks:OWNER zset  who holds a lock, by the end of the lease (see checkpoints.py)
-- ages        zset  tasks, by their latest checkpoint
-- ages:OWNER  zset  the same, of one owner
-- sizes       hash  bytes by task; under the empty name, of all
-- owners      hash  by task
-- shares      zset  owners, by their bytes
local key, WORK, AGES, SIZES, OWNERS, SHARES = unpack(KEYS)
local task, owner, id, checkpoint, work, ends_in = unpack(ARGV, 1, 6)
local seconds, room, work_seconds = tonumber(ARGV[7]), tonumber(ARGV[8]), ARGV[9]
local task_prefix, clock = key:sub(1, #key - #task), redis.call('TIME')
local now = clock[1] + clock[2] / 1e6
local stamp = string.format('%.6f', now)
local OVERHEAD = 100 -- Roughly what Redis itself spends on a field.

local function size(field)
  local bytes = redis.call('HSTRLEN', key, field)
  return bytes > 0 and bytes + OVERHEAD or 0
end

local grown = 0
local function set(field, value)
  grown = grown - size(field)
  if value == '' then redis.call('HDEL', key, field) else redis.call('HSET', key, field, value) end
  grown = grown + size(field)
end

set('at:' .. id, checkpoint)
set('order:' .. id, checkpoint == '' and '' or stamp)
for at = 10, #ARGV, 2 do set('copy:' .. ARGV[at], ARGV[at + 1]) end
redis.call('EXPIRE', key, seconds)
redis.call('HSETNX', OWNERS, task, owner)
owner = redis.call('HGET', OWNERS, task)
redis.call('ZADD', AGES, now, task)
redis.call('ZADD', AGES .. ':' .. owner, now, task)
redis.call('ZINCRBY', SHARES, grown, owner)
redis.call('HINCRBY', SIZES, task, grown)
local total = redis.call('HINCRBY', SIZES, '', grown)

if work ~= '' then
  redis.call('ZADD', WORK, now + ends_in, work)
  redis.call('ZREMRANGEBYSCORE', WORK, 0, now - work_seconds)
  redis.call('ZREMRANGEBYRANK', WORK, 0, -10000)
  redis.call('EXPIRE', WORK, work_seconds)
end

local function drop(old)
  local theirs, whose = task_prefix .. old, redis.call('HGET', OWNERS, old)
  local left, freed = redis.call('TTL', theirs), 0 - redis.call('HGET', SIZES, old)
  redis.call('UNLINK', theirs)
  if left > 0 then -- So that an undo never passes off what is left as the whole.
    redis.call('HSET', theirs, 'dropped', 1)
    redis.call('EXPIRE', theirs, left)
  end
  total = redis.call('HINCRBY', SIZES, '', freed)
  redis.call('ZINCRBY', SHARES, freed, whose)
  redis.call('HDEL', SIZES, old)
  redis.call('HDEL', OWNERS, old)
  redis.call('ZREM', AGES, old)
  redis.call('ZREM', AGES .. ':' .. whose, old)
  if redis.call('EXISTS', AGES .. ':' .. whose) == 0 then redis.call('ZREM', SHARES, whose) end
end

for _, old in ipairs(redis.call('ZRANGEBYSCORE', AGES, 0, now - seconds)) do drop(old) end
-- The owner that keeps the most makes room, so that no tenant can push another's checkpoints out.
while total > room do
  local largest = redis.call('ZRANGE', SHARES, -1, -1)[1]
  drop(redis.call('ZRANGE', AGES .. ':' .. largest, 0, 0)[1])
end
return stamp
