// Whatever peers say reaches the page through textContent only.
import { date, draw, number } from "./plots.js";

const NOTICES = {
  training: "Training",
  upgrading: "This run is moving to a new recipe.",
  paused: "The organiser has paused this run.",
  stopped: "The organiser has stopped this run.",
  finished: "This run has finished.",
  waiting: "This run is waiting for trainers.",
  empty: "Everyone has left this run.",
};
const MOST_NAMED = 12;
const byId = (id) => document.getElementById(id);
const shortened = (text) => text.replace(/\b(?:12D3Koo|Qm)\w{30,}/g, (id) => "…" + id.slice(-8));
const element = (tag, text, className = "") => Object.assign(document.createElement(tag), { textContent: text, className });
const query = new URLSearchParams(location.search);

let data = { now: 0, runs: [], join: [] };
let isLost = false;
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const percent = (share) => share == null ? "–" : `${Math.floor(100 * share)}%`;
const nameOf = (peer) => peer.name ?? shortened(peer.id);
const folded = (text) => text.trim().normalize().toLowerCase();
const isSought = (name) => folded(name).includes(folded(byId("find").value));
const someOf = (names) => names.slice(0, MOST_NAMED).join(", ") + (names.length > MOST_NAMED ? ` and ${names.length - MOST_NAMED} more` : "");

