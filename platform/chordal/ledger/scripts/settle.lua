-- Gives a key its value if it has none, and returns the value that stands.
redis.call('SET', ARGV[1], ARGV[2], 'NX')
return redis.call('GET', ARGV[1])
