"""Writes a grammar spec in llguidance's Lark. A client can make that slow, so the host never runs it."""

import json
from collections.abc import Mapping
from typing import Any

import msgspec
from llguidance import StructTag, regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from ninelives.parsers.registry import tool_parser_class
from ninelives.parsers.rules import ONE_LINE, SPACED, json_rule
from ninelives.parsers.schemas.rewrite import rewrite
from ninelives.parsers.values import quoted
from ninelives.text.grammars.spec import GrammarSpec, StructuredOutputs


class _Structure(msgspec.Struct):
    begin: str
    end: str
    schema: dict[str, Any] = {}


class _Tags(msgspec.Struct):
    structures: list[_Structure]
    triggers: list[str]


def write_grammar(spec: GrammarSpec) -> str:
    """Write the grammar as llguidance's JSON. A bad spec may make it raise any error."""
    starts, rules, others = [], [], []
    if spec.format:
        starts.append("@format")
        others.append({"name": "format", "lark_grammar": _format(spec.format)})
    if spec.tool_config:
        starts.append("calls")
        rules = tool_parser_class(spec.tool_config.parser).grammar(spec.tool_config)
    # Forcing would pick one way to tokenize fixed text, for which the worker would need the real tokenizer.
    main = "\n".join(['%llguidance {"no_forcing": true}', f"start: {' | '.join(starts)}", *rules])
    return json.dumps({"grammars": [{"lark_grammar": main}, *others]})


def format_schemas(asked: StructuredOutputs) -> dict[str, Mapping[str, Any]]:
    """The schemas of a format, by the tag that begins each. One that takes the whole answer has none."""
    if asked.structural_tag is not None:
        return {
            one.begin: one.schema for one in msgspec.convert(_loaded(asked.structural_tag), _Tags).structures
        }
    return {} if asked.json is None else {"": _loaded(asked.json)}


def _format(asked: StructuredOutputs) -> str:
    style = ONE_LINE if asked.disable_any_whitespace else SPACED
    if asked.regex is not None:
        return f"start: /{regex_to_lark(asked.regex, 'd')}/" if asked.regex else 'start: ""'
    if asked.choice is not None:
        return f"start: CHOICE\nCHOICE: {' | '.join(map(quoted, asked.choice))}"
    if asked.grammar is not None:
        return any_to_lark(asked.grammar)
    if asked.structural_tag is not None:
        return _tagged(_loaded(asked.structural_tag), style)
    schema = rewrite({"type": "object"} if asked.json is None else _loaded(asked.json)).schema
    # Nothing ends a map but the model's choice, and with an entry a line, small models go on for longer.
    has_map = '"additionalProperties": {' in json.dumps(schema)
    return f"start: {json_rule(schema, ONE_LINE if has_map else style)}"


def _loaded(value: Mapping[str, Any] | str) -> Mapping[str, Any]:
    return msgspec.json.decode(value, type=dict[str, Any]) if isinstance(value, str) else value


def _tagged(value: Mapping[str, Any], style: Mapping[str, Any]) -> str:
    if "format" in value:
        raise ValueError("a structural_tag takes structures and triggers, and not format")
    given, tags = msgspec.convert(value, _Tags), []
    for one in given.structures:
        trigger = next(
            (trigger for trigger in given.triggers if trigger and one.begin.startswith(trigger)), None
        )
        if trigger is None:
            raise ValueError(f"no trigger begins {one.begin!r}")
        schema = rewrite(one.schema).schema | {"x-guidance": style}
        tags.append(StructTag(trigger=trigger, begin=one.begin, grammar=schema, end=one.end))
    return StructTag.to_grammar(tags, assume_special=False)
