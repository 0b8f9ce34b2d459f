from functools import partial

import pytest

from ninelives import InvalidRequest
from ninelives.text.chat import MAX_MESSAGES, render_chat
from ninelives.text.tokenizer import load_tokenizer

HELLO = {"role": "user", "content": "Hello"}


@pytest.fixture(scope="module")
def template(tiny):
    return load_tokenizer(tiny)[0].template


def render(template, messages, **changes):
    options = {"add_generation_prompt": True, "continue_final_message": False, "variables": {}}
    return render_chat(template, messages, **options | changes)


def test_text_parts_are_joined_and_missing_content_is_empty(template):
    parts = [{"type": "text", "text": "a"}, "b", {"type": "refusal", "refusal": "c"}]
    assert render(template, [{"role": "system"}, {"role": "user", "content": parts}]) == (
        "<|im_start|>system\n<|im_end|>\n<|im_start|>user\na\nb\nc<|im_end|>\n<|im_start|>assistant\n"
    )


def test_a_final_message_can_be_left_open(template):
    messages = [HELLO, {"role": "assistant", "content": "Once"}]
    text = render(template, messages, add_generation_prompt=False, continue_final_message=True)
    assert text == "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\nOnce"


def test_variables_reach_the_template(template):
    def greeting(conversation, **options):
        return template(conversation, chat_template="{{ mood }} {{ messages[0].content }}", **options)

    assert render(greeting, [HELLO], variables={"mood": "Glad"}) == "Glad Hello"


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


def test_a_missing_or_objecting_template_is_a_bad_request(template):
    with pytest.raises(InvalidRequest, match="no chat template"):
        render(None, [HELLO])
    with pytest.raises(InvalidRequest, match="roles must alternate"):
        render(partial(template, chat_template="{{ raise_exception('roles must alternate') }}"), [HELLO])
