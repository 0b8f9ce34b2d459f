"""The profiling step, and what start-up makes of it, with the CPU's tensors counted in place of a GPU's."""

import weakref
from functools import partial
from pathlib import Path

import pytest
from msgspec.structs import replace
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ninelives import StartupError, startup
from ninelives.config.backend import expected_memory
from ninelives.config.files import read_model
from ninelives.config.memory import GIB
from ninelives.config.operations import provider
from ninelives.config.pools import CONTEXT_BYTES
from ninelives.config.resolve import resolve
from ninelives.config.settings import EngineSettings
from ninelives.gpu.worker import setup
from ninelives.gpu.worker.startup import canary
from ninelives.gpu.worker.step import Stepper
from ninelives.gpu.worker.warm_up import warm_up
from ninelives.kernels import cuda
from ninelives.kernels.batch import BatchShape
from ninelives.selfcheck import driver, tasks
from ninelives.selfcheck.profile import ProfileRun
from ninelives.specs.device import DeviceSpec
from ninelives.specs.speculation import Speculation
from tests.gpu.worker.driving import load, worker_spec
from tests.support.tiny import write_tiny
from tests.support.tiny_pooling import write_encoder


class Counting(TorchDispatchMode):
    """A meter of the storages that torch's operations have returned, and that still live."""

    def __init__(self):
        super().__init__()
        self.sizes, self.peak = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for storage in (
            one.untyped_storage() for one in tree_leaves(result) if hasattr(one, "untyped_storage")
        ):
            self.sizes[storage] = storage.nbytes()
        self.peak = max(self.peak, self.held_bytes())
        return result

    def restart(self):
        self.peak = 0

    def held_bytes(self):
        return sum(self.sizes.values())

    def peak_bytes(self):
        return self.peak


def reserved(folder, **changes):
    changes = {"max_step_tokens": 16, "max_length": 32, "device": DeviceSpec(max_rows=2)} | changes
    with Counting() as meter:
        return ProfileRun(worker_spec(folder, "reference", **changes), meter, GIB).reserved_bytes()


def test_the_reserve_follows_the_step_and_not_the_depth_or_the_pools(tiny, tmp_path):
    base = reserved(tiny)
    assert reserved(tiny, max_step_tokens=64) > base
    assert reserved(tiny, num_pages=3) == base
    # A layer has 160 KiB of weights, which are loaded once and counted for each.
    assert reserved(write_tiny(tmp_path, num_hidden_layers=6)) == pytest.approx(base, abs=16 << 10)


@pytest.mark.parametrize("method", ["mtp", "ngram"])
def test_the_steps_are_full_of_drafts_and_logprobs(tmp_path, monkeypatch, method):
    steps, launch, score_prompts = [], Stepper.launch, Stepper.score_prompts

    def noted(self, batch, make_masks):
        steps.append((batch.shape, set(batch.host.logprobs.tolist())))
        return launch(self, batch, make_masks)

    monkeypatch.setattr(Stepper, "launch", noted)
    monkeypatch.setattr(
        Stepper, "score_prompts", lambda *given: steps.append(given[3]) or score_prompts(*given)
    )
    speculation, device = Speculation(method=method, drafts=2), DeviceSpec(max_rows=3, max_logprobs=7)
    reserved(write_tiny(tmp_path, "qwen3_5"), speculation=speculation, device=device)
    _, verifying, prefilling, prompt_scores = steps
    assert verifying == (BatchShape(rows=3, tokens=9, picks=9, longest=3, drafts=2, is_decode=True), {7})
    assert prefilling == (BatchShape(rows=3, tokens=16, picks=3, longest=14, drafts=0, is_decode=False), {7})
    assert [score.logprobs for score in prompt_scores] == [7] * 13


