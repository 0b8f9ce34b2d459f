// Polls /engine, and draws each answer. Strings reach the document only as text nodes.

const POLL_MS = 1000;
const STALE_MS = 3000; // with no answer
const TIMEOUT_MS = 10000;
const HISTORY_S = 120;
const MAX_GAP_S = 5; // between two snapshots that still make a point of a chart; a hidden tab polls rarely
const NAMED_REQUESTS = 3;
const TONES = {
  good: ["serving", "computing"],
  wary: ["starting", "loading", "recovering", "degraded", "draining", "stale", "locked", "updating", "paused", "sleeping"],
  bad: ["stuck", "failed", "unreachable", "absent"],
};
const TROUBLES = {
  recovering: "The engine is recovering from a fault. Its streams pause, and then carry on.",
  updating: "The engine is changing its weights. New calls wait for that.",
  paused: "The engine is paused. Calls wait until it is resumed.",
  sleeping: "The engine is asleep. Calls wait until it is woken.",
  degraded: "Not every replica is serving.",
  draining: "The server is shutting down. It lets open calls finish, and refuses new ones.",
  stuck: "The engine has not recovered in time. The server needs a restart.",
  failed: "The engine has given up. The server needs a restart.",
};

// Elements

const byId = (id) => document.getElementById(id);
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat().filter(Boolean));
  return element;
}

