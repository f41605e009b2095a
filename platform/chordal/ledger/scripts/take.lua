-- Acknowledges messages, and moves more from a queue to this worker's own list.
-- Returns that list's length, then the messages.
local queue, worker, room = ARGV[1], ARGV[2], tonumber(ARGV[3])
local taken = 'chordal:taken:' .. queue .. '|' .. worker
for i = 4, #ARGV do redis.call('LREM', taken, -1, ARGV[i]) end

local reply = {0}
for _, priority in ipairs({'', '\006\0223', '\006\0226', '\006\0229'}) do -- As kombu names them.
  while #reply <= room do
    local message = redis.call('LMOVE', queue .. priority, taken, 'RIGHT', 'LEFT')
    if not message then break end
    reply[#reply + 1] = message
  end
end
reply[1] = redis.call('LLEN', taken)
-- The list goes back unless this script keeps running: a worker that is alive but stuck must not
-- sit on messages. What it has claimed stays its own, so their return does no harm. An empty
-- list needs this too, since a worker may die between the BLMOVE that fills it and this script.
local lease = 'taken|' .. queue .. '|' .. worker
if (redis.call('ZSCORE', DUE, lease) or 0) - now < LEASE - 1000 then
  redis.call('ZADD', DUE, now + LEASE, lease)
end
return reply
