import signal

from ninelives.gpu import oom


def test_a_kill_that_a_process_has_outlived_does_not_explain_its_own(monkeypatch):
    now, kills = 0.0, 5
    monkeypatch.setattr(oom, "monotonic", lambda: now)
    monkeypatch.setattr(oom, "count_kills", lambda: kills)
    watch, kills = oom.OomWatcher(), 6
    assert (watch.explains(-signal.SIGKILL), watch.explains(-signal.SIGTERM)) == (True, False)
    now += oom.RECOUNT_S
    for _ in range(2):  # what it said before the kill may be read after it
        watch.note_alive()
        assert watch.explains(-signal.SIGKILL)
    now += oom.RECOUNT_S
    watch.note_alive()
    assert not watch.explains(-signal.SIGKILL)
    kills += 1
    assert watch.explains(-signal.SIGKILL)
