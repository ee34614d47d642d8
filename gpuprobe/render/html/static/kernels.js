// The kernels of the chosen step on each rank, in time.

// As analysis/charts/close_ups/work.py numbers them.
const BAR_PARTS = ["compute", "transfer", "waiting", "unsplit", "not_visible", "launches", "gpu_gaps", "host"];
const IDLE_LANE = -1;
const MOST_TARGETS = 1600;
const KERNEL_LABELS = 70; // pixels

function barsOf({ work }) {
  let start = 0;
  work.unpacked ??= work.bars.start.map((delay, row) => {
    const bar = Object.fromEntries(Object.entries(work.bars).map(([column, values]) => [column, values[row]]));
    start += delay;
    return { ...bar, part: BAR_PARTS[bar.part], from: start / 1e6, to: (start + bar.ns) / 1e6 };
  });
  return work.unpacked;
}

// Within a rank's row. Waiting has a strip of its own, so that it shows at any zoom.
function heightsOf({ lane, part }, overlaps) {
  if (part === "waiting") return [0.16, 0.36];
  if (lane === IDLE_LANE) return [-0.22, -0.1];
  return lane ? [-0.17 + 0.1 * lane, -0.08 + 0.1 * lane] : [-0.42, overlaps ? -0.08 : 0.12];
}

const barTitle = (bar) => (bar.count > 1 ? `${integer(bar.count)} short ${bar.lane === IDLE_LANE ? "gaps" : "kernels"}` : page.names[bar.name]);

function barHover(bar, rank) {
  const isIdle = bar.lane === IDLE_LANE;
  const title = isIdle && bar.count === 1 ? `Idle before ${barTitle(bar)}` : barTitle(bar);
  const place = [bar.operator !== UNKNOWN && page.names[bar.operator], bar.layer !== UNKNOWN && `layer ${bar.layer}`].filter(Boolean);
  const time = unitFor(bar.ns);
  return [
    `<b>${title.match(/.{1,44}/gsu).map((line) => literal(line, 44)).join("<br>")}</b>`,
    place.join(", "),
    `${page.partNames[bar.part]}: ${time(bar.ns)}${bar.count > 1 ? " in all" : ""}`,
    `rank ${rank}, from ${time(bar.from * 1e6)}`,
  ].filter(Boolean).join("<br>");
}

// One path for all the bars of a part draws ten thousand of them at once.
function partShape(part, boxes, outlined) {
  const { color, pattern } = partMarker(part);
  return {
    name: page.partNames[part],
    mode: "lines",
    fill: "toself",
    fillcolor: color,
    fillpattern: pattern,
    line: { width: outlined ? 0.5 : 0, color: page.colours.page },
    x: boxes.flatMap(({ from, to }) => [from, to, to, from, from, null]),
    y: boxes.flatMap(({ top, bottom }) => [top, top, bottom, bottom, top, null]),
  };
}

// What the pointer and the keys find: every bar that is wide enough, and the longest of the rest.
function kernelTargets(boxes, rank, narrowest, pixel) {
  const found = new Map();
  boxes.forEach((box, place) => {
    const cell = Math.floor(box.from / narrowest);
    const [key, from, to] = box.to - box.from < narrowest ? [`${cell} ${box.bar.part === "waiting"}`, cell * narrowest, (cell + 1) * narrowest] : [place, box.from, box.to];
    if (!(found.get(key)?.bar.ns >= box.bar.ns)) found.set(key, { ...box, from, to });
  });
  const targets = [...found.values()];
  const label = ({ bar, from, to }) => {
    const text = bar.operator === UNKNOWN ? barTitle(bar) : page.names[bar.operator];
    const room = Math.floor((to - from) / pixel / 7) - 1;
    return bar.part === "compute" && !bar.lane && room >= Math.min(text.length, 12) ? literal(text, room) : "";
  };
  return {
    ...{ type: "bar", orientation: "h", showlegend: false, marker: INVISIBLE },
    y: targets.map(({ top, bottom }) => (top + bottom) / 2),
    width: targets.map(({ bar, top, bottom }) => (bar.lane === IDLE_LANE ? 0.5 : bottom - top)),
    base: targets.map(({ from }) => from),
    x: targets.map(({ from, to }) => to - from),
    meta: { places: targets.map(({ from, to }) => (from + to) / 2) },
    ...{ text: targets.map(label), textposition: "inside", insidetextanchor: "middle", textangle: 0, textfont: { size: 11, color: page.colours.page } },
    hovertext: targets.map(({ bar }) => barHover(bar, rank)),
  };
}

function kernelFigure(ranks, [low, high], width) {
  const pixel = (high - low) / (width - KERNEL_LABELS);
  const narrowest = Math.max(2 * pixel, ((high - low) * ranks.length) / MOST_TARGETS);
  const rows = ranks.map((own, y) => {
    const overlaps = barsOf(own).some(({ lane }) => lane > 0);
    return barsOf(own).filter(({ from, to }) => to > low && from < high).map((bar) => {
      const [top, bottom] = heightsOf(bar, overlaps).map((offset) => y + offset);
      return { bar, top, bottom, from: Math.max(bar.from, low), to: Math.min(bar.to, high) };
    });
  });
  const outlined = rows.every((boxes) => boxes.length < width / 8);
  const byPart = Object.keys(PART_LOOKS).map((part) => [part, rows.flat().filter(({ bar }) => bar.part === part)]);
  const traces = [
    ...byPart.filter(([, boxes]) => boxes.length).map(([part, boxes]) => partShape(part, boxes, outlined)),
    ...rows.map((boxes, y) => kernelTargets(boxes, ranks[y].row.rank, narrowest, pixel)),
  ];
  const layout = {
    height: (width < 600 ? 130 : 90) + ranks.length * clamp(320 / ranks.length, 22, 90),
    barmode: "overlay",
    showlegend: true,
    xaxis: axis(`ms into step ${integer(page.chosen.index)}`, { range: [low, high], fixedrange: false }),
    yaxis: rankAxis(ranks.map(({ row }) => row)),
  };
  const joined = rows.some((boxes) => boxes.some(({ bar }) => bar.count > 1));
  return { traces, layout, detail: joined ? "Short kernels are joined, to keep the page small." : "" };
}

function kernelChart() {
  const ranks = () => page.chosen?.ranks.filter((own) => own.work?.bars.start.length) ?? [];
  const extent = () => [0, Math.max(...ranks().map((own) => barsOf(own).reduce((end, { to }) => Math.max(end, to), 1e-3)))];
  const chart = new Zoomable("kernels", extent, 1e-3, (range, width) => kernelFigure(ranks(), range, width));
  let shown = null;
  return () => {
    byId("step-kernels").hidden = !ranks().length;
    if (shown !== ranks()[0]) [shown, chart.range] = [ranks()[0], null];
    return shown && chart.draw();
  };
}
