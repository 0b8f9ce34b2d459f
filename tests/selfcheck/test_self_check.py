"""Real processes, with kernels that are wrong, crash, hang or refuse."""

import asyncio
import logging
import sys
from functools import partial

import anyio
import psutil
import pytest
from msgspec.structs import replace

from ninelives import StartupError
from ninelives.actors.child import child_environment, module_command
from ninelives.kernels.cpu.library import host_library
from ninelives.machine import cache_folder
from ninelives.selfcheck import driver
from ninelives.selfcheck.remote import self_check_on_cluster
from ninelives.specs.device import DeviceSpec
from tests.gpu.worker.driving import oracle_logprobs, random_tokens, worker_spec
from tests.selfcheck.planting import plant
from tests.support import engines
from tests.support.engines import until

pytestmark = pytest.mark.slow

EXTRAS = ("triton", "fla", "flashinfer")
open_engine = partial(engines.open_engine, isolated_check=True)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """No result is cached yet, but the compiled kernels are at hand."""
    host_library()
    (tmp_path / "kernels").symlink_to(cache_folder() / "kernels")
    monkeypatch.setenv("NINELIVES_CACHE_DIR", str(tmp_path))
    return tmp_path / "selfcheck"


@pytest.fixture
def runs(monkeypatch):
    """The tasks of each process that was started."""
    orders, run_tasks = [], driver.run_tasks
    monkeypatch.setattr(
        driver, "run_tasks", lambda order, wait: orders.append(order.tasks) or run_tasks(order, wait)
    )
    return orders


def running_checks():
    return [child for child in psutil.Process().children() if "ninelives.selfcheck" in child.cmdline()]


async def serve_and_compare(tiny, caplog):
    prompt = random_tokens(20)
    with caplog.at_level(logging.WARNING, "ninelives"):
        async with open_engine(tiny) as engine:
            result = await engine.generate(prompt, max_tokens=4, temperature=0, logprobs=0, ignore_eos=True)
    (rows,) = oracle_logprobs(tiny, [prompt + result.token_ids])
    assert [entry.logprob for entry in result.logprobs] == pytest.approx(
        rows[19:-1].max(1).values.tolist(), abs=1e-4
    )
    return caplog.messages


@pytest.mark.parametrize(
    ("name", "failure"),
    [
        ("wrong norm", "The cpu kernel for norm failed its check: it is off by"),
        ("crashing rope", "The cpu kernel for rope failed its check: it crashed with signal 11"),
    ],
)
async def test_after_a_wrong_or_a_crashing_kernel_the_reference_serves(
    tiny, tmp_path, monkeypatch, caplog, name, failure
):
    plant(monkeypatch, tmp_path, name)
    (line,) = await serve_and_compare(tiny, caplog)
    assert failure in line and "The slower reference kernels replace them all." in line


async def test_an_install_without_the_cuda_extra_starts_on_the_cpu(tiny, tmp_path, monkeypatch, caplog):
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({EXTRAS}))")
    monkeypatch.syspath_prepend(tmp_path)
    for name in EXTRAS:
        monkeypatch.setitem(sys.modules, name, None)
    async with open_engine(tiny) as engine:
        result = await engine.generate([5, 6], max_tokens=2, ignore_eos=True)
    assert len(result.token_ids) == 2
    assert not [line for line in caplog.messages if "replace" in line]


async def test_a_backend_that_refuses_is_replaced_whole(tiny, tmp_path, monkeypatch, caplog):
    plant(monkeypatch, tmp_path, "refusing backend")
    (line,) = await serve_and_compare(tiny, caplog)
    assert (
        "The reference kernels replace the cpu kernels, which cannot run: this CPU lacks a feature." in line
    )


async def test_a_full_device_is_no_reason_to_serve_on_another(tiny, tmp_path, monkeypatch):
    plant(monkeypatch, tmp_path, "full device")
    with pytest.raises(StartupError, match="too little memory for the self-check"):
        await driver.self_check(worker_spec(tiny), 1)


async def test_a_named_backend_is_refused_and_believed_again_once_mended(tiny, tmp_path, monkeypatch, runs):
    spec = worker_spec(tiny, device=DeviceSpec(is_named=True))
    plant(monkeypatch, tmp_path, "raising sampler")
    with pytest.raises(
        StartupError, match=r"sampling failed its check: ZeroDivisionError.*use --kernels auto"
    ):
        async with open_engine(tiny, kernels="cpu"):
            pass
    plant(monkeypatch, tmp_path)
    assert (await driver.self_check(spec, 1)).device == spec.device
    assert len(runs) == 2


