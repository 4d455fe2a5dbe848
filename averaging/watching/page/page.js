// Whatever peers say reaches the page through textContent only.
import { date, draw, number } from "./plots.js";

const NOTICES = {
  training: "Training",
  paused: "The organiser has paused this run.",
  stopped: "The organiser has stopped this run.",
  finished: "This run has finished.",
  waiting: "This run is waiting for trainers.",
  empty: "Everyone has left this run.",
};
const byId = (id) => document.getElementById(id);
const shortened = (text) => text.replace(/\b(?:12D3Koo|Qm)\w{30,}/g, (id) => "…" + id.slice(-8));
const element = (tag, text, className = "") => Object.assign(document.createElement(tag), { textContent: text, className });
const query = new URLSearchParams(location.search);

let data = { now: 0, runs: [], join: [] };
let isLost = false;

function row(cells) {
  const line = element("tr", "");
  line.append(...cells.map((text) => element("td", text)));
  return line;
}

// Rows that have not changed stay, so that a selection survives a refresh.
function fill(id, children) {
  const box = byId(id);
  const content = JSON.stringify(children.map((child) => child.outerHTML));
  if (content !== box.content) box.replaceChildren(...children);
  box.content = content;
}

function peerRow(peer) {
  const round = peer.last_round;
  const progress = peer.downloaded == null ? "" : ` ${Math.floor(100 * peer.downloaded)}%`;
  const state = (peer.state ?? peer.role) + progress + (peer.state && peer.role === "client" ? ", client" : "");
  const line = row([
    peer.name ?? shortened(peer.id), state[0].toUpperCase() + state.slice(1),
    number(peer.step), number(peer.lag), number(peer.samples_per_second),
    peer.bytes_per_second == null ? "–" : `${number(peer.bytes_per_second * 8e-6)} Mbit/s`,
    round ? `${round.seconds.toFixed(2)} s, ${Math.round(round.seconds_ago)} s ago` : "–",
  ]);
  line.title = peer.id;
  return line;
}

function showContributors(contributors) {
  const total = contributors.reduce((sum, each) => sum + each.samples, 0);
  const sought = byId("find").value.trim().normalize().toLowerCase();
  const found = contributors.filter((each) => each.name.toLowerCase().includes(sought));
  byId("credit").hidden = !contributors.length;
  fill("contributors", found.map((each) => row([each.name, number(each.samples), `${(100 * each.samples / total).toFixed(1)}%`])));
}

function showPlots(run) {
  const isTime = byId("axis").value === "time";
  const pairs = (points, column) => points.map((point) => [point[isTime ? 0 : 3], point[column]]);
  const earlier = isTime ? [] : run.earlier.map((points, index) => [`Earlier run ${index + 1}`, pairs(points, 1)]);
  draw(byId("loss-chart"), [["Loss", pairs(run.points, 1)], ...earlier],
    { isTime, isLog: byId("log").checked, height: 240, hint: "Trainers report it with record(loss=...)" });
  draw(byId("throughput-chart"), [["Samples a second", pairs(run.points, 2)]], { isTime, height: 160, hint: "No samples yet" });
  draw(byId("rounds-chart"), [["Seconds", Object.values(run.rounds).map(([time, round]) => [time, round.seconds])]],
    { isTime: true, height: 160, hint: "No rounds yet" });
}

function notice(run, name) {
  if (!run) return name ? `There is no run named ${name} here yet.` : "No run yet. One appears here once a trainer joins the swarm.";
  const { state, obstacle, lr_scale: scale } = run.status;
  if (state === "locked") return `This run is ${/key|invitation/.test(obstacle) ? "locked" : "out of reach"}: ${obstacle}.`;
  return NOTICES[state] + (scale !== 1 && state === "training" ? `, at ${scale} times the schedule's learning rate` : "");
}

function render() {
  const names = data.runs.map((run) => run.status.name);
  if (!query.has("run") && names.length) remember("run", names[0]);
  const name = query.get("run");
  const run = data.runs[names.indexOf(name)];
  const isLocked = run?.status.state === "locked";
  fill("run", names.toSorted().map((each) => new Option(each, each)));
  if (byId("run").value !== name) byId("run").value = name;
  byId("run").hidden = !names.length;
  document.title = name ? `${name} · peermean` : "peermean";
  byId("notice").textContent = isLost ? "" : notice(run, name);
  const warnings = isLost ? [`The node does not answer.${data.now ? ` This is what it said on ${date(data.now)}.` : ""}`] : run?.warnings ?? [];
  fill("warnings", warnings.map((text) => element("li", shortened(text))));
  byId("joining").hidden = !data.join.length;
  byId("command").textContent = `peermean launch --join ${data.join[0]} train.py`;
  const main = document.querySelector("main");
  main.hidden = !run || isLocked;
  main.classList.toggle("stale", isLost);
  if (main.hidden) return;
  const { status } = run;
  const count = status.peers.filter((peer) => !["assistant", "keeper"].includes(peer.role)).length;
  const figures = { count, step: status.step, loss: status.loss, throughput: status.samples_per_second };
  for (const [id, value] of Object.entries(figures)) byId(id).textContent = number(value);
  showContributors(status.contributors);
  showPlots(run);
  fill("peers", status.peers.map(peerRow));
  fill("events", run.events.toReversed().map((each) => element("li", `${date(each.time)} · ${shortened(each.text)}`, each.is_trouble ? "trouble" : "")));
}

// The address holds every choice, so that a link or a reload shows the same view.
function remember(key, value) {
  value ? query.set(key, value) : query.delete(key);
  history.replaceState(null, "", `?${query}`);
}

async function refresh() {
  try {
    data = await (await fetch("status.json", { signal: AbortSignal.timeout(5000) })).json();
    isLost = false;
  } catch {
    isLost = true;
  }
  setTimeout(refresh, 1000);
  render();
}

byId("axis").value = query.get("axis") === "time" ? "time" : "step";
byId("log").checked = query.has("log");
byId("find").value = query.get("find") ?? "";
for (const id of ["run", "axis", "log", "find"]) {
  byId(id).addEventListener(id === "find" ? "input" : "change", ({ target }) => {
    remember(id, target.type === "checkbox" ? target.checked && "1" : target.value);
    render();
  });
}
addEventListener("resize", render);
refresh();
