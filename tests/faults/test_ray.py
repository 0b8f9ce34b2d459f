"""The ranks run on a real Ray cluster, and its nodes are lost under open streams."""

import asyncio
import ipaddress
import shutil
import socket
import sys

import psutil
import pytest

import ninelives
from ninelives.cluster import cluster as transport
from ninelives.cluster.launcher import open_launcher
from ninelives.config.settings import EngineSettings
from tests.faults.harness import (
    HARNESS,
    Streams,
    calm_answers,
    changes,
    eight_calls,
    harness_engine,
    is_gone,
    kill,
    serving,
    status_of,
)
from tests.faults.ray_cluster import QUIET, ray_cluster
from tests.support.engines import open_engine, until
from tests.support.media import noise
from tests.support.servers import run_server
from tests.support.tiny import write_tiny
from tests.support.tiny_vision import write_tiny_vision
from tests.support.vision_oracle import VisionOracle

pytestmark = pytest.mark.ray

CALLS = eight_calls()
ON_RAY = {"distributed_executor_backend": "ray"}


@pytest.fixture(scope="module")
def shared_cluster():
    with ray_cluster() as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster, monkeypatch):
    """A head, and two nodes with room for one rank each."""
    while len(shared_cluster.nodes) < 3:
        shared_cluster.add_node()
    for name, value in shared_cluster.environment.items():
        monkeypatch.setenv(name, value)
    return shared_cluster


def running(processes, word):
    return [one for one in processes if not is_gone(one) and word in " ".join(one.cmdline())]


async def test_a_lost_node_and_a_lost_driver_cost_no_token_and_nothing_outlives_the_host(tiny, cluster):
    async with harness_engine(tiny, warm_spare=False) as local, serving(local) as (url, _):
        right = await Streams(url, CALLS).answers()
    flags = ("--pace", 0.01, "--distributed-executor-backend", "ray")
    with run_server(tiny, *flags, calm=False, command=HARNESS) as server:
        assert await calm_answers(server, CALLS) == right
        server.wait_for(lambda: [spare for spare in server.status()["spares"] if spare["pid"]])
        host, before = psutil.Process(server.process.pid), server.status()
        (driver,) = host.children()
        assert not any("_raylet" in library.path for library in host.memory_maps())
        for process in (host, driver, *cluster.processes()):
            for connection in process.net_connections():
                for end in filter(None, (connection.laddr, connection.raddr)):
                    assert ipaddress.ip_address(end.ip.removeprefix("::ffff:")).is_loopback, process.cmdline()

        streams = await Streams(server.url, CALLS).grow()
        cluster.remove_node(before["workers"][0]["node"])
        assert await streams.answers() == right
        after = server.status()
        assert changes(before, after)["requests_resumed"] == 9
        assert after["workers"][0]["node"] in cluster.nodes

        streams = await Streams(server.url, CALLS).grow()
        kill(driver.pid)
        assert await streams.answers() == right
        assert changes(after, server.status())["requests_resumed"] == 9

        family = host.children() + running(cluster.processes(), "ninelives.chaos.live.worker")
        assert len(family) >= 2
        server.process.kill()
        await until(lambda: all(map(is_gone, family)))


async def test_a_picture_reaches_ranks_on_two_nodes(tmp_path, cluster):
    folder, content = write_tiny_vision(tmp_path, "qwen3_vl"), [{"type": "image", "image": noise(56, 32)}]
    messages = [{"role": "user", "content": content}]
    async with harness_engine(folder, tensor_parallel_size=2, warm_spare=False, **ON_RAY) as engine:
        result = await engine.chat(messages, max_tokens=1, logprobs=0)
    (first,), (_, rows) = result.logprobs, VisionOracle(folder).chat(messages)
    assert first.logprob == pytest.approx(float(rows[-1, first.token_id]), abs=2e-3)


async def test_two_ranks_on_two_nodes_wait_for_a_new_node_when_one_is_lost(tiny, cluster):
    flags = {"tensor_parallel_size": 2, "warm_spare": False} | ON_RAY
    async with harness_engine(tiny, pace_s=0.01, **flags) as engine, serving(engine) as (url, _):
        calm, before = await Streams(url, CALLS).answers(), status_of(engine)
        first, second = (worker.node for worker in engine.status().workers)
        assert first != second
        streams = await Streams(url, CALLS).grow()
        cluster.remove_node(second)
        await until(lambda: engine.status().state == "recovering")
        third = await asyncio.to_thread(cluster.add_node)
        assert await streams.answers() == calm
        assert [worker.node for worker in engine.status().workers] == [first, third]
        assert changes(before, status_of(engine))["requests_resumed"] == 9
    assert not running(cluster.processes(), "ninelives.chaos.live.worker")


