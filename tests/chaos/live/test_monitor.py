import asyncio

from ninelives.chaos.live import monitor
from ninelives.chaos.live.record import Fault, Options, Record, Sample


async def test_a_fault_that_ends_after_the_last_sample_is_told(monkeypatch, capsys):
    record, sampled = Record(Options(model="m")), asyncio.Event()

    async def sample(fleet, record):
        sampled.set()
        return Sample(0.0, 0, 0, None, True)

    monkeypatch.setattr(monitor, "_sample", sample)
    monitoring = asyncio.create_task(monitor.monitor(None, record))
    await sampled.wait()
    record.faults.append(Fault("server killed", 1.0, ended_s=3.0))
    monitoring.cancel()
    await asyncio.wait([monitoring])
    assert "server killed, over in 2.0 s" in capsys.readouterr().out
