"""A tiny model that has Harmony's tokens, and a template that is as limited as gpt-oss's."""

import json

from tokenizers import Tokenizer

from tests.support.tiny import write_tiny

MARKERS = [f"<|{name}|>" for name in ("start", "channel", "constrain", "message", "end", "call", "return")]
TEMPLATE = r"""
{{- '<|start|>system<|message|>' + model_identity | default('You are tiny.') }}
{{- '\nCurrent date: ' + strftime_now('%Y-%m-%d') + '\nReasoning: ' + reasoning_effort | default('medium') }}
{{- '\nCalls go to commentary.' if tools else '' }}{{ '<|end|>' }}
{%- if messages[0].role == 'system' %}
  {{- '<|start|>developer<|message|># Instructions\n\n' + messages[0].content }}
  {%- for tool in tools or [] %}{{ '// ' + tool.function.description }}{% endfor %}{{ '<|end|>' }}
{%- endif %}
{%- for m in messages if m.role in ('user', 'assistant') %}
  {{- '<|start|>' + m.role + ('<|channel|>final' if m.role == 'assistant' else '') }}
  {{- '<|message|>' + m.content + '<|end|>' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|start|>assistant' }}{% endif %}
""".strip()
NEXT = "<|end|><|start|>assistant"
THINK, SAY, ANSWER = (f"<|channel|>{name}<|message|>" for name in ("analysis", "commentary", "final"))


def call_to(name, arguments):
    return f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{arguments}<|call|>"


def write_harmony(folder):
    """Its generation config lists none of Harmony's tokens, as gpt-oss's first lacked one."""
    folder = write_tiny(folder, vocab_size=320, max_position_embeddings=16384)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(MARKERS)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": TEMPLATE}))
    return folder


def spelled(host, text):
    """Tokens for the text, none of which is a marker."""
    return [token for character in text for token in host.encode(character)]
