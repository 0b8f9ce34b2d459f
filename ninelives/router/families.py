"""The router's own metrics. It has the server's http_ and process_ ones too."""

from ninelives.observe.exposition import Family

SERVER_STATES: tuple[str, ...] = ("ready", "unready", "draining", "down")

SERVERS = Family("ninelives:router_servers", "gauge", "Servers, by `state`.")
CALLS = Family("ninelives:router_calls_open", "gauge", "Calls that this router has open, by `server`.")
WAITING = Family("ninelives:router_calls_waiting", "gauge", "Calls that wait for a server.")
MOVED = Family(
    "ninelives:router_calls_moved_total", "counter", "Times that a call left a server, by `cause`."
)
GIVEN_UP = Family(
    "ninelives:router_calls_failed_total", "counter", "Calls that the router gave up, by `cause`."
)
MEMORY_USED = Family("ninelives:router_memory_used_bytes", "gauge", "Usage of the router's memory budget.")
MEMORY_BUDGET = Family("ninelives:router_memory_budget_bytes", "gauge", "The router's memory budget.")

FAMILIES = (SERVERS, CALLS, WAITING, MOVED, GIVEN_UP, MEMORY_USED, MEMORY_BUDGET)
