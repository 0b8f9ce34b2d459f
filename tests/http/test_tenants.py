"""What one key can learn of another, and what an operator sees and can do."""

import asyncio
import logging
import os
import signal

import openai
import pytest
import pytest_asyncio

from tests.http.clients import CHAT, COMPLETIONS, HELLO
from tests.http.local import KEYS, meanwhile, open_site
from tests.observe.scraping import samples
from tests.support.engines import open_engine, until

pytestmark = pytest.mark.asyncio(loop_scope="module")

RESPONSES, NAME = "/v1/responses", "org/tiny"
LONG = {"prompt": "swordfish", "max_tokens": 480, "ignore_eos": True, "stream": True, "request_id": "long"}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def engine(tiny):
    async with open_engine(tiny, calm=False, served_model_name=NAME) as engine:
        yield engine


@pytest_asyncio.fixture(loop_scope="module")
async def site(engine, caplog):
    caplog.set_level(logging.INFO, "ninelives")
    async with open_site(engine, admin_key="admin-secret", enable_prompt_tokens_details=True) as site:
        site.lines = lambda event: [one.msg for one in caplog.records if one.msg["event"] == event]
        yield site
    logged = " ".join(one.getMessage() for one in caplog.get_records("call"))
    assert "secret" not in logged and "swordfish" not in logged


async def running(engine):
    """Wait for a request's first tokens, and stop the worker there."""
    await until(lambda: any(one.output_tokens for one in engine.open_requests()))
    os.kill(pid := engine.status().workers[0].pid, signal.SIGSTOP)
    return pid


async def test_another_key_cannot_read_continue_cancel_or_delete_a_response(site):
    body = {"input": "Hi", "max_output_tokens": 2, "background": True}
    name = (await site.ask("ann", RESPONSES, body))[1]["id"]
    await site.service.idle.wait()
    following = body | {"previous_response_id": name}
    for tenant, status in (("bob", 404), ("ann", 200)):
        for call in (
            (f"{RESPONSES}/{name}",),
            (RESPONSES, following),
            (f"{RESPONSES}/input_tokens", following),
            (f"{RESPONSES}/{name}/cancel", {}),
            (f"{RESPONSES}/{name}", None, "DELETE"),
        ):
            assert (await site.ask(tenant, *call))[0] == status, call
    assert site.lines("background response")[0]["tenant"] == "ann"


async def test_cached_tokens_tell_no_key_of_anothers_prompt(site, engine):
    async def cached(name):
        body = {"prompt": [9] * 50, "max_tokens": 1, "tenant": "ann"}
        return (await site.ask(name, COMPLETIONS, body))[1]["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [await cached(name) for name in ("ann", "bob", "ann")] == [0, 0, 48]
    results = [await engine.generate([9] * 50, max_tokens=1, tenant=name) for name in ("ann", "cy")]
    assert [result.usage.cached_tokens for result in results] == [48, 0]


async def test_a_tenants_name_and_figures_are_shown_only_to_itself_and_to_the_operator(site):
    async def named_in_metrics(key):
        found = samples((await site.ask(key, "/metrics"))[1].encode())
        return {one.labels["tenant"] for one in found if "tenant" in one.labels}

    for name in KEYS:
        await site.ask(name, RESPONSES, {"input": "Hi", "max_output_tokens": 1})
    assert [await named_in_metrics(key) for key in ("", "wrong", "ann")] == [set(), set(), {"ann"}]
    assert await named_in_metrics("admin-secret") >= {"ann", "bob"}
    assert list((await site.ask("ann", "/engine"))[1]["host_memory"]["by_tenant"]) == ["ann"]


async def test_an_operator_lists_and_aborts_a_stream_and_its_line_says_so(site, engine):
    async with meanwhile(site.ask("ann", COMPLETIONS, LONG)) as streaming:
        pid = await running(engine)
        try:
            assert [(await site.ask(key, "/admin/requests"))[0] for key in ("", "ann")] == [403, 403]
            (one,) = (await site.ask("admin-secret", "/admin/requests"))[1]["requests"]
            assert (one["tenant"], one["request_id"], one["state"]) == ("ann", "long", "running")
            assert "swordfish" not in str(one)
            path = f"/admin/requests/{one['id']}/abort"
            assert [(await site.ask(key, path, {}))[0] for key in ("ann", *["admin-secret"] * 2)] == [
                403,
                200,
                404,
            ]
            status, text = await streaming
        finally:
            os.kill(pid, signal.SIGCONT)
    assert status == 200 and "An operator aborted" in text
    (line,) = (line for line in site.lines("call") if line["path"] == COMPLETIONS)
    expected = {"status": 500, "sent_status": 200, "ended": "failed", "tenant": "ann", "request": one["id"]}
    assert expected.items() <= line.items() and "aborted" in line["reason"]
    assert f'handler="{COMPLETIONS}",method="POST",status="5xx"}} 1.0' in (await site.ask("", "/metrics"))[1]
    assert (await site.ask("admin-secret", "/engine"))[0] == 401


async def test_a_calls_line_names_the_fault_that_paused_it_whose_series_began_at_zero(site, engine):
    async def kills():
        found = samples((await site.ask("", "/metrics"))[1].encode())
        assert {"process_resident_memory_bytes", "process_open_fds"} <= {one.name for one in found}
        return [one.value for one in found if one.labels.get("cause") == "worker killed"]

    await site.ask("ann", COMPLETIONS, {"prompt": "Hi"})
    assert await kills() == [0]
    async with meanwhile(site.ask("bob", COMPLETIONS, LONG)) as streaming:
        os.kill(await running(engine), signal.SIGKILL)
        await streaming
    await until(lambda: len(site.lines("call")) == 2)
    (fault,), (calm, paused) = site.lines("fault"), site.lines("call")
    assert (calm["incidents"], calm["paused_s"], paused["incidents"]) == ([], 0, [fault["incident"]])
    assert (paused["ended"], await kills()) == ("ok", [1]) and paused["paused_s"] > 0


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ({"temperature": "swordfish"}, "Invalid temperature: Expected float, got str."),
        ({"truncation_side": "swordfish"}, "Invalid truncation_side"),
        ({"model": "swordfish"}, "The model"),
        (
            {"messages": [{"role": "user", "content": [{"type": "swordfish"}]}]},
            "messages[0].content[0] has type",
        ),
        ({"temprature": 1}, "There is no field temprature; did you mean temperature?"),
        ({"guided_choices": ["a"]}, "There is no field guided_choices; did you mean guided_choice?"),
        (
            {"stream_options": {"include_usag": True}},
            "There is no field include_usag; did you mean include_usage?",
        ),
        ({"strema": True}, "There is no field strema; did you mean stream?"),
        ({"logprob_token_ids": [1]}, "logprob_token_ids is not supported."),
        ({"repetition_detection": {"min_count": 2}}, "repetition_detection is not supported."),
    ],
)
async def test_a_refusals_line_has_its_reason_and_none_of_the_clients_text(site, body, reason):
    status, _ = await site.ask("ann", CHAT, {"messages": HELLO} | body)
    assert status in (400, 404) and [line["reason"] for line in site.lines("call")] == [reason]


