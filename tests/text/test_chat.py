import json
import shutil

import pytest

from ninelives import InvalidRequest, StartupError
from ninelives.config.source import Source
from ninelives.errors import TooLarge
from ninelives.text.history import MAX_MESSAGES, read_messages
from ninelives.text.rendering import FREE_OUTPUT_CHARS, TemplateContext
from tests.text.support import Host

HELLO = {"role": "user", "content": "Hello"}


def load(folder, **flags):
    return Host(folder, **flags).tokenizer.chat_template


@pytest.fixture(scope="module")
def template(tiny):
    return load(tiny)


def render(template, messages, variables=(), **changes):
    return template.render(read_messages(messages), TemplateContext(dict(variables)), **changes)


def test_text_parts_are_joined_and_missing_content_is_empty(template):
    parts = [{"type": "text", "text": "a"}, "b", {"type": "refusal", "refusal": "c"}]
    assert render(template, [{"role": "system"}, {"role": "user", "content": parts}]) == (
        "<|im_start|>system\n<|im_end|>\n<|im_start|>user\na\nb\nc<|im_end|>\n<|im_start|>assistant\n"
    )


def test_a_final_message_can_be_left_open(template):
    messages = [HELLO, {"role": "assistant", "content": "Once"}]
    text = render(template, messages, add_generation_prompt=False, continue_final_message=True)
    assert text == "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\nOnce"


def test_the_variables_of_a_request_beat_the_defaults(tiny):
    template = load(tiny, chat_template="{{ a }} {{ b }}", default_chat_template_kwargs={"a": 1, "b": 2})
    assert render(template, [HELLO], variables={"b": 3}) == "1 3"


def test_a_template_comes_from_a_file_or_is_refused_at_the_start(tiny, tmp_path):
    (tmp_path / "own.jinja").write_text("\ufeff{{ messages[0].content }}!")
    assert render(load(tiny, chat_template=str(tmp_path / "own.jinja")), [HELLO]) == "Hello!"
    for flags, words in (
        ({"chat_template": str(tmp_path / "missing.jinja")}, "missing.jinja"),
        ({"chat_template": "a\n{% if %}"}, "line 2"),
        ({"default_chat_template_kwargs": {"chat_template": "x"}}, "cannot set chat_template"),
    ):
        with pytest.raises(StartupError, match=words):
            load(tiny, **flags)


def test_a_template_that_multiplies_its_input_is_stopped_and_a_long_chat_is_not(tiny):
    template = load(tiny, chat_template="{% for one in messages %}{{ note }}{{ one.content }}{% endfor %}")
    with pytest.raises(TooLarge, match="writes more than"):
        render(template, [HELLO] * 100, variables={"note": "a" * 2**18})
    long = "a" * 2 * FREE_OUTPUT_CHARS
    assert render(template, [HELLO | {"content": long}]) == long


def test_content_is_given_as_the_template_needs_it(tiny):
    messages = [{"role": "user", "content": ["a", "b"]}]
    looping = "{% for part in messages[-1].content %}[{{ part.text }}]{% endfor %}"
    assert render(load(tiny, chat_template=looping), messages) == "[a][b]"
    for content_format, text in (("auto", "True"), ("string", "True"), ("openai", "False")):
        source = "{{ messages[0].content is string }} {{ messages[0].content }}"
        template = load(tiny, chat_template=source, chat_template_content_format=content_format)
        assert render(template, messages).startswith(text)


@pytest.mark.parametrize(
    ("messages", "changes", "param", "words"),
    [
        ([], {}, "messages", "1 to"),
        ("Hello", {}, "messages", "list"),
        ([HELLO] * (MAX_MESSAGES + 1), {}, "messages", str(MAX_MESSAGES)),
        ([HELLO, {"content": "x"}], {}, "messages", "messages[1]"),
        ([{"role": "user", "content": 5}], {}, "messages", "messages[0].content"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], {}, "messages", "image_url"),
        ([{"role": "user", "content": [{"type": "text"}]}], {}, "messages", "content[0]"),
        ([{"role": "assistant", "tool_calls": [{"id": "a"}]}], {}, "messages", "tool_calls[0]"),
        ([HELLO], {"continue_final_message": True}, "continue_final_message", "add_generation_prompt"),
        ([HELLO], {"variables": {"chat_template": "x"}}, "chat_template_kwargs", "chat_template"),
        ([HELLO], {"variables": {"tokenize": True}}, "chat_template_kwargs", "tokenize"),
        ([HELLO], {"variables": {"self": 1}}, "chat_template_kwargs", "self"),
    ],
)
def test_a_bad_conversation_is_refused_by_name(template, messages, changes, param, words):
    with pytest.raises(InvalidRequest) as refusal:
        render(template, messages, **changes)
    assert refusal.value.param == param
    assert words in str(refusal.value)


def test_a_missing_or_objecting_template_is_a_bad_request(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    with pytest.raises(InvalidRequest, match="no chat template"):
        Host(folder).valid()
    with pytest.raises(InvalidRequest, match="roles must alternate"):
        render(load(tiny, chat_template="{{ raise_exception('roles must alternate') }}"), [HELLO])


@pytest.mark.parametrize(
    ("flags", "fetched"),
    [
        ({"tokenizer": "org/other", "revision": "v1"}, ("org/other", "v1")),
        ({"tokenizer": "org/other", "revision": "v1", "tokenizer_revision": "v2"}, ("org/other", "v2")),
        ({"tokenizer_revision": "v2", "load_format": "fastsafetensors"}, (None, "v2")),
    ],
)
def test_the_tokenizer_has_its_own_revision_or_else_the_models(tiny, monkeypatch, flags, fetched):
    asked = []

    def source(name, revision, download_dir):
        asked.append((name, revision))
        return Source(str(tiny))

    monkeypatch.setattr("ninelives.text.loading.Source", source)
    Host(tiny, **flags)
    assert asked == [(fetched[0] or str(tiny), fetched[1])]


def test_a_template_is_sandboxed_and_text_is_never_a_template(tiny, template, tmp_path):
    escape = f"{{{{ cycler.__init__.__globals__.os.mkdir('{tmp_path / 'escaped'}') }}}}"
    with pytest.raises(InvalidRequest, match="unsafe"):
        render(load(tiny, chat_template=escape), [HELLO])
    assert escape in render(template, [{"role": "user", "content": escape}])
    with pytest.raises(InvalidRequest, match="no option chat_template"):
        Host(tiny).valid(chat_template=escape)
    assert not (tmp_path / "escaped").exists()


def test_the_code_in_a_models_folder_is_never_run(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    (folder / "own.py").write_text(f"import os\nos.mkdir({str(tmp_path / 'ran')!r})")
    for name, classes in (
        ("config.json", {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}),
        ("tokenizer_config.json", {"AutoTokenizer": ["own.Slow", "own.Fast"]}),
    ):
        (folder / name).write_text(
            json.dumps(json.loads((folder / name).read_text()) | {"auto_map": classes})
        )
    assert "Hello" in Host(folder).prompt([HELLO])
    assert not (tmp_path / "ran").exists()
