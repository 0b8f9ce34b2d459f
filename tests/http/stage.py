"""The test's side of a scripted server: a tiny model that thinks and calls tools, and its clients."""

import json
from contextlib import contextmanager

import anthropic
import openai
from tokenizers import Tokenizer

from tests.http import scripted
from tests.support.servers import run_server
from tests.support.tiny import IM_END, write_tiny

FLAGS = ["--enable-auto-tool-choice", "--tool-call-parser", "qwen3_coder", "--reasoning-parser", "qwen3"]
FLAGS += ["--served-model-name", "m", "small"]
CONTEXT = 8192
TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
# It is as strict as Qwen's, and short enough to assert on.
TEMPLATE = """
{%- for tool in tools or [] %}[tool {{ tool.function | tojson }}]{% endfor %}
{%- for message in messages %}
  {%- if message.role == 'developer' or (message.role == 'system' and not loop.first) %}
    {{- raise_exception('a system message must come first') }}
  {%- endif %}
  {{- '<|im_start|>' + message.role + ':' }}
  {%- if message.reasoning_content %}({{ message.reasoning_content | trim }}){% endif %}
  {{- message.content | trim }}
  {%- for call in message.tool_calls or [] %}[{{ call.function.name }}
    {%- for name, value in call.function.arguments | items %} {{ name }}={{ value }}{% endfor %}]
  {%- endfor %}
  {{- '<|im_end|>' }}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- '<|im_start|>assistant:<think>\\n' }}
  {%- if enable_thinking is false %}{{ '\\n</think>\\n\\n' }}{% endif %}
{%- endif %}
""".strip()
WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["city"],
}


def call(name, **arguments):
    """A call as Qwen3.5 writes it."""
    values = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{values}</function>\n</tool_call>"


class Stage:
    def __init__(self, folder, tags=TAGS, template=TEMPLATE, special=()):
        self.folder = write_tiny(folder, max_position_embeddings=CONTEXT)
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.tokenizer.add_tokens(list(tags))
        self.tokenizer.add_special_tokens(list(special))
        self.tokenizer.save(str(folder / "tokenizer.json"))
        settings = json.loads((folder / "tokenizer_config.json").read_text())
        (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": template}))

    def say(self, *replies, then_fail=False):
        end = -1 if then_fail else IM_END
        scripted.write(self.folder / scripted.REPLIES, [[*self.encode(one), end] for one in replies])

    def encode(self, text):
        return self.tokenizer.encode(text).ids

    def prompt(self):
        """The text that the model last saw."""
        ids = json.loads((self.folder / scripted.PROMPT).read_text())
        return self.tokenizer.decode(ids, skip_special_tokens=False)

    def turns(self):
        return [turn.removesuffix("<|im_end|>") for turn in self.prompt().split("<|im_start|>")[1:]]

    @contextmanager
    def steps(self, count):
        """Inside the block the worker runs no more steps than this. It gives a way to raise the count."""
        gate = self.folder / scripted.STEPS
        scripted.write(gate, count)
        try:
            yield lambda more: scripted.write(gate, more)
        finally:
            gate.unlink()

    @contextmanager
    def serve(self, *flags, calm=True, env=None):
        with (
            run_server(
                self.folder, *FLAGS, *flags, calm=calm, command=[scripted.MODULE], env=env
            ) as self.server,
            clients(self.server) as (self.openai, self.anthropic),
        ):
            yield self


@contextmanager
def clients(server, key="none"):
    common = {"api_key": key, "max_retries": 0, "timeout": 120}
    with (
        openai.OpenAI(base_url=server.url + "/v1", **common) as first,
        anthropic.Anthropic(base_url=server.url, _strict_response_validation=True, **common) as second,
    ):
        yield first, second
