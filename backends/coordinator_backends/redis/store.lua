-- Every operation on a namespace, each one atomic.
-- KEYS[1] is the namespace's own hash, and the prefix of its other keys:
--
--   (itself)          hash    format, epoch, revision; under Sentinel also failover, promoted
--   :lease:ID         string  expires with the lease, and holds its owner's token
--   :deadlines        zset    lease ids, by when they expire
--   :tickets:ID       hash    election -> the value of that lease's ticket
--   :queue:ELECTION   zset    lease ids, by token
--   :elections        set     those with a ticket
--   :records:FOLDER   hash    key -> version, then value
--   :greeting:ID      hash    for a few seconds, how often one search for the primary came here
--   :changes          stream  what each revision changed
--
-- Only a lease's key expires. Its tickets go when a script finds its deadline passed, so a key
-- that is evicted early fails the owner's next renewal, but starts no successor before its time.

local FORMAT = 1
local VERSION = 24 -- characters
local LEAP = 1000000 -- more revisions than a promoted replica is taken to lack
local root, operation, nonce, kept = KEYS[1], ARGV[1], ARGV[2], ARGV[3]
local failover = tonumber(ARGV[4]) -- the Sentinels' count of failovers, if they were asked
local call = redis.call

local taken = 4
local function take()
  taken = taken + 1
  return ARGV[taken]
end

-- Iterates over a counted list of arguments. The loop's body takes each item.
local function each()
  local left = tonumber(take())
  return function()
    left = left - 1
    return left >= 0 or nil
  end
end

local function key(...) return table.concat({ root, ... }, ':') end
local function records(name) return key('records', name:match('^(.*)/') or '') end
local function digits(number) return string.format('%d', number) end

local clock = call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

-- All that one script changes belongs to one revision, which is also the token of its tickets.
local revision
local function begin()
  if not revision then
    if call('HSETNX', root, 'format', FORMAT) == 1 and failover then
      call('HSET', root, 'failover', failover)
    end
    call('HSETNX', root, 'epoch', nonce)
    revision = digits(call('HINCRBY', root, 'revision', 1))
  end
  return revision
end

local log = {}

local function holds(election, lease, token)
  return call('ZSCORE', key('queue', election), lease) == token
end

local function ticket(election, lease, token)
  return { lease, token, call('HGET', key('tickets', lease), election) or '' }
end

