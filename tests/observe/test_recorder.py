from ninelives.core.incidents import Incidents
from ninelives.observe.metrics import Metrics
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
