"""A run as one self-contained page. It has no script, and fetches nothing."""

from collections import Counter
from collections.abc import Iterable, Sequence
from html import escape
from statistics import median

from ninelives.chaos.live.charts import COLOURS, category, render_timeline
from ninelives.chaos.live.record import Fault, Options, Record
from ninelives.chaos.live.summary import other_counts
from ninelives.chaos.live.verdict import Check

STYLE = """
:root { color-scheme: light dark; --ink: #1c2330; --soft: #5d6778; --rule: #e1e5ec; --page: #f7f8fa;
  --panel: #fff; --good: #13794a; --bad: #c22a2a }
@media (prefers-color-scheme: dark) { :root { --ink: #e6e9ef; --soft: #9aa4b5; --rule: #303846;
  --page: #12161d; --panel: #1a202a; --good: #4cc38a; --bad: #ff7b72 } }
body { margin: 0 auto; padding: 32px 20px; max-width: 1120px; background: var(--page); color: var(--ink);
  font: 15px/1.5 system-ui, sans-serif; overflow-wrap: anywhere }
h1 { margin: 0; font-size: 28px } h2 { margin: 0 0 8px; font-size: 17px }
p { margin: 4px 0; color: var(--soft) }
section, .figures div { background: var(--panel); border: 1px solid var(--rule); border-radius: 8px }
section { margin-top: 16px; padding: 16px 20px; overflow-x: auto }
.figures { display: grid; grid-template-columns: repeat(auto-fit, minmax(150px, 1fr)); gap: 12px;
  margin-top: 20px; color: var(--soft) }
.figures div { padding: 12px 16px } .figures b { display: block; font-size: 26px; color: var(--ink) }
.good { color: var(--good) } .bad { color: var(--bad) }
table { width: 100%; border-collapse: collapse; font-variant-numeric: tabular-nums; overflow-wrap: normal }
th, td { padding: 5px 16px 5px 0; text-align: left; vertical-align: top }
th { color: var(--soft); font-weight: 500 } td { border-top: 1px solid var(--rule) }
code { display: block; font-size: 13px; color: var(--bad) } summary { cursor: pointer; font-weight: 600 }
i { display: inline-block; width: 10px; height: 10px; margin-right: 6px; border-radius: 2px }
.legend span { margin-right: 18px; white-space: nowrap }
svg { width: 100%; height: auto; min-width: 720px } svg text { fill: var(--soft) !important }
"""


def render(record: Record, checks: Sequence[Check]) -> str:
    options = record.options
    setting = (
        f"{options.model} · {record.elapsed_s:.0f} s · {options.clients} clients · "
        f"{options.replicas} \N{MULTIPLICATION SIGN} {options.ranks} ranks · "
        f"{options.pages} KV pages · step timeout {options.step_timeout_s:g} s · seed {options.seed}"
        + (f" · {options.servers} servers behind a router" if options.servers else "")
        + (f" · drafts {options.speculative_config}" if options.speculative_config else "")
    )
    legend = "".join(f"<span>{_name(name)}</span>" for name in COLOURS)
    counts = [(escape(name), f"{count:,}") for name, count in other_counts(record).items()]
    return f"""{_head(checks, setting)}<div class="figures">{_figures(record)}</div>
<section><h2>Timeline</h2><p class="legend">{legend}</p>
<div role="img" aria-label="Throughput, faults, pauses and memory over time">{render_timeline(record)}</div>
<p>A band runs from a fault, or the sending of a request that causes one, to the end of its recovery. A pause
is what a client saw: it includes the watchdog's deadline, the solo replays of suspects and any wait for
pages. One that spans several faults is split among them; the longest lasted {record.longest_pause_s:.1f} s.
The baseline run began with an empty cache, and made {record.baseline_tokens_per_s:,.0f} tokens a second.</p>
</section>
<section><h2>Checks</h2>{_checks(checks)}</section>
<section><h2>Also seen</h2>{_table(("What", "How many"), counts)}</section>
<section><h2>Faults by kind</h2>{_kinds(record.faults)}</section>
<section><details><summary>Every fault</summary>{_faults(record.faults)}</details></section>
</body></html>
"""


def render_hostile(options: Options, checks: Sequence[Check]) -> str:
    setting = f"{options.model} · hostile clients · a budget of {options.budget_mib} MiB"
    return f"{_head(checks, setting)}<section><h2>Cases</h2>{_checks(checks)}</section>\n</body></html>\n"


def _head(checks: Sequence[Check], setting: str) -> str:
    failed = sum(not check.holds for check in checks)
    verdict = f"{failed} of {len(checks)} checks failed" if failed else "Every check passed"
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width,initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>ninelives chaos live: {verdict}</title><style>{STYLE}</style></head><body>
<p>ninelives chaos live</p><h1 class="{"bad" if failed else "good"}">{verdict}</h1><p>{escape(setting)}</p>
"""


def _figures(record: Record) -> str:
    figures = {
        "worker faults": record.worker_faults,
        "calls finished": record.traffic["calls finished"],
        "innocent calls lost": record.violations["lost"],
        "tokens compared": record.traffic["tokens compared"],
        "answers changed": record.violations["changed"],
    }
    return "".join(f"<div><b>{value:,}</b>{name}</div>" for name, value in figures.items())


def _checks(checks: Sequence[Check]) -> str:
    rows = [
        (
            '<b class="good">✓ ok</b>' if check.holds else '<b class="bad">✗ failed</b>',
            escape(check.promise),
            escape(check.evidence) + "".join(f"<code>{escape(line)}</code>" for line in check.examples),
        )
        for check in checks
    ]
    return _table(("Result", "Promise", "Evidence"), rows)


def _kinds(faults: Sequence[Fault]) -> str:
    rows = []
    for name in sorted({fault.name for fault in faults}, key=lambda name: (category(name), name)):
        alike = [fault for fault in faults if fault.name == name]
        pauses = [fault.pause_s for fault in alike]
        rows.append(
            (_name(name), str(len(alike)), f"{median(pauses):.1f} s", f"{max(pauses):.1f} s", _causes(alike))
        )
    return _table(
        ("Fault", "Times", "Median pause", "Longest pause", "Incidents that the server logged"), rows
    )


def _faults(faults: Sequence[Fault]) -> str:
    rows = [
        (
            f"{fault.began_s:.1f} s",
            _name(fault.name),
            "never" if fault.ended_s is None else f"{fault.ended_s - fault.began_s:.1f} s",
            f"{fault.pause_s:.1f} s",
            str(len({request for incident in fault.incidents for request in incident.requests})),
            _causes([fault]),
        )
        for fault in faults
    ]
    return _table(("At", "Fault", "Over in", "Longest pause", "Requests touched", "Incidents"), rows)


def _name(name: str) -> str:
    return f'<i style="background: {COLOURS[category(name)]}"></i>{escape(name)}'


def _causes(faults: Sequence[Fault]) -> str:
    causes = Counter(incident.cause for fault in faults for incident in fault.incidents)
    return escape(", ".join(f"{count} {cause}" for cause, count in causes.items()) or "none")


def _table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The cells are markup, escaped by the caller."""
    body = "".join("<tr>" + "".join(f"<td>{cell}</td>" for cell in row) + "</tr>" for row in rows)
    return "<table><tr>" + "".join(f"<th>{head}</th>" for head in heads) + f"</tr>{body}</table>"
