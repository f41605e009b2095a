-- Appends events to the journal of an unfinished task.
local id, events = unpack(ARGV)
local key = task_key(id)
if redis.call('EXISTS', key) == 0 or redis.call('HEXISTS', key, 'finished') == 1 then return 0 end
record(id, events)
return 1