async def test_fields_that_are_meant_for_other_servers_are_still_ignored(site):
    foreign = dict.fromkeys(("user", "store", "speed", "top_a", "metadata", "service_tier", "m", "novel"), 1)
    for path in (CHAT, "/v1/messages"):
        assert (await site.ask("ann", path, {"messages": HELLO, "max_tokens": 1} | foreign))[0] == 200
    status, reply = await site.ask(
        "ann", "/inference/v1/generate", {"token_ids": [5], "sampling_params": {"topk": 1}}
    )
    assert (status, reply["error"]["param"]) == (400, "topk")


async def test_the_sdk_retrieves_a_model_and_counts_a_responses_input(engine):
    async with open_site(engine, root_path="/llm") as site:
        for root in ("", "/llm"):
            async with openai.AsyncOpenAI(base_url=f"{site.url}{root}/v1", api_key=KEYS["ann"]) as client:
                assert (await client.models.retrieve(NAME)).id == NAME
                assert (await site.ask("ann", f"{root}/v1/models/{NAME}"))[1]["id"] == NAME
                with pytest.raises(openai.NotFoundError):
                    await client.models.retrieve("org/other")
                call = {"model": NAME, "input": "Hello", "instructions": "Be brief."}
                made, counted = await asyncio.gather(
                    client.responses.create(**call, max_output_tokens=1),
                    client.responses.input_tokens.count(**call),
                )
                assert counted.input_tokens == made.usage.input_tokens


async def test_flags_hide_the_docs_and_write_tokens_as_ids(engine):
    async with open_site(engine, disable_fastapi_docs=True, return_tokens_as_token_ids=True) as site:
        assert {(await site.ask("ann", path))[0] for path in ("/docs", "/redoc", "/openapi.json")} == {404}
        body = {"prompt": "Hi", "max_tokens": 1, "logprobs": 0, "allowed_token_ids": [70]}
        for own, are_ids in (({}, True), ({"return_tokens_as_token_ids": False}, False)):
            (choice,) = (await site.ask("ann", COMPLETIONS, body | own))[1]["choices"]
            assert (choice["logprobs"]["tokens"] == ["token_id:70"]) == are_ids


async def test_a_flag_lets_tenants_hit_one_anothers_prefixes(tiny):
    async with open_engine(tiny, share_prefix_cache=True) as engine:
        results = [await engine.generate([9] * 50, max_tokens=1, tenant=name) for name in ("ann", "bob")]
    assert [result.usage.cached_tokens for result in results] == [0, 48]
