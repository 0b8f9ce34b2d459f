"""The loader's limits, its cache and its charges, and what a fault of the sandbox costs."""

import asyncio
import signal
import subprocess
import sys
from contextlib import aclosing, suppress
from pathlib import Path

import psutil
import pytest

from ninelives.actors import sandbox as sandboxing
from ninelives.actors.memory import MIB, MemoryBudget
from ninelives.errors import EngineBusy, EngineFailed, InvalidRequest, OverBudget, TooLarge
from ninelives.lifecycle.media import CALL_LIMIT_S
from ninelives.media import loader as loading
from ninelives.media import videos
from ninelives.media.items import MediaSource
from tests.manual.pages import table
from tests.support.engines import until
from tests.support.media import FIELD, load, media_loader, media_spec, new_charge, noise, saved

FILES = [saved(noise(512, 512, seed), "BMP") for seed in range(4)]
HELD = 512 * 512 * 3 + 1024

# The real sandbox, but for files that name a fault.
FAULTY = """
import os, signal, socket, sys, time
from ninelives.actors.forks import serve_forks
from ninelives.media import sandbox

def prepare(setup):
    decoder = sandbox._prepare(setup)
    process = decoder._process
    def faulty(task, data):
        while data == b"spin":
            pass
        if data == b"hang":
            time.sleep(600)
        if data == b"crash":
            os.kill(os.getpid(), signal.SIGSEGV)
        if data == b"grow":
            bytearray(task.memory_bytes + (64 << 20))
        if data == b"open":
            open(__file__)
        if data == b"socket":
            socket.socket()
        assert sys.modules["torch"] is None
        return process(task, data)
    decoder._process = faulty
    return decoder

serve_forks(prepare)
"""


def sandboxes():
    found = []
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            found += [child] if "faulty_sandbox" in child.cmdline() else []
    return found


@pytest.fixture
async def loader(tmp_path, monkeypatch):
    (tmp_path / "faulty_sandbox.py").write_text(FAULTY)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(loading, "SANDBOX_MODULE", "faulty_sandbox")
    monkeypatch.setattr(loading, "thread_count", lambda: 2)
    async with aclosing(media_loader(tmp_path, mm_processor_cache_gb=3.5 * HELD / 2**30)) as loader:
        yield loader
    assert not sandboxes()


def test_counts_and_kinds_are_checked_with_nothing_started(tmp_path):
    def check(kinds, *family, **settings):
        sources = [MediaSource(kind, f"part {at}", None) for at, kind in enumerate(kinds.split())]
        media_loader(tmp_path, *family, **settings).check_counts(sources)

    check("image video image", limit_mm_per_prompt={"image": 2, "video": {"count": 1}})
    check("", "text")
    with pytest.raises(TooLarge, match=r"part 2 .* has 3, and the limit is 1; .* --limit-mm-per-prompt"):
        check("image video image image", limit_mm_per_prompt={"image": 1})
    with pytest.raises(InvalidRequest, match=r"part 1 is a video, .* takes only text and images"):
        check("image video", "gemma4")
    with pytest.raises(InvalidRequest, match=r"part 0 is an image, .* takes only text\.") as caught:
        check("image", "text")
    assert caught.value.param == "part 0"


def test_the_host_loads_no_decoder():
    code = "import sys, ninelives.media.loader, ninelives.media.fetching; print(*sys.modules)"
    root = Path(__file__).parents[2]
    modules = subprocess.run([sys.executable, "-c", code], cwd=root, capture_output=True, check=True).stdout
    assert not {b"PIL", b"av", b"torch"} & set(modules.split())


async def test_the_cache_is_apart_by_tenant_and_salt_and_gives_way_to_any_request(loader):
    budget = MemoryBudget(16 * MIB)
    ann, bob = new_charge(budget, "ann"), new_charge(budget, "bob")
    assert not sandboxes()
    first, same = await asyncio.gather(*(load(loader, FILES[0], charge=ann) for _ in range(2)))
    assert same is first is await load(loader, FILES[0], charge=ann)
    assert (ann.size_bytes, budget.used_bytes) == (3 * HELD, 4 * HELD)
    for other in (
        await load(loader, FILES[0], charge=bob),
        await load(loader, FILES[0], charge=ann, salt="s"),
    ):
        assert other == first
        assert other is not first
    with pytest.raises(TooLarge, match="takes 256 tokens"):
        await load(loader, FILES[0], charge=ann, max_tokens=255)
    assert await load(loader, FILES[1], charge=bob) != first
    assert await load(loader, FILES[0], charge=ann) is first  # bob's first was the least recently used
    assert loader._cache.size_bytes == 3 * HELD + 4

    ann.resize(0)
    bob.resize(12 * MIB)
    new_charge(budget, "cy").grow(4 * MIB - HELD)
    assert (loader._cache.size_bytes, budget.refusals, bob.account.error) == (HELD, 0, None)
    await load(loader, FILES[2], charge=ann)
    assert (loader._cache.size_bytes, budget.used_bytes, budget.refusals) == (0, 16 * MIB, 0)

    with pytest.raises(OverBudget):
        await load(loader, FILES[3], charge=(poor := new_charge(MemoryBudget(HELD))))
    assert poor.account.budget.used_bytes == 0
    await load(loader, FILES[3], charge=(last := new_charge()))
    await loader.aclose()
    assert last.account.budget.used_bytes == HELD


