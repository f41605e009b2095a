-- Stores what a submitter reads, and tells those who wait. A script, so that a full Redis takes it.
local key, value, keep = unpack(ARGV)
redis.call('SET', key, value, 'EX', keep)
redis.call('PUBLISH', key, value)
