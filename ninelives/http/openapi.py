"""The OpenAPI document, made from the types that decode requests, and a page that shows it."""

import inspect
import json
import re
from collections.abc import Collection, Mapping, Sequence
from importlib import metadata
from typing import Any

import msgspec
from aiohttp import web

from ninelives import Options
from ninelives.http.endpoint import Endpoint
from ninelives.http.fields import Body, Json
from ninelives.http.headers import INTEGER_HEADERS, TEXT_HEADERS, TRACE_HEADERS
from ninelives.http.openai.generate import SAMPLING_PARAMS, GenerateBody
from ninelives.http.pages import Page
from ninelives.http.replies import encode
from ninelives.http.responses.request import ResponsesBody
from ninelives.http.responses.routes import retrieve
from ninelives.http.responses.tools import Tool

_OPTIONS = {field.name: field for field in msgspec.structs.fields(Options)}
_HEADERS = dict.fromkeys((*TEXT_HEADERS.values(), *TRACE_HEADERS), "string")
_HEADERS |= dict.fromkeys(INTEGER_HEADERS.values(), "integer")
_REFERENCE = "#/components/schemas/"


class ApiDocs:
    def __init__(
        self,
        routes: Sequence[web.RouteDef],
        endpoints: Mapping[str, Sequence[Endpoint[Any]]],
        open_paths: Collection[str],
    ) -> None:
        kinds = list(dict.fromkeys(one.body_type for some in endpoints.values() for one in some))
        references, self._schemas = msgspec.json.schema_components(
            map(_whole_type, kinds), ref_template=_REFERENCE + "{name}"
        )
        self._bodies = dict(zip(kinds, references, strict=True))
        self._paths: dict[str, Json] = {}
        for route in routes:
            operation = self._operation(route, endpoints.get(route.path, ()))
            security: Json = {"security": []} if route.path in open_paths else {}
            self._paths.setdefault(plain_path(route), {})[route.method.lower()] = operation | security
        self.json = encode(self._document())
        self.page = Page(
            "docs",
            paths=self._paths,
            schemas=self._schemas,
            example=self._example,
            describe_type=_describe_type,
        )

    def _document(self) -> Json:
        keys = {
            "bearer": {"type": "http", "scheme": "bearer"},
            "key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
        }
        return {
            "openapi": "3.1.0",
            "info": {"title": "ninelives", "version": metadata.version("ninelives")},
            "paths": self._paths,
            "components": {"schemas": self._schemas, "securitySchemes": keys},
            "security": [{name: []} for name in keys],
        }

    def _operation(self, route: web.RouteDef, endpoints: Sequence[Endpoint[Any]]) -> Json:
        described = endpoints[0].begin if len(endpoints) == 1 else route.handler
        answers = {"200": {"description": "The reply."}, "default": {"description": "An error."}}
        parameters = []
        operation: Json = {
            "summary": (inspect.getdoc(described) or "").partition("\n")[0],
            "responses": answers,
        }
        for name in re.findall(r"{(\w+)", route.path):
            parameters.append(_parameter(name, "path", "string") | {"required": True})
        if route.handler is retrieve:
            parameters += [
                _parameter("stream", "query", "boolean"),
                _parameter("starting_after", "query", "integer"),
            ]
        if endpoints:
            bodies = [self._bodies[one.body_type] for one in endpoints]
            schema = bodies[0] if len(bodies) == 1 else {"anyOf": bodies}
            operation["requestBody"] = {"required": True, "content": {"application/json": {"schema": schema}}}
            parameters += [_parameter(name, "header", kind) for name, kind in _HEADERS.items()]
        return operation | {"parameters": parameters}

    def _example(self, schema: Json) -> str:
        """The smallest body that works."""
        body = self._schemas[schema.get("anyOf", [schema])[0]["$ref"].removeprefix(_REFERENCE)]
        examples = {
            name: choice["examples"][0]
            for name, field in body["properties"].items()
            for choice in (field, *field.get("anyOf", ()))
            if "examples" in choice
        }
        return json.dumps({name: examples[name] for name in body["required"] or list(examples)[:1]})


def plain_path(route: web.RouteDef) -> str:
    """A route's path, without the patterns that its parameters must match."""
    return re.sub(r":.*?}", "}", route.path)


def _parameter(name: str, place: str, kind: str) -> Json:
    return {"name": name, "in": place, "schema": {"type": kind}}


def _struct(name: str, fields: Sequence[msgspec.structs.FieldInfo], types: Mapping[str, Any]) -> type:
    """A struct of these fields. A null asks for the default, so each field that has one takes null."""
    declared: list[Any] = []
    for field in fields:
        kind = types.get(field.name, field.type)
        default = msgspec.field(default=field.default, default_factory=field.default_factory)  # type: ignore[call-overload]
        declared.append((field.name, kind) if field.required else (field.name, kind | None, default))
    return msgspec.defstruct(name, declared, kw_only=True)


# Fields that a body keeps as they came, with the type that decodes them later.
_LATER_TYPES: dict[type[Body], Json] = {
    GenerateBody: {
        "sampling_params": _struct("SamplingParams", [_OPTIONS[name] for name in SAMPLING_PARAMS], {})
    },
    ResponsesBody: {"tools": list[Tool]},
}


def _whole_type(kind: type[Body]) -> type:
    """The body's own fields, and those that it passes to the engine."""
    fields = [*msgspec.structs.fields(kind), *(_OPTIONS[name] for name in kind.passed)]
    fields.sort(key=lambda field: not field.required)
    return _struct(kind.__name__.replace("Body", "Request"), fields, _LATER_TYPES.get(kind, {}))


def _describe_type(schema: Json) -> list[tuple[str, bool]]:
    """A type in words. Each piece says whether it names a schema."""
    if "$ref" in schema:
        return [(schema["$ref"].removeprefix(_REFERENCE), True)]
    if "anyOf" in schema:
        choices = [_describe_type(one) for one in schema["anyOf"] if one.get("type") != "null"]
        return [piece for choice in choices for piece in (*choice, (" | ", False))][:-1]
    if "enum" in schema:
        return [(" | ".join(map(json.dumps, schema["enum"])), False)]
    if "items" in schema:
        return [("[", False), *_describe_type(schema["items"]), ("]", False)]
    return [(schema.get("type", "any"), False)]
