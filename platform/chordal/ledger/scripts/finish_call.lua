-- Records a call's result. The first result of any attempt wins, and settles an open hold.
local id, name, events, closing = unpack(ARGV)
local step = load_step(id, name)
if not step then return 0 end

close_hold(id, name, step, closing)
record(id, events)
join(id, name, step)
return 1