function row(cells, isTrouble = false) {
  const line = element("tr", "", isTrouble ? "trouble" : "");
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

function peerRow(peer, isDoubted) {
  const round = peer.last_round;
  const progress = peer.downloaded == null ? "" : ` ${percent(peer.downloaded)}`;
  const state = (peer.state ?? peer.role) + progress + (peer.state && peer.role === "client" ? ", client" : "");
  const line = row([
    nameOf(peer), state[0].toUpperCase() + state.slice(1),
    number(peer.step), number(peer.lag), number(peer.loss), percent(peer.delivered), number(peer.recipe), number(peer.samples_per_second),
    peer.bytes_per_second == null ? "–" : `${number(peer.bytes_per_second * 8e-6)} Mbit/s`,
    round ? `${round.seconds.toFixed(2)} s, ${Math.round(round.seconds_ago)} s ago` : "–",
  ], isDoubted);
  line.title = peer.id;
  return line;
}

// Those come first that the organiser would look for.
function showPeers({ peers, members }) {
  const doubted = new Set(members.filter((each) => each.is_clipped || each.is_suspect).map((each) => each.id));
  const urgency = (peer) => doubted.has(peer.id) ? 0 : peer.is_helper ? 4 : peer.state !== "training" ? 1 : peer.delivered < 1 ? 2 : 3;
  const found = peers.filter((peer) => isSought(nameOf(peer))).sort((a, b) => urgency(a) - urgency(b) || nameOf(a).localeCompare(nameOf(b)));
  fill("peers", found.map((peer) => peerRow(peer, doubted.has(peer.id))));
  const servers = peers.filter((peer) => peer.is_helper).length;
  byId("roles").textContent = servers ? `${counted(peers.length - servers, "trainer")}, ${counted(servers, "server")}` : "";
  const partial = members.filter((each) => each.delivered < 1).map((each) => `${nameOf(each)} ${percent(each.delivered)}`);
  byId("last-round").textContent = (members.length ? `In the last round: ${someOf(members.map(nameOf).sort())}.` : "")
    + (partial.length ? ` Delivered only a part: ${someOf(partial)}.` : "");
}

function showContributors(contributors) {
  const total = contributors.reduce((sum, each) => sum + each.samples, 0);
  const hasClipped = contributors.some((each) => each.clipped_rounds);
  const found = contributors.filter((each) => isSought(each.name)).sort((a, b) => b.clipped_rounds - a.clipped_rounds);
  byId("credit").hidden = !contributors.length && !byId("find").value;
  byId("clipped-head").hidden = !hasClipped;
  byId("no-match").hidden = found.length > 0;
  byId("no-match").textContent = found.length ? "" : `No contributor's name matches “${byId("find").value.trim()}”.`;
  fill("contributors", found.map((each) => row([
    each.name, number(each.samples), `${(100 * each.samples / (total || 1)).toFixed(1)}%`, ...hasClipped ? [number(each.clipped_rounds)] : [],
  ], each.clipped_rounds > 0)));
}

function showRecipe({ recipe, peers }) {
  byId("recipe").hidden = !recipe;
  if (!recipe) return;
  const trainers = peers.filter((peer) => !peer.is_helper && peer.role !== "silent");
  const numbers = [...new Set(trainers.map((peer) => peer.recipe))].sort((a, b) => b - a);
  fill("recipe-lines", [
    recipe.restores ? `Recipe ${recipe.number - 1} failed, and was backed out on ${date(recipe.time)}. Recipe ${recipe.number} has the files of recipe ${recipe.restores}.`
      : `Recipe ${recipe.number} was published on ${date(recipe.time)}.`,
    ...numbers.map((each) => `On ${each ? `recipe ${each}` : "a script that was started by hand"}: ${someOf(trainers.filter((peer) => peer.recipe === each).map(nameOf).sort())}`),
  ].map((text) => element("li", text)));
}

function showAdmission({ turned_away: refused, invitations }) {
  byId("refusals").hidden = !refused.length;
  fill("turned-away", refused.map((each) => element("li", `${each.name ?? "Somebody"}: ${shortened(each.cause)}`)));
  byId("invited").hidden = !invitations?.length;
  fill("invitations", (invitations ?? []).filter((each) => isSought(each.name)).map((each) => row([
    each.name,
    each.seats ? `Link, ${number(each.taken)} of ${counted(each.seats, "seat")} taken` : each.link ? "Seat of a link" : "Invitation",
    each.state === "valid" && each.expires ? `Good until ${date(each.expires)}` : each.state[0].toUpperCase() + each.state.slice(1),
  ])));
}

function showPlots(run) {
  const isTime = byId("axis").value === "time";
  const subject = [run.status.name, run.status.lineage];
  const pairs = (points, column) => points.map((point) => [point[isTime ? 0 : 3], point[column]]);
  const earlier = isTime ? [] : run.earlier.map((points, index) => [`Earlier run ${index + 1}`, pairs(points, 1)]);
  draw(byId("loss-chart"), [["Loss", pairs(run.points, 1)], ...earlier],
    { subject, isTime, isLog: byId("log").checked, height: 240, hint: "Trainers report it with record(loss=...)" });
  draw(byId("throughput-chart"), [["Samples a second", pairs(run.points, 2)]], { subject, isTime, height: 160, hint: "No samples yet" });
  draw(byId("rounds-chart"), [["Seconds", Object.values(run.rounds).map(([time, round]) => [time, round.seconds])]],
    { subject, isTime: true, height: 160, hint: "No rounds yet" });
  const measured = Object.entries(run.measured);
  fill("measured", measured.map(([label]) => {
    const section = element("section", "", "half");
    section.append(element("h2", label), element("div", "", "plot"));
    return section;
  }));
  measured.forEach(([label, curve], index) => {
    draw(byId("measured").children[index].lastChild, [[label, pairs(curve.points, 1)]], { subject, isTime, height: 160, hint: "No points yet" });
  });
}

function notice(run, name) {
  if (!run) return name ? `There is no run named ${name} here yet.` : "No run yet. One appears here once a trainer joins the swarm.";
  const { state, obstacle, lr_scale: scale } = run.status;
  if (state === "locked") return `This run is ${/key|invitation/.test(obstacle) ? "locked" : "out of reach"}: ${obstacle}.`;
  return NOTICES[state] + (scale !== 1 && state === "training" ? `, at ${scale} times the schedule's learning rate` : "")
    + (obstacle ? ` A peer has used its name lately, but ${obstacle}.` : "");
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
  byId("by-link").hidden = !data.has_organiser;
  byId("command-for").textContent = data.has_organiser ? "To start a run by hand, with the organiser's key:"
    : `To start a run, or to join one${data.command?.includes("--key-file") ? ", with this node's key in that file" : ""}:`;
  byId("command").textContent = data.command;
  const main = document.querySelector("main");
  main.hidden = !run || isLocked;
  main.classList.toggle("stale", isLost);
  if (main.hidden) return;
  const { status } = run;
  const figures = { count: status.peers.length, step: status.step, loss: status.loss, throughput: status.samples_per_second };
  for (const [id, value] of Object.entries(figures)) byId(id).textContent = number(value);
  showContributors(status.contributors);
  showPlots(run);
  showPeers(status);
  showRecipe(status);
  showAdmission(status);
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
