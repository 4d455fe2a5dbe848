// The page's plots, drawn by uPlot.
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(name);

export const number = (value) => value == null ? "–"
  : Math.abs(value) >= 1e12 ? value.toExponential(2)
  : Math.abs(value) >= 1000 || Number.isInteger(value) ? Math.round(value).toLocaleString("en") : String(+value.toPrecision(4));

export const date = (time) => new Date(time * 1000).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "medium" });

// A curve is a label and its [x, y] pairs. The first is the present one, and any others are of earlier runs.
export function draw(box, curves, { isTime, isLog = false, height, hint }) {
  const tables = curves.map(([, pairs]) => {
    const usable = pairs.filter(([, y]) => y != null && (!isLog || y > 0)).sort(([a], [b]) => a - b);
    return [usable.map(([x]) => x), usable.map(([, y]) => y)];
  });
  const isEmpty = !tables.some(([xs]) => xs.length);
  const form = JSON.stringify([curves.map(([label]) => label), isTime, isLog, isEmpty, box.clientWidth, colour("--card")]);
  const content = JSON.stringify(tables);
  if (form !== box.form) {
    box.plot?.destroy();
    box.textContent = isEmpty ? hint : "";
    box.plot = isEmpty ? null : new uPlot(options(box, curves, isTime, isLog, height), uPlot.join(tables), box);
  } else if (box.plot && content !== box.content) {
    const { data: [xs], scales: { x } } = box.plot;
    const isZoomed = x.min > xs[0] || x.max < xs.at(-1);
    box.plot.setData(uPlot.join(tables), !isZoomed);
  }
  Object.assign(box, { form, content });
}

function options(box, curves, isTime, isLog, height) {
  const axis = { stroke: colour("--soft"), grid: { stroke: colour("--line"), width: 1 }, ticks: { show: false } };
  const values = (_, ticks) => ticks.map((tick) => tick == null ? "" : number(tick));
  return {
    width: box.clientWidth,
    height,
    scales: { x: { time: isTime }, y: { distr: isLog ? 3 : 1 } },
    axes: [isTime ? axis : { ...axis, values }, { ...axis, values, size: 64 }],
    series: [
      { label: isTime ? "Time" : "Step", value: (_, x) => x == null ? "–" : (isTime ? date : number)(x) },
      ...curves.map(([label], index) => ({
        label, stroke: colour(index ? "--soft" : "--good"), width: index ? 1 : 2, spanGaps: true, value: (_, y) => number(y),
      })),
    ],
  };
}
