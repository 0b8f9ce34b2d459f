"""The pages for browsers. Each is one reply, made of NAME.html, NAME.css, NAME.js and the shared files."""

import base64
import hashlib
from importlib import resources

import jinja2
from aiohttp import web

# A page may call its own server and nothing more. Trusted types make the browser refuse to parse a string
# as markup, so that text stays text even if a script should slip.
_POLICY = (
    "default-src 'none'; connect-src 'self'; script-src {script}; style-src {style}; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)


class Page:
    """A page that is rendered once, since anyone may ask for it without a key."""

    def __init__(self, name: str, **context: object) -> None:
        style, script = (_read(f"shared.{kind}") + _read(f"{name}.{kind}") for kind in ("css", "js"))
        templates = jinja2.Environment(loader=jinja2.FunctionLoader(_read), autoescape=True)
        self._body = (
            templates.get_template(f"{name}.html").render(context, style=style, script=script).encode()
        )
        self._headers = {
            "Content-Type": "text/html; charset=utf-8",
            "Content-Security-Policy": _POLICY.format(script=_source(script), style=_source(style)),
        }

    def response(self) -> web.Response:
        return web.Response(body=self._body, headers=self._headers)


def _read(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text(encoding="utf-8")


def _source(text: str) -> str:
    """The entry of a Content-Security-Policy that allows just this script or style."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
