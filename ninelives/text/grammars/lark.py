"""Writes a grammar spec in llguidance's Lark. A client can make that slow, so the host never runs it."""

import json
from collections.abc import Mapping
from typing import Any

import msgspec
from llguidance import StructTag, regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from ninelives.text.calls import FUNCTION, FUNCTION_END, PARAMETER, PARAMETER_END
from ninelives.text.grammars.spec import GrammarSpec, StructuredOutputs
from ninelives.text.tools import CALL_CLOSER, CALL_OPENER, NAME, Tool, ToolCallConfig
from ninelives.text.values import parameter_types, quoted

MAX_INDENT = 32
_SPACED = {"whitespace_pattern": rf" |\n[ \t]{{0,{MAX_INDENT}}}"}  # so that no model can pad for ever
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANY_TEXT = r"/(?s:.*)/"
_VALUE_END = f"\n{PARAMETER_END}"
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema"}
_DEFINITIONS = ("$defs", "definitions")
_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties", *_DEFINITIONS, *_ANNOTATIONS}


class _Structure(msgspec.Struct):
    begin: str
    end: str
    schema: dict[str, Any] = {}


class _Tags(msgspec.Struct):
    structures: list[_Structure]
    triggers: list[str]


def write_grammar(spec: GrammarSpec) -> str:
    """Raises whatever a bad spec makes it raise."""
    starts, rules, others = [], [], []
    if spec.format:
        starts.append("@format")
        others.append({"name": "format", "lark_grammar": _format(spec.format)})
    if spec.tool_config:
        starts.append("calls")
        rules = _calls(spec.tool_config)
    # Forcing would pick one way to tokenize fixed text, for which the worker would need the real tokenizer.
    main = "\n".join(['%llguidance {"no_forcing": true}', f"start: {' | '.join(starts)}", *rules])
    return json.dumps({"grammars": [{"lark_grammar": main}, *others]})


def _format(asked: StructuredOutputs) -> str:
    style = _ONE_LINE if asked.disable_any_whitespace else _SPACED
    if asked.regex is not None:
        return f"start: /{regex_to_lark(asked.regex, 'd')}/" if asked.regex else 'start: ""'
    if asked.choice is not None:
        return f"start: CHOICE\nCHOICE: {' | '.join(map(quoted, asked.choice))}"
    if asked.grammar is not None:
        return any_to_lark(asked.grammar)
    if asked.structural_tag is not None:
        return _tagged(_loaded(asked.structural_tag), style)
    return f"start: {_json({'type': 'object'} if asked.json is None else _loaded(asked.json), style)}"


def _loaded(value: Mapping[str, Any] | str) -> Mapping[str, Any]:
    return msgspec.json.decode(value, type=dict[str, Any]) if isinstance(value, str) else value


def _json(schema: Mapping[str, Any], style: Mapping[str, Any]) -> str:
    return f"%json {json.dumps({**schema, 'x-guidance': style})}"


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
        schema = one.schema | {"x-guidance": style}
        tags.append(StructTag(trigger=trigger, begin=one.begin, grammar=schema, end=one.end))
    return StructTag.to_grammar(tags, assume_special=False)


def _calls(tool_config: ToolCallConfig) -> list[str]:
    bodies = [_body(tool, as_xml=tool_config.form == "xml") for tool in tool_config.tools.values()]
    rules = [f"body: {' | '.join(f'tool{i}' for i in range(len(bodies)))}"]
    rules += (f"tool{i}: {body}" for i, body in enumerate(bodies))
    rules.append(f"string[lazy]: {_ANY_TEXT} {quoted(_VALUE_END)}")
    if tool_config.form == "bare":
        return [*rules, r'calls: body ("\n" body)*']
    opener, closer = quoted(CALL_OPENER), quoted(f"\n{CALL_CLOSER}")
    rules += [rf'call: "\n" body {closer}', rf'more: ("\n" {opener} call)*']
    if tool_config.other_content == "text":
        return [*rules, f"lead[lazy]: {_ANY_TEXT} {opener}", f"calls: {_ANY_TEXT} | lead call more"]
    return [*rules, f"calls: {opener} call more"]


def _body(tool: Tool, *, as_xml: bool) -> str:
    """In the model's own form where that can hold the schema. The parser of Qwen's form reads JSON too."""
    schema = {"type": "object", **(tool.parameters or {"properties": {}})}
    if schema["type"] != "object":
        raise ValueError(f"the parameters of {tool.name} are not an object")
    is_plain = (
        schema.keys() <= _PLAIN_OBJECT
        and isinstance(schema.get("properties"), dict)
        and set(schema.get("required", ())) <= set(schema["properties"])
    )
    if is_plain:
        schema.setdefault("additionalProperties", False)  # a tool has no use for what it does not declare
    style = _ONE_LINE | {"lenient": not tool.strict}
    if as_xml and is_plain and schema["additionalProperties"] is False and _has_only_definitions(schema):
        parameters = [_parameter(name, schema, style) for name in schema["properties"]]
        if None not in parameters:
            head = quoted(f"{FUNCTION}{tool.name}>\n")
            return " ".join([head, *filter(None, parameters), quoted(FUNCTION_END)])
    head = quoted(f'{{"name": {quoted(tool.name)}, "arguments": ')
    return f'{head} {_json(schema, style)} "}}"'


def _has_only_definitions(schema: Mapping[str, Any]) -> bool:
    """Whether its references still hold when a property is taken out with the definitions."""
    text = json.dumps(schema)
    return text.count('"$ref"') == sum(text.count(f'"$ref": "#/{name}/') for name in _DEFINITIONS)


def _parameter(name: str, parameters: Mapping[str, Any], style: Mapping[str, Any]) -> str | None:
    """None if unquoted text cannot be held to its schema."""
    schema, end = parameters["properties"][name], quoted(_VALUE_END)
    if not isinstance(schema, dict) or not NAME.fullmatch(name):
        return None
    rules = {key: value for key, value in schema.items() if key not in _ANNOTATIONS}
    types = parameter_types(parameters, name)
    if rules == {"type": "boolean"}:
        value = f'("true" | "false" | "True" | "False") {end}'
    elif "string" not in types:
        definitions = {key: parameters[key] for key in _DEFINITIONS if key in parameters}
        value = f"{_json(schema | definitions, style)} {end}"
    elif _takes_any_text(rules):
        value = "string"
    elif types == {"string"} and rules.keys() - {"type"} == {"enum"} and _are_lines(rules["enum"]):
        value = f"({' | '.join(quoted(one + _VALUE_END) for one in rules['enum'])})"
    else:
        return None
    head = quoted(f"{PARAMETER}{name}>\n")
    return rf'({head} {value} "\n")' + ("" if name in parameters.get("required", ()) else "?")


def _takes_any_text(rules: Mapping[str, Any]) -> bool:
    """Such a value is valid whether the parser makes it a string or a null."""
    either = [{"type": "string"}, {"type": "null"}]
    return rules in (either[0], {"type": ["string", "null"]}, {"anyOf": either})


def _are_lines(values: Any) -> bool:
    return bool(values) and all(isinstance(value, str) and "\n" not in value for value in values)
