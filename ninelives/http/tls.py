"""Turns the --ssl flags into a context, or refuses them. None of them is ever ignored in silence."""

import ssl
from collections.abc import Iterator
from contextlib import contextmanager

from ninelives import StartupError
from ninelives.config.declarations import flag
from ninelives.config.server_settings import ServerSettings
from ninelives.observe.log import log


def make_context(settings: ServerSettings) -> ssl.SSLContext | None:
    if settings.ssl_certfile is None:
        for name in ("ssl_keyfile", "ssl_ca_certs", "ssl_cert_reqs", "ssl_ciphers"):
            if getattr(settings, name) not in (None, 0):
                raise StartupError(f"{flag(name)} needs --ssl-certfile.")
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    key = "" if settings.ssl_keyfile is None else f" with --ssl-keyfile {settings.ssl_keyfile}"
    with _reporting_errors_of(f"--ssl-certfile {settings.ssl_certfile}{key}"):
        context.load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile, _refuse_password)
    if settings.ssl_ciphers is not None:
        with _reporting_errors_of(f"--ssl-ciphers {settings.ssl_ciphers}"):
            context.set_ciphers(settings.ssl_ciphers)
    context.verify_mode = ssl.VerifyMode(settings.ssl_cert_reqs)
    if settings.ssl_ca_certs is not None:
        with _reporting_errors_of(f"--ssl-ca-certs {settings.ssl_ca_certs}"):
            context.load_verify_locations(settings.ssl_ca_certs)
        if not settings.ssl_cert_reqs:
            log.warning("--ssl-ca-certs checks no client until --ssl-cert-reqs is 1 or 2.")
    elif settings.ssl_cert_reqs:
        raise StartupError("--ssl-cert-reqs needs --ssl-ca-certs, to check clients against.")
    return context


def _refuse_password() -> str:
    raise StartupError("The TLS key is encrypted; give --ssl-keyfile one without a passphrase.")


@contextmanager
def _reporting_errors_of(what: str) -> Iterator[None]:
    try:
        yield
    except ssl.SSLError as error:
        reason = (getattr(error, "reason", None) or "a PEM block is missing or damaged").replace("_", " ")
        raise StartupError(f"{what} cannot be used: {reason.lower()}.") from None
    except OSError as error:
        raise StartupError(f"{what} cannot be read: {error.strerror}.") from None
