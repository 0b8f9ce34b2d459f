from dataclasses import replace

from ninelives import DeltaRecord, RequestRecord
from ninelives.chaos.sim.scenario import deploy
from ninelives.config.settings import EngineSettings
from ninelives.core.incidents import Incidents
from ninelives.lifecycle.replay import replay
from ninelives.lifecycle.supervisor import RequestSupervisor
from ninelives.observe.metrics import Metrics
from ninelives.observe.recorder import Recorder
from tests.lifecycle.test_delivery import TOKENIZER, VALID
from tests.support.engines import open_engine


async def test_a_bug_in_the_metrics_costs_no_request(tiny, monkeypatch, caplog):
    monkeypatch.setattr(Metrics, "record_progress", lambda self, progress: 1 / 0)
    async with open_engine(tiny) as engine:
        result = await engine.generate("Once", max_tokens=5, ignore_eos=True)
    assert len(result.token_ids) == 5
    assert "ZeroDivisionError" in caplog.text


def test_an_incident_counts_every_request_and_names_only_the_first():
    incidents = Incidents(replica=0, clock=float)
    incidents.add("worker killed", "", [*range(9000)])
    ((_, unclosed),) = incidents.open
    for incident in (unclosed, *incidents.close(recovered=True)):
        assert (incident.requests, incident.requests_touched) == ([*range(256)], 9000)


def test_a_resumed_call_is_traced_though_its_record_had_finished_a_choice():
    valids = [replace(VALID, max_tokens=1, sample=sample, samples=3) for sample in range(3)]
    record = RequestRecord(fingerprint="", seeds=(1, 2, 3), deltas=(DeltaRecord(0, (97,), is_last=True),))
    supervisor = RequestSupervisor(TOKENIZER, 9, float)
    requests, _ = supervisor.spawn(valids, replayed=replay(record, valids, TOKENIZER, 256))
    recorder, traces = Recorder(Metrics(deploy(EngineSettings()))), []
    recorder.trace = traces.append
    for message in supervisor.stop(requests):
        recorder.handle(message)
    assert [[ended.arrived.sample for ended in choices] for choices in traces] == [[1, 2]]
