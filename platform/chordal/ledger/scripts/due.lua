-- Adds an entry to the due set, or moves it. A script, so that it works in a full Redis too.
redis.call('ZADD', DUE, ARGV[2], ARGV[1])
