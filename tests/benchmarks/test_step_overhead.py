from benchmarks import step_overhead


def test_every_step_that_is_timed_is_replayed_and_gives_each_row_a_token():
    """`measure` raises otherwise, and so does any kernel that is launched outside a graph."""
    figures = step_overhead.measure(["1x16", "19x40"], rounds=2, vocab_size=300)
    assert {workload: list(some) for workload, some in figures.items()} == {
        "1x16": ["plain", "penalties"],
        "19x40": ["plain", "penalties"],
    }
