"""A call goes on from its record, as if it had never stopped. The oracle is the call that did not stop."""

import shutil
import threading

import msgspec
import pytest
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from ninelives import DeltaRecord, InvalidRequest, OtherModel, RequestRecord
from ninelives.config.fingerprint import fingerprint
from ninelives.config.settings import EngineSettings
from ninelives.config.source import Source
from ninelives.messages.steps import Score
from ninelives.startup import read_provisional
from ninelives.text.loading import load_text
from tests.engine.test_structured import CALLS, HELLO, WORDS
from tests.support.engines import open_engine
from tests.support.tiny import IM_END, write_tiny, write_weights
from tests.text.support import PARSERS, write_thinker

MORE_CALLS = [
    {"n": 3, "max_tokens": 12, "presence_penalty": 1.0, "logprobs": 2, "prompt_logprobs": 1},
    {"max_tokens": 40, "stop": ["e ", "t"], "min_tokens": 9, "reasoning_effort": "none"},
    {"max_tokens": 0, "prompt_logprobs": 0},
]


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    return write_thinker(tmp_path_factory.mktemp("thinker"), "qwen3_5", max_position_embeddings=768)


async def recorded(stream):
    """The deltas, and the record as it is after a trip over the wire."""
    made = []
    stream.on_record = made.append
    async with stream:
        deltas = [delta async for delta in stream]
    encoded = msgspec.msgpack.encode(replace(stream.record, deltas=tuple(made)))
    return deltas, msgspec.msgpack.decode(encoded, type=RequestRecord)


def added_up(deltas):
    choices = {}
    for delta in deltas:
        calls = "".join(call.name + call.arguments for call in delta.tool_calls)
        parts = delta.reasoning, delta.text, calls, delta.token_ids, delta.logprobs, delta.prompt_logprobs
        before = choices.get(delta.index, ("", "", "", [], [], []))
        choices[delta.index] = (*(a + b for a, b in zip(before, parts, strict=False)), delta.finish_reason)
    return choices


