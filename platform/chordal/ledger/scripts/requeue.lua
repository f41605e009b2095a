-- Gives a running step up: to run again, now or later, or to be parked as a hold.
local id, name, token, events, delay, step, call, hold, queue, message = unpack(ARGV)
local running = owned_step(id, name, token)
if not running then return 0 end

end_lease(id, name, running)
step = cjson.decode(step)
step.token = token -- So that a repeat of this attempt's claim is not taken for a new one.
save_step(id, name, step)
if call ~= '' then redis.call('HSET', task_key(id), 'call:' .. name, call) end
if hold ~= '' then redis.call('HSET', task_key(id), 'hold:' .. name, hold) end
record(id, events)
if tonumber(delay) > 0 then
  redis.call('ZADD', DUE, now + delay, 'send|' .. queue .. '|' .. message)
else
  send(queue, message)
end
return 1
