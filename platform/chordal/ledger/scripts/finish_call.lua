-- Records a call's result. The first result of any attempt wins, and settles an open hold.
-- Returns -1 if a token is given and the step has since been claimed with another.
local id, name, events, closing, token = unpack(ARGV)
local step = load_step(id, name)
if not step then return 0 end
if token ~= '' and step.token ~= token then return -1 end

close_hold(id, name, step, closing)
record(id, events)
join(id, name, step)
return 1
