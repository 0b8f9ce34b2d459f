"""Every error as a status, headers and a body in OpenAI's shape."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field

from aiohttp import web

from ninelives import (
    EngineBusy,
    EngineFailed,
    InvalidRequest,
    OtherModel,
    RequestFailed,
    RequestQuarantined,
    TenantThrottled,
)
from ninelives.actors.report import describe
from ninelives.errors import OverBudget
from ninelives.http import wire
from ninelives.observe.log import log

DO_NOT_RETRY = {"x-should-retry": "false"}
RETRY_SOON = {"Retry-After": "1"}
TRY_ANOTHER = {wire.TRY_ANOTHER: "1"}


@dataclass
class HttpError(Exception):
    status: int
    type: str
    message: str
    param: str | None = None
    headers: dict[str, str] = field(default_factory=dict)

    def body(self) -> bytes:
        # The standard encoder escapes a lone surrogate, which a message may quote.
        error = {"message": self.message, "type": self.type, "param": self.param, "code": self.status}
        return json.dumps({"error": error}).encode()

    def response(self, body: Callable[["HttpError"], bytes] = body) -> web.Response:
        return web.Response(
            body=body(self), status=self.status, headers=self.headers, content_type="application/json"
        )


def unknown_model(name: str, *, may_be_elsewhere: bool = False) -> HttpError:
    """The servers behind one router may have loaded different adapters."""
    headers = TRY_ANOTHER if may_be_elsewhere else {}
    return HttpError(404, "NotFoundError", f"The model `{name:.200}` does not exist.", "model", headers)


def translate(error: Exception) -> HttpError:
    match error:
        case HttpError():
            return error
        case OverBudget():
            return HttpError(413, "PayloadTooLargeError", str(error), error.param)
        case OtherModel():
            return HttpError(400, "BadRequestError", str(error), error.param, TRY_ANOTHER)
        case InvalidRequest():
            return HttpError(400, "BadRequestError", str(error), error.param)
        case RequestQuarantined():
            return HttpError(422, "RequestQuarantinedError", str(error), headers=DO_NOT_RETRY)
        case RequestFailed():
            return HttpError(500, "InternalServerError", str(error), headers=DO_NOT_RETRY)
        case TenantThrottled():
            return HttpError(
                429, "RateLimitError", str(error), headers={"Retry-After": str(error.retry_after_s)}
            )
        case EngineBusy() | EngineFailed():
            return HttpError(503, "ServiceUnavailableError", str(error), headers=RETRY_SOON)
        case web.HTTPException():
            allow = {"Allow": error.headers["Allow"]} if "Allow" in error.headers else {}
            return HttpError(
                error.status, error.reason.replace(" ", "") + "Error", error.reason, headers=allow
            )
    log.error("handler raised", error=describe(error))
    return HttpError(
        500, "InternalServerError", f"An internal error ended this call: {type(error).__name__}."
    )