async def test_an_unseeded_call_resumes_from_any_delta_with_the_same_answer(thinker):
    async with open_engine(thinker, **PARSERS) as engine:
        for call in CALLS + MORE_CALLS:
            whole, record = await recorded(first := engine.stream_chat(HELLO, **call))
            for cut in {0, 1, len(whole) // 2, len(whole) - 1, len(whole)}:
                second = engine.stream_chat(HELLO, **call).resume(replace(record, deltas=record.deltas[:cut]))
                again, rest = await recorded(second)
                assert again[:cut] == whole[:cut]
                assert len(rest.deltas) == len(again) - cut
                assert added_up(again) == added_up(whole)
                if cut == len(whole):
                    assert second.usage == first.usage


async def test_the_records_tokens_are_replayed_and_not_sampled_again(tiny):
    async with open_engine(tiny) as engine:
        tokens = await engine.tokenize("the cat", add_special_tokens=False)
        record = RequestRecord(
            fingerprint=engine.fingerprint, seeds=(1,), deltas=(DeltaRecord(0, tuple(tokens)),)
        )
        async with engine.stream([5, 6], max_tokens=len(tokens) + 6, temperature=0).resume(record) as stream:
            result = await stream.result()
        rest = await engine.generate([5, 6, *tokens], max_tokens=6, temperature=0)
        assert (result.text, result.token_ids) == ("the cat" + rest.text, tokens + rest.token_ids)


async def test_a_stream_is_replaying_while_its_next_delta_is_one_of_the_records(tiny):
    async with open_engine(tiny) as engine:
        deltas = (DeltaRecord(0, (7,)), DeltaRecord(0, (8,)))
        record = RequestRecord(fingerprint=engine.fingerprint, seeds=(1,), deltas=deltas)
        async with engine.stream([5, 6], max_tokens=3, ignore_eos=True).resume(record) as stream:
            assert stream.is_replaying
            assert [stream.is_replaying async for _ in stream] == [True, False, False]


async def test_a_record_that_the_call_cannot_have_made_is_refused(tiny):
    score = Score(-1.0, 1, [7], [-1.0])
    forged = [
        ({}, [DeltaRecord(1, (7,))]),
        ({}, [DeltaRecord(0, (10**6,))]),
        ({}, [DeltaRecord(0, (-1,))]),
        ({}, [DeltaRecord(0)]),
        ({}, [DeltaRecord(0, (7,) * 129)]),
        ({}, [DeltaRecord(0, (7,), True)]),
        ({}, [DeltaRecord(0, (IM_END, 7))]),
        ({}, [DeltaRecord(0, (IM_END,), True), DeltaRecord(0, (), True)]),
        ({}, [DeltaRecord(0, (7,), cached_tokens=3)]),
        ({}, [DeltaRecord(0, (7,), scores=(score,))]),
        ({"max_tokens": 2}, [DeltaRecord(0, (7, 7, 7))]),
        ({"max_tokens": 0, "prompt_logprobs": 1}, [DeltaRecord(0, (7,), prompt_scores=(score,))]),
        ({"allowed_token_ids": [8]}, [DeltaRecord(0, (7,))]),
        ({"logprobs": 1}, [DeltaRecord(0, (7,))]),
        ({"logprobs": 0}, [DeltaRecord(0, (7,), scores=(score,))]),
        ({"logprobs": 1}, [DeltaRecord(0, (7,), scores=(replace(score, top_ids=[10**6]),))]),
        ({"prompt_logprobs": 1}, [DeltaRecord(0, (7,))]),
        ({"prompt_logprobs": 1}, [DeltaRecord(0, prompt_scores=(score, score))]),
        ({"structured_outputs": {"regex": WORDS}}, [DeltaRecord(0, (7, 7))]),
        ({"n": 2}, []),
    ]
    async with open_engine(tiny) as engine:
        empty = RequestRecord(fingerprint=engine.fingerprint, seeds=(1,))
        for options, deltas in forged:
            with pytest.raises(InvalidRequest) as caught:
                async with engine.stream([5, 6], **options).resume(replace(empty, deltas=tuple(deltas))):
                    pytest.fail(f"{deltas} was taken for {options}")
            assert caught.value.param == "record"
        for other in (replace(empty, fingerprint="0" * 32), replace(empty, version=2)):
            with pytest.raises(OtherModel):
                await recorded(engine.stream([5, 6]).resume(other))
        assert engine.memory_budget.used_bytes == 0


def fingerprint_of(folder, **flags):
    folder, draft, generation = read_provisional(Source(str(folder)), EngineSettings(**flags))
    return fingerprint(folder, draft.settings, generation, load_text(folder, draft).digest, threading.Event())


def test_the_fingerprint_follows_the_files_and_not_their_place_or_the_pools(tmp_path):
    first = write_tiny(tmp_path / "first")
    own, copy = fingerprint_of(first), shutil.copytree(first, tmp_path / "copy", copy_function=shutil.copy)
    assert fingerprint_of(copy, max_model_len=64, max_num_seqs=2, served_model_name=("other",)) == own
    assert fingerprint_of(copy, chat_template="{{ messages[0].content }}") != own

    tensors = {name: one.clone() for name, one in load_file(copy / "model.safetensors").items()}
    (copy / "model.safetensors").unlink()
    write_weights(copy, tensors, shards=2)
    assert fingerprint_of(copy) == own
    for name in tensors:
        save_file(tensors | {name: tensors[name] * 1.5}, copy / "model.safetensors")
        assert fingerprint_of(copy) != own, name

    tokenizer = first / "tokenizer.json"
    tokenizer.write_text(
        tokenizer.read_text().replace('"add_prefix_space": false', '"add_prefix_space": true')
    )
    assert fingerprint_of(first) != own


def test_the_fingerprint_follows_quantisation_wherever_it_is_asked_for(tmp_path, tiny):
    assert len({fingerprint_of(tiny, quantization=one) for one in (None, "fp8", "int8")}) == 3
    own = fingerprint_of(write_tiny(tmp_path, quant="modelopt_fp8"))
    assert fingerprint_of(tmp_path, quantization="modelopt") == own
    path = tmp_path / "hf_quant_config.json"
    path.write_text(path.read_text().replace("lm_head", "mtp*"))
    assert fingerprint_of(tmp_path) != own


def test_weights_that_the_host_cannot_read_match_no_others(tmp_path):
    (write_tiny(tmp_path) / "model.safetensors").unlink()
    assert fingerprint_of(tmp_path) != fingerprint_of(tmp_path)
