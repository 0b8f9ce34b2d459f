"""The HTTP server's settings. They are declared as the engine's are in `settings`."""

from functools import partial
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from ninelives.config.declarations import Seconds, SecondsOrZero, Words, option

_server = partial(option, "Server")
_security = partial(option, "Security")
_logs = partial(option, "Logs and traces")


class ServerSettings(msgspec.Struct, frozen=True, kw_only=True):
    """What only `ninelives serve` takes."""

    host: Annotated[
        str | None,
        _server(
            "Address to listen on. Default: 127.0.0.1. In a Kubernetes pod or the Docker image it is "
            "0.0.0.0, and the server then needs an API key."
        ),
    ] = None
    port: Annotated[Annotated[int, Meta(ge=0, le=65535)], _server("Port to listen on.")] = 8000
    uds: Annotated[str | None, _server("Listen on this Unix socket instead of a TCP port.")] = None
    root_path: Annotated[
        str | None, _server("A proxy's path prefix. Every route answers with it and without it.")
    ] = None
    enable_prompt_tokens_details: Annotated[bool, _server("Report `cached_tokens` in `usage`.")] = False
    enable_request_id_headers: Annotated[bool, _server("Put `X-Request-Id` on replies.")] = False
    enable_force_include_usage: Annotated[bool, _server("End every stream with its usage.")] = False
    return_tokens_as_token_ids: Annotated[
        bool, _server("Write tokens in logprobs as `token_id:N`, unless a request says otherwise.")
    ] = False
    disable_fastapi_docs: Annotated[bool, _server("Serve no `/docs`, `/redoc` or `/openapi.json`.")] = False
    reasoning_fields: Annotated[
        Literal["both", "reasoning", "reasoning_content"],
        _server("The fields of a chat reply that hold the model's reasoning."),
    ] = "both"
    sse_keep_alive_interval: Annotated[
        SecondsOrZero, _server("Seconds of silence after which a stream gets a keep-alive. 0 sends none.")
    ] = 10.0
    write_timeout: Annotated[
        Seconds, _server("Seconds after which a client that reads nothing is dropped.")
    ] = 300.0
    shutdown_timeout: Annotated[
        SecondsOrZero, _server("Seconds that a shutdown waits for open requests.")
    ] = 30.0
    state_dir: Annotated[
        Annotated[str, Meta(min_length=1)] | None,
        _server(
            "Where stored responses are kept, or `none` for memory. Default: `ninelives` in "
            "`XDG_STATE_HOME` or `~/.local/state`."
        ),
    ] = None
    response_ttl: Annotated[
        Seconds, _server("Seconds for which a stored response is kept. The default is 30 days.")
    ] = 2_592_000.0
    response_quota: Annotated[
        Annotated[int, Meta(ge=0)], _server("Bytes that one tenant may keep in `--state-dir`, such as `4G`.")
    ] = 4 << 30

    api_key: Annotated[
        Words,
        _security(
            "Keys that clients must present. Each is a tenant: `key-1`, `key-2` and so on. Default: "
            "`VLLM_API_KEY`, or none.",
            secret=True,
        ),
    ] = ()
    named_api_key: Annotated[
        Words,
        _security(
            "More keys, each as `NAME=KEY`. Keys of one name are one tenant. Default: "
            "`NINELIVES_NAMED_API_KEY`, with spaces between, or none.",
            secret=True,
        ),
    ] = ()
    admin_key: Annotated[
        Annotated[str, Meta(min_length=1)] | None,
        _security(
            "Key for the admin routes, which answer 403 if there is none. Default: `NINELIVES_ADMIN_KEY`.",
            secret=True,
        ),
    ] = None
    allowed_hosts: Annotated[
        Words,
        _security("`Host` names, or `*`, that a loopback server with no key accepts beside localhost."),
    ] = ()
    ssl_certfile: Annotated[str | None, _security("Serve HTTPS with this PEM certificate chain.")] = None
    ssl_keyfile: Annotated[
        str | None, _security("The certificate's private key, if it is a separate file.")
    ] = None
    ssl_ca_certs: Annotated[str | None, _security("CA certificates for checking clients' certificates.")] = (
        None
    )
    ssl_cert_reqs: Annotated[
        Annotated[int, Meta(ge=0, le=2)],
        _security("A client's certificate is ignored (0), checked if it is sent (1), or required (2)."),
    ] = 0
    ssl_ciphers: Annotated[str | None, _security("OpenSSL's list of ciphers, for TLS 1.2.")] = None
    allowed_origins: Annotated[
        Words, _security("Origins whose pages may call the server, or `*`. Default: none, so CORS is off.")
    ] = ()
    allowed_methods: Annotated[Words, _security("Methods that CORS allows. Default: all.")] = ()
    allowed_headers: Annotated[Words, _security("Request headers that CORS allows. Default: all.")] = ()
    allow_credentials: Annotated[bool, _security("Let CORS requests carry cookies.")] = False

    uvicorn_log_level: Annotated[
        Literal["critical", "error", "warning", "info", "debug", "trace"],
        _logs(
            "Access log: `info` logs each call, `debug` adds polled routes, and higher levels log nothing."
        ),
    ] = "info"
    disable_uvicorn_access_log: Annotated[bool, _logs("Keep no access log.")] = False
    disable_access_log_for_endpoints: Annotated[
        Words, _logs("Paths to leave out of the access log, with commas or spaces between.")
    ] = ()


# These settings shape a reply, and so apply to `ninelives run-batch` too.
REPLY_SETTINGS = ("enable_prompt_tokens_details", "return_tokens_as_token_ids", "reasoning_fields")
