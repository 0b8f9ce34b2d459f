"""/status and /docs in Chromium, against real servers."""

import json
import os
import re
import signal
import urllib.request
from contextlib import contextmanager, suppress

import pytest

from ninelives import EngineBusy
from ninelives.http.errors import translate
from tests.browser.proxy import run_proxy
from tests.http.stage import Stage
from tests.support.servers import run_server
from tests.support.tiny import write_tiny

pytestmark = pytest.mark.browser

KEY = "clé-7f3a"
WITH_KEY = {"x-api-key": KEY.encode()}
MARKUP = """</script><img src=x onerror="document.title='run'"><u>&amp;"""
TOKENS = 3000


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """`ninelives serve` on a hybrid, so that it has state slots, with a key and a root path."""
    model = write_tiny(tmp_path_factory.mktemp("hybrid"), "qwen3_5", max_position_embeddings=4096)
    flags = ("--api-key", KEY, "--root-path", "/llm", "--served-model-name", MARKUP)
    with run_server(model, *flags, calm=False) as server:
        yield server


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    """For servers with scripted workers, which start sooner."""
    stage = Stage(tmp_path_factory.mktemp("stage"))
    stage.say("Hi")
    return stage


def see(page, selector, text):
    """Wait until such an element shows the text, or matches the pattern."""
    page.locator(selector).filter(has_text=text, visible=True).first.wait_for()


def unlock(page, key=KEY):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")
    return page


@contextmanager
def stopped(pid):
    """Hold a process still, so that the page is sure to see a passing state."""
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


def open_stream(server):
    body = {"prompt": MARKUP, "max_tokens": TOKENS, "ignore_eos": True, "stream": True}
    body |= {"stream_options": {"include_usage": True}}
    headers = WITH_KEY | {"Content-Type": "application/json", "X-Request-Id": MARKUP}
    request = urllib.request.Request(f"{server.url}/v1/completions", json.dumps(body).encode(), headers)
    return urllib.request.urlopen(request, timeout=120)


def test_the_page_follows_a_worker_that_is_killed_under_a_stream(server, visit):
    page = unlock(visit(f"{server.url}/llm/status"))
    (worker,), (spare,) = (
        [one["pid"] for one in server.status(WITH_KEY)[kind]] for kind in ("workers", "spares")
    )
    see(page, ".node", re.compile(f"worker.*idle.*pid {worker}$"))
    see(page, ".node", re.compile(f"spare.*pid {spare}$"))
    see(page, "#incidents", "None since the start")

    with open_stream(server) as stream:
        assert stream.readline().startswith(b"data: ")
        with stopped(worker), stopped(spare):
            see(page, ".node", re.compile("scheduler.*1 running"))
            see(page, ".node", re.compile("worker.*computing"))
            see(page, "#pools figure", re.compile(r"Pages.*in use[1-9]\d* held"))
            see(page, "#pools figure", re.compile(r"State slots.*in use1 held"))
            os.kill(worker, signal.SIGKILL)
            see(page, "#state", "recovering")
            see(page, "#notice", "recovering from a fault")
            see(page, ".node", re.compile(f"worker.*loading.*pid {spare}$"))
            see(page, "#incidents tr", re.compile("worker killed.*signal 9.*1 request.*not yet recovered"))
        *_, usage, done = stream.read().decode().strip().split("\n\n")
    assert json.loads(usage.removeprefix("data: "))["usage"]["completion_tokens"] == TOKENS
    assert done == "data: [DONE]"

    see(page, ".node", re.compile(f"worker.*idle.*pid {spare}$"))
    see(page, ".node", re.compile("replica 0.*serving.*epoch 2 · 1 worker restart "))
    see(page, "#incidents tr", re.compile(r"worker killed.*recovered in [\d.]+ s"))
    see(page, ".tiles li", re.compile("Requests resumed1"))
    see(page, ".tiles li", f"{server.status(WITH_KEY)['tokens']['output']:,} in all")
    see(page, "#throughput figure", re.compile("Output tokens/s.*peak [1-9]"))
    assert page.locator(".chart.output .curve").bounding_box()["height"] > 40
    assert page.locator(".chart.output .fault").count() == 1
    assert page.locator("#notice").is_hidden()
    assert page.locator("img, u").count() == 0


@pytest.mark.parametrize("path", ["/status", "/llm/status"])
def test_nothing_of_the_engine_shows_without_the_key_and_the_key_is_kept_nowhere(server, visit, path):
    page = visit(server.url + path)
    see(page, "#state", "locked")
    see(unlock(page, "wrong"), "#notice", "refused that key")
    assert page.locator("#engine").inner_html() == ""
    assert "onerror" not in page.content()  # the model's name

    see(unlock(page), "#state", "serving")
    assert page.locator("#about").inner_text().startswith(MARKUP)
    assert (page.url, page.locator("#key").input_value()) == (server.url + path, "")
    assert page.evaluate("localStorage.length + sessionStorage.length + document.cookie.length") == 0
    assert "7f3a" not in page.content() + server.log()

    page.route("**/engine", lambda route: route.continue_(headers={"x-api-key": "since revoked"}))
    see(page, "#state", "locked")
    assert page.locator("#engine").inner_html() == page.locator("#about").inner_html() == ""