@pytest.fixture
def start(tiny, tmp_path, monkeypatch):
    """Start-up on a GPU of 80 GiB whose self-checks give scripted answers."""
    monkeypatch.setenv("NINELIVES_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr("ninelives.config.backend.choose_kernels", lambda settings: settings.kernels)
    spec = replace(read_model(tiny)[0], max_length=2**22, head_dim=64, rotary_dim=64, stored_dtype="bfloat16")

    async def start(fails=lambda task, spec: False, free=79 * GIB, is_named=False, **flags):
        async def run_tasks(order, timeout_s):
            start.orders.append(order.tasks)
            answers, values = [], {tasks.MEMORY: [free, 80 * GIB], tasks.PROFILE: [5 * GIB]}
            for task in order.tasks:
                if fails(task, order.spec):
                    return [*answers, tasks.Answer(problem="it crashed")]
                answers.append(tasks.Answer(values.get(task, [])))
            return answers

        monkeypatch.setattr(driver, "run_tasks", run_tasks)
        settings = EngineSettings(
            **({"kernels": "flashinfer", "max_num_seqs": 64, "tuning_time_limit": 0} | flags)
        )
        draft = resolve("m", Path(), spec, settings, expected_memory(settings))
        draft = replace(
            draft, worker=replace(draft.worker, device=replace(draft.worker.device, is_named=is_named))
        )
        return await startup._run_self_check(draft, partial(resolve, "m", Path(), spec), None)

    start.orders = []
    return start


@pytest.mark.parametrize(
    ("changes", "planned"),
    [({}, 67), ({"gpu_memory_utilization": 0.5}, 35), ({"free": 30 * GIB}, 25)],
    ids=str,
)
async def test_the_pools_take_what_the_profile_leaves(start, changes, planned):
    with_standby = (await start(**changes)).worker.device.planned_bytes
    assert with_standby == pytest.approx((planned - 5) * GIB - CONTEXT_BYTES, abs=1 << 20)
    worker = (await start(**changes, warm_spare=False)).worker
    assert worker.device.planned_bytes == pytest.approx(planned * GIB, abs=1 << 20)
    assert worker.num_pages * 16 * worker.model.kv_bytes_per_token("bfloat16") > (planned - 0.01) * GIB


async def test_a_second_start_only_reads_the_gpu_s_memory(start):
    first, second = await start(), await start()
    assert first.worker == second.worker
    assert {"attention", 64, 1, tasks.PROFILE} < set(start.orders[0])
    assert start.orders[1] == [tasks.START, tasks.OPEN, tasks.MEMORY]


async def test_flashinfer_is_a_default_that_must_pass_only_where_it_is_named(start):
    def fails(task, spec):
        return task == "attention" and provider(spec, task) == "flashinfer"

    worker = (await start(fails)).worker
    assert (worker.kernels, provider(worker, "attention")) == ("flashinfer", "triton")
    with pytest.raises(StartupError, match=r"flashinfer kernel for attention .*use --kernels auto"):
        await start(fails, is_named=True)


@pytest.mark.parametrize("operation", ["attention", "norm", tasks.ROWS])
async def test_nothing_replaces_a_kernel_of_triton(start, operation):
    with pytest.raises(StartupError, match=rf"The triton kernel for {operation} failed .*use --kernels cpu"):
        await start(lambda task, spec: task == operation)


async def test_a_graph_that_fails_is_left_out_and_a_second_ends_them_all(start):
    assert (await start(lambda task, spec: task == 8)).worker.device.graph_sizes[:4] == (1, 2, 4, 16)
    assert (await start(lambda task, spec: task in (8, 2), block_size=32)).worker.device.graph_sizes == ()
    with pytest.raises(StartupError, match=r"The graph of 8 tokens .*use --enforce-eager"):
        await start(lambda task, spec: task == 8, is_named=True)


async def test_a_gpu_that_cannot_be_opened_is_refused_with_the_way_out(start):
    with pytest.raises(StartupError, match=r"The triton kernels cannot run: .*use --kernels cpu"):
        await start(lambda task, spec: task == tasks.OPEN)


@pytest.mark.parametrize("failing", [tasks.CHECKSUMS, tasks.OUTLIVING])
async def test_a_gpu_whose_memory_cannot_outlive_a_worker_reloads_and_has_no_standby(start, caplog, failing):
    device = (await start(lambda task, spec: task == failing)).worker.device
    assert not device.outlives and device.planned_bytes == pytest.approx(67 * GIB, abs=1 << 20)
    assert sum("Memory cannot outlive a worker here: it crashed." in line for line in caplog.messages) == 1


def test_a_new_worker_waits_for_the_memory_of_the_dead_one(tiny, monkeypatch):
    spec, free = worker_spec(tiny, device=DeviceSpec(planned_bytes=60 * GIB)), [79 * GIB, 7 * GIB, 0]
    monkeypatch.setattr(cuda, "free_and_total", lambda index: (free.pop() if free else GIB, 80 * GIB))
    assert setup._await_gpu(spec) == 79 * GIB
    monkeypatch.setattr(setup, "MEMORY_WAIT_S", 0)
    with pytest.raises(StartupError, match=r"has 1\.0 GiB free.*take 60\.0 GiB"):
        setup._await_gpu(spec)


def test_a_gpu_s_warm_up_fits_a_small_pool_and_changes_no_answer(tmp_path):
    spec = worker_spec(write_tiny(tmp_path, "qwen3_5"), "reference", num_pages=2, num_slots=1)
    runner = load(spec)
    cold = canary(runner)
    warm_up(runner)
    assert canary(runner) == cold


def test_an_encoders_profile_grows_with_its_step(tmp_path):
    folder = write_encoder(tmp_path)
    assert reserved(folder, max_step_tokens=2048) > reserved(folder, max_step_tokens=128) + 1920 * 3 * 72 * 4