async def test_the_streams_of_a_lost_node_move_to_the_replica_on_another(tiny, cluster):
    flags = {"data_parallel_size": 2, "warm_spare": False} | ON_RAY
    async with harness_engine(tiny, pace_s=0.01, **flags) as engine, serving(engine) as (url, _):
        calm = await Streams(url, CALLS).answers()
        streams = await Streams(url, CALLS).grow()
        assert engine.status().replicas[0].running
        cluster.remove_node(engine.status().workers[0].node)
        assert await streams.answers() == calm
        assert [replica.state for replica in engine.status().replicas] == ["recovering", "serving"]


async def test_a_command_runs_beside_the_first_rank(cluster):
    async with open_launcher(EngineSettings(**ON_RAY), ["this"]) as launch:
        assert await launch.run(["json.tool", "--compact"], b'{"a": [1, 2]}') == (0, b'{"a":[1,2]}\n')


async def test_a_command_that_goes_down_with_the_driver_gets_the_drivers_reason(cluster):
    async with open_launcher(EngineSettings(**ON_RAY), ["this"]) as launch:
        running = asyncio.create_task(launch.run(["timeit", "import time; time.sleep(60)"], b""))
        await until(lambda: any(child.pid for child in launch._children.values()))
        launch._drop_driver("Ray found no place for another replica.")
        with pytest.raises(ninelives.StartupError, match="no place"):
            await running


async def test_a_failed_update_and_a_sleep_leave_the_relays_their_weights(cluster, tmp_path):
    folder, options = write_tiny(tmp_path), {"temperature": 0, "max_tokens": 8}
    async with open_engine(folder, enable_sleep_mode=True, **ON_RAY) as engine:
        old = (await engine.generate("the", **options)).token_ids
        write_tiny(folder, seed=1, num_hidden_layers=1)
        shutil.copy(write_tiny(tmp_path / "new", seed=1) / "config.json", folder)
        with pytest.raises(ninelives.RequestFailed, match="lacks the tensor"):
            await engine.update_weights(folder)
        await engine.sleep(1)
        await engine.wake_up()
        assert (await engine.generate("the", **options)).token_ids == old
        await engine.update_weights(tmp_path / "new")
        assert (await engine.generate("the", **options)).token_ids != old
        shutil.rmtree(tmp_path / "new")
        await engine.sleep(2)
        with pytest.raises(ninelives.RequestFailed, match="is missing"):
            await engine.wake_up()


async def test_a_cluster_that_is_too_small_is_refused_with_the_numbers(tiny, cluster):
    with pytest.raises(
        ninelives.StartupError, match=r"within 1 s: they need 3 CPUs, and the cluster has \d free"
    ):
        async with open_engine(tiny, data_parallel_size=3, step_timeout=1, **ON_RAY):
            pass


@pytest.mark.parametrize(("address", "words"), [("local", "would start a cluster"), (None, "No Ray cluster")])
async def test_no_cluster_is_ever_started(tiny, monkeypatch, address, words):
    others = set(psutil.Process().children(recursive=True))
    with socket.create_server(("127.0.0.1", 0)) as silent:
        for name, value in (
            QUIET | {"RAY_ADDRESS": address or f"127.0.0.1:{silent.getsockname()[1]}"}
        ).items():
            monkeypatch.setenv(name, value)
        if not address:
            monkeypatch.setattr(transport, "CONNECT_TIMEOUT_S", 5)
        with pytest.raises(ninelives.StartupError, match=words):
            async with open_engine(tiny, **ON_RAY):
                pass
    assert set(psutil.Process().children(recursive=True)) <= others


async def test_without_ray_the_error_names_the_extra(tiny, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ninelives.StartupError, match=r"install ninelives\[ray\]"):
        async with open_engine(tiny, **ON_RAY):
            pass


async def test_each_rank_sees_its_own_gpu_also_where_ray_hides_none(cluster):
    node = cluster.add_node(cpus=0, gpus="3,5", RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES="1")
    settings = EngineSettings(kernels="triton", tensor_parallel_size=2, **ON_RAY)
    try:
        async with open_launcher(settings, HARNESS) as launcher:
            ended, arguments = asyncio.Queue(), ["tests.faults.visible_gpus"]
            ranks = [launcher._spawn(transport._Command, 0, rank, arguments, b"") for rank in range(2)]
            for rank in ranks:
                rank.listen(ended.put_nowait)
            assert [(await ended.get()).code for _ in ranks] == [0, 0]
    finally:
        cluster.remove_node(node)
    assert sorted(rank.output for rank in ranks) == [b"3", b"5"]
