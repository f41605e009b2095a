-- Notes which agent has a task now, for pauses.
local id, name, token, agent = unpack(ARGV)
if owned_step(id, name, token) then redis.call('HSET', task_key(id), 'agent', agent) end