// Change only what differs, so that a selection and a scroll position outlast each second's drawing.
function patch(parent, children) {
  children.forEach((wanted, index) => {
    const shown = parent.childNodes[index];
    if (!shown) parent.append(wanted);
    else if (shown.cloneNode().isEqualNode(wanted.cloneNode())) patch(shown, [...wanted.childNodes]);
    else shown.replaceWith(wanted);
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

const say = (id, text) => patch(byId(id), [new Text(text)]);
const toneOf = (state) => Object.keys(TONES).find((tone) => TONES[tone].includes(state)) ?? "plain";
const pill = (text, tone = toneOf(text)) => html("span", { class: `pill ${tone}` }, text);
const fact = (text, index) => [index > 0 && " · ", html("span", { class: "fact" }, text)];
const faint = (...facts) => html("span", { class: "faint" }, facts.filter(Boolean).flatMap(fact));
const card = (id, title, ...body) => html("section", { id, class: "card" }, html("h2", {}, title), ...body);

// Words

const number = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });
const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
const percent = (part, whole) => `${Math.round((100 * part) / Math.max(whole, 1))}%`;
const timeOfDay = (unixMs) => new Date(unixMs).toLocaleTimeString([], { hourCycle: "h23" });

function duration(seconds) {
  const [s, min, h] = [1, 60, 3600].map((unit) => Math.floor(Math.max(seconds, 0) / unit));
  if (h >= 48) return `${Math.floor(h / 24)} days`;
  return h ? `${h} h ${min % 60} min` : min ? `${min} min` : `${s} s`;
}

// The headline

function stateOf(status) {
  if (status.is_draining) return "draining";
  const isPartial = status.state === "serving" && status.replicas.some((one) => one.state !== "serving");
  return isPartial ? "degraded" : status.state;
}

function tiles(status, history) {
  const { requests, tokens } = status;
  const usage = (pool) => inUse(pool) / (pool.total || 1);
  const isWindowed = !status.pool.total || usage(status.window_pool) > usage(status.pool);
  const [pages, pool] = isWindowed ? ["Window pages", status.window_pool] : ["Pages", status.pool];
  const rate = (kind) => (history.at(-1)?.end === status.uptime_s ? number(history.at(-1)[kind]) : "–");
  const tile = (title, value, note) =>
    html("li", { class: "card" }, html("h3", { class: "faint" }, title), html("b", {}, value), html("small", {}, note));
  return html("ul", { class: "tiles" }, [
    tile("Output tokens/s", rate("output"), `${number(tokens.output)} in all`),
    tile("Prompt tokens/s", rate("prompt"), `${percent(tokens.cached, tokens.prompt)} from the cache`),
    tile("Running", number(requests.running), `${number(requests.queued + requests.preparing)} waiting`),
    tile(`${pages} in use`, percent(inUse(pool), pool.total), `of ${number(pool.total)}`),
    tile("Worker restarts", number(status.worker_restarts), count(status.core_restarts, "core restart")),
    tile("Requests resumed", number(status.requests_resumed), `${number(status.requests_quarantined)} quarantined`),
  ]);
}

// The supervision tree

function node(name, state, facts, children = []) {
  const row = html("div", { class: "node" }, html("b", {}, name), state && pill(state), faint(...facts));
  return html("li", {}, row, children.length > 0 && html("ul", {}, children));
}

function tree(status) {
  const requests = Object.entries(status.requests).map(([state, n]) => `${number(n)} ${state}`);
  const serving = status.replicas.filter((replica) => replica.state === "serving").length;
  const cores = status.replicas.map((replica) => core(status, replica));
  const root = node("engine", stateOf(status), [`epoch ${status.epoch}`], [
    node("requests", null, requests),
    node("router", null, [`${serving} of ${count(cores.length, "replica")} serving`], cores),
  ]);
  return card("tree", "Supervision tree", html("ul", {}, root));
}

function core(status, replica) {
  const { pool, window_pool: windows, slots } = replica;
  const restarts = [count(replica.worker_restarts, "worker restart"), count(replica.core_restarts, "core restart")];
  const queues = [`${number(replica.running)} running`, `${number(replica.waiting)} waiting`];
  return node(`core of replica ${replica.replica}`, replica.state, [`epoch ${replica.epoch}`, ...restarts], [
    node("scheduler", null, [...queues, count(replica.preemptions, "preemption")]),
    node("block pool", null, [
      pool.total && `${count(inUse(pool), "page")} in use`,
      windows.total && `${count(inUse(windows), "window page")} in use`,
      slots.total && count(slots.held, "state slot"),
    ]),
    node("GPU-step", null, [`${count(replica.steps_in_flight, "step")} in flight`]),
    node("worker supervisor", null, [], processes(status, replica)),
  ]);
}

function processes(status, replica) {
  const state = replica.steps_in_flight ? "computing" : replica.state === "serving" ? "idle" : "loading";
  const own = (all, name, state) =>
    all
      .filter((one) => one.replica === replica.replica)
      .map(({ rank, pid, node: place }) =>
        node(name, state, [`rank ${rank}`, pid ? `pid ${pid}` : "not yet placed", place && `node ${place.slice(0, 8)}`]),
      );
  const workers = own(status.workers, "worker", state);
  return [...(workers.length ? workers : [node("worker", "absent", [])]), ...own(status.spares, "spare", "standby")];
}

// Throughput. A point covers the time between two snapshots, by the server's clock.

function extend(history, before, after) {
  const startOf = (status) => status.unix_time - status.uptime_s;
  if (!before || Math.abs(startOf(after) - startOf(before)) > 1) return []; // it is another server
  const [start, end] = [before.uptime_s, after.uptime_s];
  const rate = (kind) => (after.tokens[kind] - before.tokens[kind]) / (end - start);
  const kept = history.filter((point) => point.start >= end - HISTORY_S);
  if (end <= start || end - start > MAX_GAP_S) return kept;
  return [...kept, { start, end, output: rate("output"), prompt: rate("prompt") - rate("cached") }];
}

function throughput(status, history) {
  const axis = [`${duration(HISTORY_S)} ago`, "red marks an incident", "now"].map((text) => html("span", {}, text));
  return card("throughput", "Throughput", [
    chart(status, history, "output", "Output tokens/s"),
    chart(status, history, "prompt", "Computed prompt tokens/s"),
    html("div", { class: "axis" }, axis),
  ]);
}

function chart(status, history, kind, title) {
  const peak = Math.max(0, ...history.map((point) => point[kind]));
  const x = (uptime) => uptime - status.uptime_s + HISTORY_S;
  const y = (point) => 1 - point[kind] / (peak || 1);
  const joins = (index) => (history[index - 1]?.end === history[index].start ? "L" : "M");
  const curve = history.map((point, index) => `${joins(index)}${x(point.start)},${y(point)}H${x(point.end)}`);
  const area = history.map((point) => `M${x(point.start)},1V${y(point)}H${x(point.end)}V1Z`);
  const faults = status.incidents.flatMap(({ unix_time, recovery_s }) => {
    const left = HISTORY_S - (status.unix_time - unix_time);
    const width = Math.max(Math.min(recovery_s ?? 0, HISTORY_S - left), 0.1);
    return left >= 0 && left <= HISTORY_S ? svg("rect", { class: "fault", x: left, width, height: 1 }) : [];
  });
  const frame = { viewBox: `0 0 ${HISTORY_S} 1`, preserveAspectRatio: "none", role: "img", "aria-label": title };
  return html("figure", {}, [
    html("figcaption", {}, html("span", {}, title), faint(`peak ${number(peak)}`)),
    svg("svg", { ...frame, class: `chart ${kind}` }, [
      svg("path", { class: "area", d: area.join("") }),
      svg("path", { class: "curve", d: curve.join("") }),
      ...faults,
    ]),
  ]);
}

// Pools

const inUse = (pool) => pool.held + (pool.draining ?? 0);

function pools(status) {
  const bars = status.replicas.flatMap(({ replica, pool, slots }) => {
    const whose = status.replicas.length > 1 ? `, replica ${replica}` : "";
    return [bar(`Pages${whose}`, pool), slots.total > 0 && bar(`State slots${whose}`, slots)];
  });
  return card("pools", "Pools", bars);
}

function bar(title, pool) {
  const parts = ["held", "draining", "cached", "free"].filter((part) => part in pool);
  const before = (index) => parts.slice(0, index).reduce((sum, part) => sum + pool[part], 0);
  const pieces = parts.map((part, index) => svg("rect", { class: part, x: before(index), width: pool[part], height: 1 }));
  const legend = parts.map((part) => html("li", {}, html("i", { class: part }), `${number(pool[part])} ${part}`));
  return html("figure", {}, [
    html("figcaption", {}, html("span", {}, title), faint(`${percent(inUse(pool), pool.total)} of ${number(pool.total)} in use`)),
    svg("svg", { class: "bar", viewBox: `0 0 ${pool.total} 1`, preserveAspectRatio: "none", "aria-hidden": true }, pieces),
    html("ul", { class: "legend" }, legend),
  ]);
}

// Incidents

function incidents(status) {
  const latest = status.incidents.toSorted((one, other) => other.unix_time - one.unix_time);
  if (!latest.length) return card("incidents", "Recent incidents", html("p", { class: "faint" }, "None since the start."));
  const head = html("tr", {}, ["When", "What", "Touched", "Outcome"].map((title) => html("th", {}, title)));
  const rows = latest.map((one) => incident(status, one));
  const table = html("table", {}, html("thead", {}, head), html("tbody", {}, rows));
  return card("incidents", "Recent incidents", html("div", {}, table));
}

function incident(status, { unix_time, cause, detail, replica, requests, requests_touched, recovery_s }) {
  const age = duration(status.unix_time - unix_time);
  const named = requests.slice(0, NAMED_REQUESTS).map((request) => `#${request}`);
  const cell = (main, note) => html("td", {}, main, " ", html("p", { class: "faint" }, note));
  return html("tr", {}, [
    cell(timeOfDay(1000 * unix_time), `${age} ago`),
    cell([html("b", {}, cause), ` on replica ${replica}`], detail),
    cell(count(requests_touched, "request"), named.join(" ") + (requests.length > named.length ? " …" : "")),
    html("td", {}, outcome(recovery_s, status.replicas[replica].state)),
  ]);
}

function outcome(recovery_s, state) {
  if (recovery_s === null) {
    if (state === "serving") return pill("followed by other faults");
    return state === "failed" ? pill("not recovered", "bad") : pill("not yet recovered", "wary");
  }
  return recovery_s ? pill(`recovered in ${recovery_s.toFixed(recovery_s < 1 ? 2 : 1)} s`, "good") : pill("contained");
}

// The connection

let key = "";
let last = null; // the latest snapshot, when it came, and the history up to it
let isStale = false;

function show(state, trouble = "") {
  isStale = ["stale", "unreachable", "loading"].includes(state);
  document.title = `${state} · ninelives status`;
  patch(byId("state"), [pill(state)]);
  byId("engine").classList.toggle("stale", isStale);
  byId("notice").hidden = !trouble;
  byId("notice").className = `notice ${toneOf(state)}`;
  say("trouble", trouble);
  sayAge();
}

function sayAge() {
  const age = last ? `What you see is from ${timeOfDay(last.at)}, ${duration((Date.now() - last.at) / 1000)} ago. ` : "";
  say("age", isStale ? `${age}This page keeps trying.` : "");
}

function draw(status) {
  const history = extend(last?.history, last?.status, status);
  const beside = html("div", { class: "stack" }, throughput(status, history), pools(status));
  const columns = html("div", { class: "columns" }, tree(status), beside);
  patch(byId("engine"), [tiles(status, history), columns, incidents(status)]);
  say("about", `${status.model} · up ${duration(status.uptime_s)}`);
  last = { status, history, at: Date.now() };
  show(stateOf(status), TROUBLES[stateOf(status)]);
}

// Whoever has no key sees no data, not even what an earlier key had fetched.
async function askForKey() {
  last = null;
  patch(byId("engine"), []);
  say("about", "");
  show("locked", key && "The server refused that key.");
  const form = byId("unlock");
  form.hidden = false;
  byId("key").focus();
  await new Promise((resolve) => form.addEventListener("submit", resolve, { once: true }));
  key = byId("key").value.trim();
  form.reset();
  form.hidden = true;
  show("connecting");
}

// The code and the JSON of the answer; neither if none came.
async function read() {
  const late = setTimeout(() => isStale || show("stale", "The server is slow to answer."), STALE_MS);
  try {
    const reply = await call("/engine", key, { signal: AbortSignal.timeout(TIMEOUT_MS) });
    return { code: reply.status, body: await reply.json().catch(() => null) }; // a proxy's errors are not JSON
  } catch {
    return {};
  } finally {
    clearTimeout(late);
  }
}

function report(code, body) {
  if (code === 503 && body?.error?.type === "ServiceUnavailableError") {
    return show("loading", "The server is loading its model.");
  }
  if (code !== 200) return show("unreachable", `The server cannot be reached${code ? ` (HTTP ${code})` : ""}.`);
  try {
    draw(body);
  } catch {
    show("stale", "The answer is not a status that this page can read. Try reloading it.");
  }
}

function pause() {
  return new Promise((resolve) => {
    setTimeout(resolve, POLL_MS);
    document.onvisibilitychange = resolve; // a hidden tab's timer may be a minute late
  });
}

byId("unlock").addEventListener("submit", (event) => event.preventDefault());
setInterval(sayAge, POLL_MS);
show("connecting");
for (;;) {
  const { code, body } = await read();
  if (code === 401) {
    await askForKey();
  } else {
    report(code, body);
    await pause();
  }
}