@pytest.mark.slow
async def test_a_decoders_fault_costs_one_request(loader, monkeypatch):
    wanted = await load(loader, FILES[0])
    (sandbox,) = sandboxes()
    for fault in (b"crash", b"open", b"socket"):
        with pytest.raises(InvalidRequest, match="crashed its decoder") as caught:
            await load(loader, fault)
        assert caught.value.param == FIELD
    with pytest.raises(TooLarge, match=r"needs more than \d+ MiB to decode"):
        await load(loader, b"grow")
    with monkeypatch.context() as patch:
        patch.setitem(loading.CPU_LIMIT_S, "image", 0.1)
        for fault, patience in ((b"spin", 6000), (b"hang", 2)):
            patch.setattr(loading, "WALL_CLOCK_FACTOR", patience)
            with pytest.raises(InvalidRequest, match=r"takes more than 0\.1 s to decode"):
                await load(loader, fault)
    assert await load(loader, FILES[0], salt="a") == wanted
    await until(lambda: not sandbox.children())
    assert sandboxes() == [sandbox]
    sandbox.send_signal(signal.SIGKILL)
    assert await load(loader, FILES[0], salt="b") == wanted


async def test_a_frozen_sandbox_is_replaced_and_the_kernel_would_end_a_fork_first(loader, monkeypatch):
    monkeypatch.setattr(loading, "START_TIMEOUT_S", 600)
    monkeypatch.setattr(sandboxing, "FORK_TIMEOUT_S", 1, raising=False)
    wanted = await load(loader, FILES[0])
    (frozen,) = sandboxes()
    frozen.suspend()
    assert await asyncio.wait_for(load(loader, FILES[0], salt="a"), 60) == wanted
    hung, (sandbox,) = asyncio.create_task(load(loader, b"hang")), sandboxes()

    def is_first_to_go():
        with suppress(OSError):
            return any(
                Path(f"/proc/{one.pid}/oom_score_adj").read_text() == "1000\n" for one in sandbox.children()
            )

    await until(is_first_to_go)
    hung.cancel()


async def test_one_tenants_slow_files_hold_up_no_other_and_leave_with_their_callers(loader, monkeypatch):
    monkeypatch.setattr(loading, "MAX_WAITING", 3)
    await load(loader, FILES[0])
    (sandbox,) = sandboxes()

    def hang(kind, tenant):
        return asyncio.create_task(load(loader, b"hang", kind, new_charge(tenant=tenant)))

    slow = [hang("video", "bob"), hang("video", "cy"), *(hang("image", "bob") for _ in range(4))]
    with pytest.raises(EngineBusy, match="3 images are waiting to be decoded"):
        await slow.pop()
    await until(lambda: len(sandbox.children()) == 3)
    await load(loader, FILES[1], charge=new_charge(tenant="ann"))
    assert not any(one.done() for one in slow)
    for one in slow[1:]:
        one.cancel()
    await until(lambda: len(sandbox.children()) == 1)
    await loader.aclose()
    with pytest.raises(EngineFailed):
        await slow[0]


def test_the_manual_states_the_limits_of_the_code(tmp_path):
    spec, _ = media_spec(tmp_path)
    stated = [int(row[1].split()[0].replace(",", "")) for row in table("docs/media.md", "Limits")]
    assert stated == [
        *(limits.file_bytes >> 20 for limits in spec.limits.values()),
        spec.processing.max_source_pixels,
        videos.MAX_FRAMES,
        videos.MAX_TOTAL_PIXELS,
        *loading.CPU_LIMIT_S.values(),
        loading.MAX_WAITING,
        *loading.QUEUE_TIMEOUT_S.values(),
        *CALL_LIMIT_S.values(),
    ]


def test_a_file_that_waits_or_hangs_gets_its_own_error_before_its_call_runs_out_of_time():
    for kind, wait_s in loading.QUEUE_TIMEOUT_S.items():
        assert wait_s + loading.WALL_CLOCK_FACTOR * loading.CPU_LIMIT_S[kind] < CALL_LIMIT_S["decode"]
