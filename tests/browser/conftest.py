import shutil

import pytest

# It would otherwise call its makers' hosts. No name resolves, so nothing can leave the machine.
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
PATIENCE_MS = 40_000


@pytest.fixture(scope="module")
def browser():
    """It ends with the module, because Playwright keeps an event loop running in this thread."""
    from playwright.sync_api import sync_playwright  # here, so that the other suites do not load it

    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        pytest.fail("These tests need chromium on PATH; on Debian, apt-get install chromium.", pytrace=False)
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=program, args=FLAGS) as one,
    ):
        yield one


@pytest.fixture
def visit(browser):
    """Opens a page. It must call nothing outside its own folder, raise nothing, and keep to its policy."""
    calls, complaints = [], []

    def hear(message):
        if message.type in ("error", "warning") and not message.text.startswith("Failed to load resource"):
            complaints.append(message.text)

    def open_page(url):
        page = context.new_page()
        page.on("request", lambda request: calls.append((url.rpartition("/")[0] + "/", request.url)))
        page.on("pageerror", lambda error: complaints.append(error))
        page.on("console", hear)
        page.goto(url)
        return page

    with browser.new_context() as context:
        context.set_default_timeout(PATIENCE_MS)
        yield open_page
    assert calls
    assert [url for folder, url in calls if not url.startswith(folder) or "?" in url] == []
    assert complaints == []