def test_every_string_of_a_status_stays_text_and_fits_a_narrow_screen(server, visit):
    status, text = server.status(WITH_KEY), MARKUP + "w" * 200
    incident = {"cause": text, "detail": text, "requests": [*range(300)], "replica": 0, "recovery_s": 0}
    status["incidents"] = [incident | {"unix_time": status["unix_time"], "requests_touched": 300}]
    status["workers"][0]["node"] = "<u>node"
    status["requests"][text] = 1
    page = visit(f"{server.url}/status")
    see(page, "#state", "locked")
    page.route("**/engine", lambda route: route.fulfill(json=status))
    see(unlock(page), "#incidents", text)
    assert page.locator("#engine").inner_text().count(text) == 3
    see(page, ".node", "<u>node")
    assert (page.locator("img, u").count(), page.title()) == (0, "serving · ninelives status")
    for width in (320, 700, 1280):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_a_selection_outlasts_the_drawing(server, visit):
    page = unlock(visit(f"{server.url}/status"))
    page.locator(".node .faint", has_text="pid").first.select_text()
    page.locator("#about").evaluate("(about) => about.replaceChildren()")
    see(page, "#about", "up")
    assert "pid" in page.evaluate("getSelection().toString()")


def test_the_page_tells_a_loading_server_from_an_answer_that_it_cannot_read(server, visit):
    page, busy = visit(f"{server.url}/status"), translate(EngineBusy("Loading."))
    see(page, "#state", "locked")
    page.route("**/engine", lambda route: route.fulfill(status=busy.status, body=busy.body()))
    see(unlock(page), "#notice", "loading its model")
    page.route("**/engine", lambda route: route.fulfill(body="<h1>Sign in</h1>"))
    see(page, "#notice", "not a status")
    page.unroute_all()
    see(page, "#state", "serving")


def test_the_page_says_when_it_is_stale_and_recovers_behind_a_proxy(stage, visit):
    with stage.serve("--no-warm-spare", calm=False), run_proxy(stage.server) as proxy:
        first = stage.server
        direct, proxied = visit(f"{first.url}/status"), visit(f"{proxy.url}/status")
        for page in (direct, proxied):
            see(page, "#state", "serving")
        with stopped(first.process.pid):
            see(direct, "#notice", re.compile(r"slow to answer.*What you see is from .*, \d+ s ago"))
            see(direct, "#engine.stale", "replica 0")
        see(direct, "#state", "serving")

        first.process.kill()
        see(direct, "#notice", "cannot be reached. What you see is from")
        see(proxied, "#notice", "cannot be reached (HTTP 502)")
        with stage.serve("--no-warm-spare", calm=False):
            proxy.upstream = stage.server
            see(proxied, "#engine:not(.stale)", f"pid {stage.server.status()['workers'][0]['pid']}")
            assert proxied.locator("#notice").is_hidden()
            proxied.close()


def test_one_replica_that_is_down_shows_and_so_does_a_drain(stage, visit):
    with stage.serve("--data-parallel-size", 2, "--tensor-parallel-size", 2, calm=False):
        page, status = visit(f"{stage.server.url}/status"), stage.server.status()
        assert len(status["workers"]) == len(status["spares"]) == 4
        for one in status["workers"] + status["spares"]:
            see(
                page,
                f"#tree li li li:nth-child({one['replica'] + 1}) li li",
                f"rank {one['rank']} · pid {one['pid']}",
            )
        with stopped(status["spares"][-1]["pid"]):
            os.kill(status["workers"][-1]["pid"], signal.SIGKILL)
            see(page, "#state", "degraded")
            see(page, ".node", re.compile("replica 1.*recovering.*epoch 2"))
            see(page, ".node", re.compile("replica 0.*serving.*epoch 1"))
        see(page, "#state", "serving")

        with stage.steps(0), open_stream(stage.server):
            stage.server.process.terminate()
            see(page, "#state", "draining")


def test_the_manual_sends_its_examples_with_the_key(server, visit):
    page = visit(f"{server.url}/llm/docs")
    page.locator("summary", has_text="GET /v1/models The served").click()
    page.get_by_role("button", name="Send").click()
    see(page, "pre", "401 Unauthorized")
    page.get_by_label("API key").fill(KEY)
    page.get_by_role("button", name="Send").click()
    see(page, "pre", json.dumps(MARKUP))
    assert page.locator("img, u").count() == 0

    page.locator("summary", has_text="POST /tokenize").click()
    page.get_by_role("button", name="Send").first.click()
    see(page, "pre", re.compile('^200 OK.*"tokens"', re.DOTALL))
    page.get_by_role("link", name="Status").first.click()
    see(page, "#state", "locked")
