"""The router's routes: the API's, which it passes on, and its own health probes and metrics."""

from collections import Counter
from contextlib import closing, suppress

import msgspec
from aiohttp import web

from ninelives.actors.memory import Charge
from ninelives.http import admin, operations, routes
from ninelives.http.access import ACCESS
from ninelives.http.body import read_bytes
from ninelives.http.errors import HttpError
from ninelives.http.headers import TEXT_HEADERS
from ninelives.http.responses.routes import asks_for_events
from ninelives.http.service import ACCOUNT
from ninelives.router import families
from ninelives.router.affinity import AffinityKeys, affinity_keys
from ninelives.router.call import RoutedCall
from ninelives.router.client import Client
from ninelives.router.service import ROUTER, caller_of

_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


async def pass_on(request: web.Request) -> web.StreamResponse:
    router, account = request.app[ROUTER], request[ACCOUNT]
    with closing(Client(request)) as client, suppress(ConnectionError):
        router.accounts.add(account)
        try:
            with router.work(), account.charge() as charge:
                async with account.interruptible():
                    body, keys, wants_stream = await _read(request, charge)
                    await RoutedCall(request, client, body, keys, wants_stream=wants_stream).run()
        except ConnectionError:
            raise
        except Exception as error:
            await client.send_error(error)
        finally:
            router.accounts.remove(account)
    return client.response


async def refuse_admin_route(request: web.Request) -> web.StreamResponse:
    """It would change one server, and answer as if it had changed them all."""
    raise HttpError(404, "NotFoundError", "The router passes on no admin route; call each server.")


async def _read(request: web.Request, charge: Charge) -> tuple[bytearray, AffinityKeys, bool]:
    """A body that is not a JSON object is the server's to refuse."""
    body, limits = await read_bytes(request, charge)
    fields: dict[str, msgspec.Raw] = {}
    with charge.account.charge() as decoded, suppress(msgspec.DecodeError, UnicodeError):
        await decoded.reserve(limits.decoded_bytes(len(body)))
        fields = _decode_fields(body)
    session = request.headers.get(TEXT_HEADERS["session_id"], "")
    keys = affinity_keys(caller_of(request), fields, request.path, session)
    charge.grow(keys.size_bytes)
    if request.method == "GET":
        return body, keys, asks_for_events(request)
    return body, keys, bytes(memoryview(fields.get("stream", b""))[:4]) == b"true"


async def health(request: web.Request) -> web.Response:
    """200 for as long as the router answers. No restart of its own would bring a server back."""
    return web.Response()


async def ready(request: web.Request) -> web.Response:
    """200 if a call would run now."""
    router = request.app[ROUTER]
    return web.Response(status=200 if router.servers.ready and not router.is_draining else 503)


async def metrics(request: web.Request) -> web.Response:
    router = request.app[ROUTER]
    servers = router.servers.listed
    states = dict.fromkeys(families.SERVER_STATES, 0) | Counter(server.state for server in servers)
    text = "".join(
        [
            families.SERVERS.render_by("state", states),
            families.CALLS.render_by(
                "server", {str(server.address): len(server.calls) for server in servers}
            ),
            families.WAITING.render_one(router.waiting),
            families.MOVED.render_by("cause", router.moves),
            families.GIVEN_UP.render_by("cause", router.given_up),
            families.MEMORY_USED.render_one(router.budget.used_bytes),
            families.MEMORY_BUDGET.render_one(router.budget.limit_bytes),
            request.app[ACCESS].render(),
        ]
    )
    return web.Response(body=text.encode(), headers={"Content-Type": operations.PROMETHEUS_TEXT})


# An operator's routes are about one server, so they are asked of that server.
_PASSED = [route for route in routes.ROUTES if route not in (*operations.ROUTES, *admin.ROUTES)]
ROUTES = [
    web.get("/health", health),
    web.get("/ready", ready),
    web.get("/ping", health),
    web.post("/ping", health),
    web.get("/metrics", metrics),
    web.get("/version", operations.version),
    *(web.route(route.method, route.path, pass_on) for route in _PASSED),
    *(web.route("*", route.path, refuse_admin_route) for route in admin.ROUTES),
    web.route("*", "/v1/{path:.+}", pass_on),  # a newer server may have more
]


def install(app: web.Application) -> list[web.RouteDef]:
    app.add_routes(ROUTES)
    return ROUTES
