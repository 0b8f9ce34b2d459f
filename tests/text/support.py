"""A tiny model that has Qwen's tags and a template as strict as Qwen3.5's, and the host's text path alone."""

import json

import pytest
from msgspec.structs import replace
from tokenizers import AddedToken, Tokenizer

from ninelives.config.declarations import read_settings
from ninelives.config.settings import EngineSettings
from ninelives.config.source import Source
from ninelives.lifecycle.request import Request
from ninelives.lifecycle.states import State
from ninelives.lifecycle.validation import Validator
from ninelives.messages.requests import Output
from ninelives.messages.steps import RowResult
from ninelives.startup import read_provisional
from ninelives.text.loading import load_text
from tests.support.published import QWEN_FILES
from tests.support.streams import bare_stream
from tests.support.tiny import write_tiny

TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
PARSERS = {"reasoning_parser": "qwen3", "enable_auto_tool_choice": True, "tool_call_parser": "qwen3_coder"}
TEMPLATE = r"""
{%- set seen = namespace(query=-1) %}
{%- for m in messages if m.role == 'user' %}{% set seen.query = 0 %}{% endfor %}
{%- if seen.query < 0 %}{{ raise_exception('a user must speak') }}{% endif %}
{%- for m in messages %}{% if m.role == 'user' %}{% set seen.query = loop.index0 %}{% endif %}{% endfor %}
{%- if tools %}{{ '<|im_start|>tools\n' ~ tools | tojson ~ '<|im_end|>\n' }}{% endif %}
{%- for m in messages %}
  {%- if m.role not in ('user', 'assistant', 'tool') and not (m.role == 'system' and loop.first) %}
    {{- raise_exception('a misplaced role') }}
  {%- endif %}
  {{- '<|im_start|>' + m.role + '\n' }}
  {%- if m.role == 'assistant' and loop.index0 > seen.query %}
    {{- '<think>\n' ~ m.reasoning_content | default('') | trim ~ '\n</think>\n\n' }}
  {%- endif %}
  {{- '' + m.content }}
  {%- for call in m.tool_calls %}
    {{- '<tool_call>\n<function=' + call.function.name + '>\n' }}
    {%- for key, value in call.function.arguments | items %}
      {{- '<parameter=' ~ key ~ '>\n' ~ value ~ '\n</parameter>\n' }}
    {%- endfor %}
    {{- '</function>\n</tool_call>' }}
  {%- endfor %}
  {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- '<|im_start|>assistant\n' }}
  {%- if enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}
  {%- elif not unopened %}{{ '<think>\n' }}{% endif %}
{%- endif %}
"""


def tool(name, *, strict=None, required=None, **properties):
    required = list(properties) if required is None else required
    parameters = {"type": "object", "properties": properties, "required": required}
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": strict}}


def write_thinker(folder, kind="llama", tags=TAGS, **changes):
    """The tags take four of the six rows that pad the vocabulary.

    The variable `unopened` leaves it to the model to open its thinking, as Qwen3's template does.
    """
    folder = write_tiny(folder, kind, **{"max_position_embeddings": 2048} | changes)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in tags])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": TEMPLATE}))
    return folder


def real_template(name):
    path = QWEN_FILES / f"{name}.chat_template.jinja"
    if not path.exists():
        pytest.skip("the real templates are not beside the repository")
    return str(path)


class Host:
    """The validator, the request actor and the stream, with no worker."""

    def __init__(self, model, unchecked=(), **flags):
        """The settings in `unchecked` may name a parser that a test has registered."""
        settings = replace(read_settings(EngineSettings, flags), **dict(unchecked))
        folder, deployment, generation = read_provisional(Source(str(model)), settings)
        text = load_text(folder, deployment)
        generation["eos_token_id"].append(text.end_of_text)
        deployment = text.complete(deployment)
        self.tokenizer, self.spec, self.settings = text.tokenizer, deployment.worker, deployment.settings
        self.validator = Validator(deployment, self.tokenizer, generation)

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def prompt(self, messages, **options):
        return self.tokenizer.decode(self.validator.tokenize_chat(messages, options))

    def valid(self, **options):
        return self.validator.chat([{"role": "user", "content": "Hello"}], options)[0]

    def stream(self, valid):
        """A stream, and a function that gives its request some more tokens."""
        request = Request(1, valid, self.tokenizer, 0.0)
        request.state = State.RUNNING

        async def start(record):
            return [request]

        def feed(tokens):
            if request.state is State.RUNNING:
                end = len(valid.prompt) + len(request.tokens)
                request.handle(Output(1, end, RowResult(tuple(tokens))), 0.0)
                request.on_change()

        return bare_stream(start, lambda requests, error: None, self.tokenizer), feed

    async def read(self, valid, tokens):
        """The result of a model that says these tokens."""
        stream, feed = self.stream(valid)
        async with stream:
            feed(tokens)
            return await stream.result()