async def test_a_pass_is_kept_for_its_shapes_and_checked_again_if_damaged(tiny, cache, runs):
    spec = worker_spec(tiny)
    await driver.self_check(spec, 1)
    await driver.self_check(replace(spec, folder="elsewhere", num_pages=7, max_step_tokens=9), 1)
    assert len(runs) == 1
    (file,) = cache.iterdir()
    file.write_bytes(file.read_bytes()[:-1])
    for _ in range(2):
        await driver.self_check(spec, 1)
    assert len(runs) == 2


async def test_a_cluster_s_node_sends_back_its_verdict_or_its_refusal(tiny, tmp_path, monkeypatch):
    async def run(arguments, data):
        ended = await anyio.run_process(module_command(*arguments), input=data, env=child_environment())
        return ended.returncode, ended.stdout

    spec = worker_spec(tiny, device=DeviceSpec(is_named=True))
    assert await self_check_on_cluster(run, replace(spec, kernels="reference")) == driver.Outcome(
        "reference", spec.device, []
    )
    plant(monkeypatch, tmp_path, "refusing backend")
    with pytest.raises(StartupError, match="The cpu kernels cannot run: this CPU lacks a feature"):
        await self_check_on_cluster(run, spec)


def test_a_pass_holds_for_one_code_machine_and_shape(tiny, tmp_path, monkeypatch):
    def key(**changes):
        spec = worker_spec(tiny, **changes)
        return driver.ResultCache(spec).kernels_key(spec)

    keys = [key(), key(dtype="bfloat16"), key(page_size=8), key(ranks=2), key(kernels="triton")]
    monkeypatch.setenv("NUMBA_CPU_NAME", "haswell")
    keys.append(key())
    (tmp_path / "selfcheck").mkdir()
    monkeypatch.setattr("ninelives.selfcheck.cache._PACKAGE", tmp_path)
    for source in ("a = 1", "a = 2"):
        (tmp_path / "selfcheck" / "checks.py").write_text(source)
        keys.append(key())
    assert len(set(keys)) == len(keys)


async def test_a_kernel_that_hangs_is_replaced(tiny, tmp_path, monkeypatch):
    plant(monkeypatch, tmp_path, "hanging attention")
    monkeypatch.setattr(
        driver._SelfCheck,
        "_timeout_s",
        lambda self, task: 0.5 if task == "attention" else 300,
    )
    outcome = await driver.self_check(worker_spec(tiny), 1)
    assert outcome.kernels == "reference"
    assert "did not finish within 0.5 s" in outcome.notices[0]
    assert not running_checks()


async def test_a_shortage_of_memory_is_no_kernel_s_fault(tiny, tmp_path, monkeypatch):
    plant(monkeypatch, tmp_path, "starving matmul")
    with pytest.raises(StartupError, match="too little memory for the self-check"):
        await driver.self_check(worker_spec(tiny), 1)


async def test_a_start_that_is_cancelled_leaves_no_process(tiny, tmp_path, monkeypatch):
    async def start():
        async with open_engine(tiny):
            pass

    plant(monkeypatch, tmp_path, "hanging attention")
    starting = asyncio.create_task(start())
    await until(running_checks)
    starting.cancel()
    await asyncio.wait([starting])
    assert starting.cancelled()
    assert not running_checks()


async def test_without_a_gpu_a_named_cuda_backend_is_refused(tiny, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(StartupError, match=r"The triton kernels cannot run: torch .*use --kernels cpu"):
        async with open_engine(tiny, kernels="triton"):
            pass


async def test_a_gpu_that_cannot_be_opened_is_not_left_for_the_cpu_under_auto(tiny, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    spec = worker_spec(tiny, "triton")
    assert not spec.device.is_named
    with pytest.raises(StartupError, match=r"The triton kernels cannot run: .*use --kernels cpu"):
        await driver.self_check(spec, 1)


async def test_what_python_prints_as_it_starts_is_not_taken_for_an_answer(tiny, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print('Welcome', flush=True)")
    environment = child_environment()
    environment["PYTHONPATH"] = f"{tmp_path}:{environment.get('PYTHONPATH', '')}"
    monkeypatch.setattr("ninelives.selfcheck.process.child_environment", lambda: environment)
    outcome = await driver.self_check(worker_spec(tiny), 1)
    assert (outcome.kernels, outcome.notices) == ("cpu", [])
