-- Gives a running step up: to run again, now or later, or to be parked as a hold.
-- With a delay, the release of any of the lines ends the delay.
-- Arguments: id, name, token, events, delay:number, step, call?, hold?, queue, message, marks?,
--   last?, unless_overtaken?, lines[]
local running = owned_step(id, name, token)
if not running or (unless_overtaken and running.overtaken) then return 0 end

end_lease(id, name, running)
step = cjson.decode(step)
step.token = token -- So that a repeat of this attempt's claim is not taken for a new one.
if delay > 0 then begin_wait(id, name, step, queue, message, delay, lines, last) end
save_step(id, name, step)
if call then redis.call('HSET', keys.task .. id, 'call:' .. name, call) end
if hold then redis.call('HSET', keys.task .. id, 'hold:' .. name, hold) end
mark(id, marks)
record(id, events)
if not step.later then send(queue, message) end
for _, line in ipairs(step.lines or {}) do -- What it waits for may have come just now.
  local seen = tonumber(string.match(line, '^signal:(%d+)'))
  if seen and seen < tonumber(redis.call('HGET', keys.task .. id, 'signals') or 0) then release(line, 0) end
  local awaited = string.match(line, '^task:(.*)')
  if awaited and not is_unfinished(awaited) then release(line, 0) end
  if is_for_places(line) then open_line(line) end
end
return 1
