"""The chart, on made-up times."""

from xml.etree import ElementTree

import matplotlib

from ninelives.bench.chart import draw_chart, render_chart
from ninelives.bench.client import RequestTiming, Usage
from ninelives.bench.results import Results, ScoreBuilder, Server, compare
from ninelives.bench.target import Settings
from ninelives.bench.workloads import read_workload


def results(*labels):
    """The nth server takes n times as long as the first."""
    workload = read_workload("single:output=3")
    builders = [ScoreBuilder(workload, label) for label in labels]
    for n, builder in enumerate(builders, 1):
        builder.add([RequestTiming(0, [2 * n, 3 * n, 6 * n], Usage(16, 3))], None, seconds=6 * n, cpu_s=0)
    servers = [Server(label, "", label) for label in labels]
    return Results(
        began="2030-01-02",
        settings=Settings(1),
        servers=servers,
        workloads=[workload],
        scores=compare(builders),
    )


def test_each_panel_has_a_bar_of_each_servers_median():
    panels = draw_chart(results("a", "b")).axes
    widths = [[bar.get_width() for bar in panel.patches] for panel in panels]
    assert widths == [[0.5, 0.25], [2000, 4000], [1000, 2000]]
    assert [label.get_text() for label in panels[0].get_yticklabels()] == ["a", "b"]
    assert [text.get_text() for text in panels[2].texts] == ["1,000 to 3,000", "2,000 to 6,000"]


def test_a_label_stays_text_whatever_the_users_matplotlibrc_says():
    labels = ("$2 or $3", r"$\nonsense{$", "東京 🐈")
    with matplotlib.rc_context({"text.usetex": True, "svg.fonttype": "path"}):
        svg = render_chart(results(*labels))
    assert {*labels, ", ".join(labels)} <= set(ElementTree.fromstring(svg).itertext())
