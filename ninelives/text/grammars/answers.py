"""Validates a finished answer against what its grammar could not hold. Only the grammar sandbox runs it."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

from jsonschema import Draft202012Validator, ValidationError, validators
from jsonschema.exceptions import best_match
from referencing import Registry

from ninelives.parsers.base import ToolCall, ToolCallConfig
from ninelives.parsers.rules import parameters_of
from ninelives.parsers.schemas.dialects import normalize
from ninelives.parsers.schemas.patterns import read_pattern
from ninelives.parsers.schemas.rewrite import rewrite
from ninelives.text.grammars.lark import format_schemas
from ninelives.text.grammars.protocol import Answer
from ninelives.text.grammars.spec import GrammarSpec

Errors = Iterator[ValidationError]


def needs_validation(spec: GrammarSpec) -> bool:
    schemas = list(format_schemas(spec.format).values()) if spec.format else []
    if config := spec.tool_config:
        strict = [tool for tool in config.tools.values() if tool.strict]
        if strict and config.other_content == "text":
            return True  # the grammar knows less Markdown than the parser, and may take a call for a quote
        schemas += map(parameters_of, strict)
    return not all(rewrite(schema).is_exact for schema in schemas)


def validate(spec: GrammarSpec, answer: Answer) -> None:
    """Raises a ValueError that names the keyword that the answer breaks."""
    if spec.tool_config and answer.calls:
        _validate_calls(spec.tool_config, answer.calls)
    elif spec.format and (schemas := format_schemas(spec.format)):
        begins, position = re.compile("|".join(map(re.escape, schemas))), 0
        while begin := begins.search(answer.text, position):
            text = answer.text[begin.end() :].lstrip()
            position = len(answer.text) - len(text) + _validate_json(schemas[begin[0]], text, "the answer")
            if not begin[0]:
                return


def _validate_calls(config: ToolCallConfig, calls: Sequence[ToolCall]) -> None:
    for call in calls:
        if (tool := config.tools.get(call.name)) is None:
            raise ValueError(f"the model called {call.name!r:.60}, which it may not")
        if tool.strict:
            _validate_json(parameters_of(tool), call.arguments, f"the call to {call.name:.60}")


def _validate_json(schema: Mapping[str, Any], text: str, what: str) -> int:
    """Validate the JSON value that begins the text, and return where it ends."""
    try:
        value, end = json.JSONDecoder().raw_decode(text)
    except ValueError:
        raise ValueError(f"{what} is not JSON") from None
    # With a registry of its own, even an empty one, jsonschema fetches nothing.
    if error := best_match(_Validator(normalize(schema), registry=Registry()).iter_errors(value)):
        keywords = [step for step in error.absolute_schema_path if step in _NAMED_WITH_THEIR_CAUSE]
        keyword = " and ".join(dict.fromkeys([*keywords, error.validator or "false"]))
        raise ValueError(f"{what} breaks {keyword} at {error.json_path:.100}")
    return end


def _pattern(validator: Any, pattern: str, value: object, schema: object) -> Errors:
    if isinstance(value, str) and not read_pattern(pattern).matches(value):
        yield ValidationError("")


def _pattern_properties(validator: Any, patterns: dict[str, Any], value: object, schema: object) -> Errors:
    for name, one in value.items() if isinstance(value, dict) else ():
        for pattern, rule in patterns.items():
            if read_pattern(pattern).matches(name):
                yield from validator.descend(one, rule, path=name, schema_path=pattern)


def _additional_properties(validator: Any, rule: object, value: object, schema: dict[str, Any]) -> Errors:
    patterns = [read_pattern(pattern) for pattern in schema.get("patternProperties", ())]
    for name, one in value.items() if isinstance(value, dict) else ():
        if name not in schema.get("properties", ()) and not any(p.matches(name) for p in patterns):
            yield from [ValidationError("")] if rule is False else validator.descend(one, rule, path=name)


def _multiple_of(validator: Any, step: float, value: Any, schema: object) -> Errors:
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError("")


_NAMED_WITH_THEIR_CAUSE = ("oneOf", "propertyNames", "then", "else", "dependentSchemas")
# jsonschema's own take patterns to be Python's, and find that 0.07 is no multiple of 0.01.
_Validator = validators.extend(  # type: ignore[no-untyped-call]
    Draft202012Validator,
    {
        "pattern": _pattern,
        "patternProperties": _pattern_properties,
        "additionalProperties": _additional_properties,
        "multipleOf": _multiple_of,
    },
)