local function leave(election, lease)
  local queue = key('queue', election)
  log[#log + 1] = 'queue:' .. election .. '#' .. (call('ZSCORE', queue, lease) or '')
  call('ZREM', queue, lease)
  call('HDEL', key('tickets', lease), election)
  if call('EXISTS', queue) == 0 then call('SREM', key('elections'), election) end
end

local function finish(lease)
  call('DEL', key('lease', lease))
  for _, election in ipairs(call('HKEYS', key('tickets', lease))) do leave(election, lease) end
  call('ZREM', key('deadlines'), lease)
end

local function owns(lease, owner)
  return call('GET', key('lease', lease)) == owner and call('ZSCORE', key('deadlines'), lease)
end

local function version(name)
  return (call('HGET', records(name), name) or ''):sub(1, VERSION)
end

local function lifetime(lease) return tonumber(lease:match('t(%d+)$') or 0) end

-- A write that changes nothing. A replica refuses it. A full server takes it, and with it the
-- script's later writes.
local function touch() call('DEL', key('nothing')) end

-- A promoted replica may lack the last writes of the old primary, whose answers were believed until
-- now at the latest. So make up for whatever tokens, renewals and tickets those writes held.
local function take_over()
  local known = tonumber(call('HGET', root, 'failover') or 0)
  if not failover or failover == known or call('EXISTS', root) == 0 then return end
  touch()
  call('HINCRBY', root, 'revision', digits(LEAP * math.max(failover - known, 1)))
  for _, lease in ipairs(call('ZRANGE', key('deadlines'), 0, -1)) do
    call('ZADD', key('deadlines'), 'GT', digits(now + lifetime(lease)), lease)
  end
  call('HSET', root, 'failover', failover, 'promoted', digits(now)) -- see join
end

local operations = {}

function operations.hello() return 1 end

function operations.greet()
  touch()
  local count = call('HINCRBY', key('greeting', nonce), 'count', 1)
  call('PEXPIRE', key('greeting', nonce), 5000)
  return count
end

function operations.grant()
  local lease, owner, ttl = take(), take(), take()
  call('SET', key('lease', lease), owner, 'PX', ttl)
  call('ZADD', key('deadlines'), digits(now + ttl), lease)
  return 1
end

function operations.renew()
  local lease, owner, ttl = take(), take(), take()
  if not owns(lease, owner) then return 0 end
  call('PEXPIRE', key('lease', lease), ttl)
  call('ZADD', key('deadlines'), digits(now + ttl), lease)
  return 1
end

function operations.revoke()
  local lease, owner = take(), take()
  local holder = call('GET', key('lease', lease))
  if holder == owner or not holder then finish(lease) end
  return 1
end

function operations.join()
  local lease, owner, tickets = take(), take(), {}
  if not owns(lease, owner) then return 0 end
  -- A new ticket could lead at once, beside a leader whose ticket this server never got.
  local since = now - (call('HGET', root, 'promoted') or 0)
  if since >= 0 and since < lifetime(lease) then return -1 end
  for _ in each() do
    local election, value = take(), take()
    local token = call('ZSCORE', key('queue', election), lease)
    if not token then
      token = begin()
      call('ZADD', key('queue', election), token, lease)
      call('HSET', key('tickets', lease), election, value)
      call('SADD', key('elections'), election)
      log[#log + 1] = 'queue:' .. election
    end
    tickets[#tickets + 1] = ticket(election, lease, token)
  end
  return tickets
end

-- For each ticket: 0 if it is gone, an empty list at the head, or else the ticket ahead.
function operations.places()
  local places = {}
  for _ in each() do
    local election, lease, token = take(), take(), take()
    local place = 0
    if holds(election, lease, token) then
      local ahead = call('ZREVRANGEBYSCORE', key('queue', election), '(' .. token, '-inf',
        'WITHSCORES', 'LIMIT', 0, 1)
      place = ahead[1] and ticket(election, ahead[1], ahead[2]) or {}
    end
    places[#places + 1] = place
  end
  return places
end

function operations.queue()
  local election, tickets = take(), {}
  local queue = call('ZRANGE', key('queue', election), 0, -1, 'WITHSCORES')
  for i = 1, #queue, 2 do tickets[#tickets + 1] = ticket(election, queue[i], queue[i + 1]) end
  return tickets
end

function operations.elections() return call('SMEMBERS', key('elections')) end

function operations.get()
  local found = {}
  for _ in each() do
    local name = take()
    found[#found + 1] = call('HGET', records(name), name) or ''
  end
  return found
end

function operations.read() return call('HGETALL', key('records', take())) end

-- Redis undoes nothing, so every condition comes before the first write.
function operations.commit()
  for _ in each() do
    if not holds(take(), take(), take()) then return 0 end
  end
  for _ in each() do
    if version(take()) ~= take() then return 0 end
  end
  begin()
  for _ in each() do
    local name, stored = take(), take()
    if stored == '' then
      call('HDEL', records(name), name)
    else
      call('HSET', records(name), name, stored)
    end
    log[#log + 1] = 'record:' .. name
  end
  for _ in each() do leave(take(), take()) end
  return 1
end

function operations.poll()
  local seen, entries = take(), {}
  if seen ~= '' then
    for _, change in ipairs(call('XRANGE', key('changes'), digits(seen + 1), '+')) do
      entries[#entries + 1] = change[2][2]
    end
  end
  local state = call('HMGET', root, 'epoch', 'revision')
  local soonest = call('ZRANGE', key('deadlines'), 0, 0, 'WITHSCORES')[2]
  return { state[1] or '', state[2] or '0', entries, soonest and soonest - now + 1 or -1 }
end

local function publish()
  if #log == 0 then return end
  local entry = { key('changes'), 'MAXLEN', kept, begin() .. '-0', 'entries', table.concat(log, ' ') }
  if redis.pcall('XADD', unpack(entry)).err then
    -- The counter was evicted and has started again, so the log must too.
    call('DEL', key('changes'))
    call('XADD', unpack(entry))
  end
  redis.pcall('PUBLISH', root, '') -- a user without channels is left to poll
  log, revision = {}, nil
end

local format = tonumber(call('HGET', root, 'format') or FORMAT)
if format > FORMAT then
  return redis.error_reply('FORMAT the namespace has format ' .. format .. ', and we read ' .. FORMAT)
end
take_over()
for _, lease in ipairs(call('ZRANGEBYSCORE', key('deadlines'), '-inf', '(' .. digits(now))) do
  finish(lease)
end
publish()
local answer = operations[operation]()
publish()
touch() -- so that a replica never answers from the past
return answer
