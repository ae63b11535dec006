-- Asks for the first N products in turn, and ends with one line of JSON.
local requests, turn = {}, 0

function init(args)
  for id = 1, tonumber(args[1]) do
    requests[id] = wrk.format("GET", "/products/" .. id)
  end
end

function request()
  turn = turn % #requests + 1
  return requests[turn]
end

function done(summary, latency)
  local errors = summary.errors
  print(string.format(
    '{"requests": %d, "failed": %d, "p99_ms": %.1f}',
    summary.requests,
    errors.status + errors.connect + errors.read + errors.write + errors.timeout,
    latency:percentile(99) / 1000))
end
