// The page's plots, drawn by uPlot.
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(name);
const DAY = 86400;

export const number = (value) => value == null ? "–"
  : Math.abs(value) >= 1e12 ? value.toExponential(2)
  : Math.abs(value) >= 1000 || Number.isInteger(value) ? Math.round(value).toLocaleString("en") : String(+value.toPrecision(4));

// Swedish dates are those of ISO 8601, as `peermean status` prints them.
export const date = (time) => new Date(time * 1000).toLocaleString("sv-SE");

// A curve is a label and its [x, y] pairs. The first is the present one, and any others are of earlier runs.
// A zoom lasts for as long as the `subject` stays the same.
export function draw(box, curves, { subject, isTime, isLog = false, height, hint }) {
  const known = curves.map(([, pairs]) => pairs.filter(([, y]) => y != null).sort(([a], [b]) => a - b));
  const tables = known.map((pairs) => {
    const usable = pairs.filter(([, y]) => !isLog || y > 0);
    return [usable.map(([x]) => x), usable.map(([, y]) => y)];
  });
  const isEmpty = !tables.some(([xs]) => xs.length);
  const hasHidden = known.some((pairs, index) => pairs.length > tables[index][0].length);
  const remark = hasHidden ? "A log scale cannot show values of 0 or less. Turn it off to see them." : isEmpty ? hint : "";
  const form = JSON.stringify([subject, curves.map(([label]) => label), isTime, isLog, isEmpty, remark, box.clientWidth, colour("--card")]);
  const content = JSON.stringify(tables);
  if (form !== box.form) {
    box.plot?.destroy();
    box.textContent = remark;
    box.plot = isEmpty ? null : plotIn(box, options(box, curves, isTime, isLog, height), uPlot.join(tables));
  } else if (box.plot && content !== box.content) {
    box.plot.setData(uPlot.join(tables), !isZoomed(box.plot));
    box.plot.redraw();
  }
  Object.assign(box, { form, content });
}

const isZoomed = ({ data: [xs], scales: { x } }) => x.min != null && (x.min > xs[0] || x.max < xs.at(-1));

function plotIn(box, settings, data) {
  const button = Object.assign(document.createElement("button"), { textContent: "Reset zoom", hidden: true });
  const plot = new uPlot({ ...settings, hooks: { setScale: [(own) => { button.hidden = !isZoomed(own); }] } }, data, box);
  button.onclick = () => plot.setData(plot.data);
  box.append(button);
  return plot;
}

function times(_, ticks, __, ___, seconds) {
  return ticks.map((tick, index) => {
    const [day, time] = date(tick).split(" ");
    const isNewDay = !index || !date(ticks[index - 1]).startsWith(day);
    return seconds >= DAY ? day : time.slice(0, seconds < 60 ? 8 : 5) + (isNewDay ? `\n${day}` : "");
  });
}

// As wide as the longest label, so that none is cut off.
function widthOf({ ctx }, labels) {
  ctx.save();
  ctx.font = "12px system-ui, sans-serif";
  const widest = Math.max(20, ...(labels ?? []).map((label) => ctx.measureText(label).width));
  ctx.restore();
  return Math.ceil(widest) + 14;
}

function options(box, curves, isTime, isLog, height) {
  const axis = { stroke: colour("--soft"), font: "12px system-ui, sans-serif", grid: { stroke: colour("--line"), width: 1 }, ticks: { show: false } };
  const values = (_, ticks) => ticks.map((tick) => tick == null ? "" : number(tick));
  return {
    width: box.clientWidth,
    height,
    padding: [12, 36, 0, 0],
    scales: { x: { time: isTime }, y: { distr: isLog ? 3 : 1 } },
    axes: [{ ...axis, values: isTime ? times : values, space: 80 }, { ...axis, values, size: widthOf }],
    series: [
      { label: isTime ? "Time" : "Step", value: (_, x) => x == null ? "–" : (isTime ? date : number)(x) },
      ...curves.map(([label], index) => ({
        label, stroke: colour(index ? `--earlier-${index}` : "--good"), width: index ? 1 : 2, spanGaps: true, value: (_, y) => number(y),
      })),
    ],
  };
}
