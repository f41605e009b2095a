#!lua flags=allow-oom
-- Stores a checkpoint with the copies that it needs, then drops the oldest tasks' to make room.
--
-- chordal:checkpoints:TASK  hash  at:ID (a checkpoint), order:ID (its time), copy:DIGEST; dropped
-- chordal:checkpoint-ages   zset  tasks, by their latest checkpoint
-- chordal:checkpoint-sizes  hash  bytes by task; under the empty name, of all
-- chordal:checkpoint-lock   str   held while a file is read and replaced; expires
-- chordal:checkpoint-work   zset  recent writes and commands, by when they ended or must end
-- chordal:checkpoint-writers:PATH  set  digests of the tenants that have written in a workspace
local AGES, SIZES = 'chordal:checkpoint-ages', 'chordal:checkpoint-sizes'
local WORK = 'chordal:checkpoint-work'
local task, id, checkpoint, work, ends_in = unpack(ARGV, 1, 5)
local seconds, room, work_seconds = tonumber(ARGV[6]), tonumber(ARGV[7]), ARGV[8]
local key, clock = 'chordal:checkpoints:' .. task, redis.call('TIME')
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
for at = 9, #ARGV, 2 do set('copy:' .. ARGV[at], ARGV[at + 1]) end
redis.call('EXPIRE', key, seconds)
redis.call('ZADD', AGES, now, task)
redis.call('HINCRBY', SIZES, task, grown)
local total = redis.call('HINCRBY', SIZES, '', grown)

if work ~= '' then
  redis.call('ZADD', WORK, now + ends_in, work)
  redis.call('ZREMRANGEBYSCORE', WORK, 0, now - work_seconds)
  redis.call('ZREMRANGEBYRANK', WORK, 0, -10000)
  redis.call('EXPIRE', WORK, work_seconds)
end

while true do
  local oldest, since = unpack(redis.call('ZRANGE', AGES, 0, 0, 'WITHSCORES'))
  if not oldest or (total <= room and tonumber(since) > now - seconds) then break end
  local theirs = 'chordal:checkpoints:' .. oldest
  local left = redis.call('TTL', theirs)
  redis.call('UNLINK', theirs)
  if left > 0 then -- So that an undo never passes off what is left as the whole.
    redis.call('HSET', theirs, 'dropped', 1)
    redis.call('EXPIRE', theirs, left)
  end
  total = redis.call('HINCRBY', SIZES, '', 0 - (redis.call('HGET', SIZES, oldest) or 0))
  redis.call('HDEL', SIZES, oldest)
  redis.call('ZREM', AGES, oldest)
end
return stamp
