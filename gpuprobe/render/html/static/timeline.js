// The path, batch and time of every step.

const PATH_COLOURS = {
  full: "compute",
  graph: "compute",
  piecewise: "gpu_gaps",
  partial: "communication",
  eager: "communication",
};
const FEW_MARKS = 5; // A lane with no more than these has its lone steps labelled.
const STANDS_OUT = 1.5; // times the median mark
const PANEL_GAP = 22;

function laneName({ kind, path }) {
  return kind === "unknown" || kind === path ? path : `${kind} · ${path}`;
}

function laneTraces(timeline, lines, marks, pixel) {
  const traces = [];
  timeline.lanes.forEach((lane, row) => {
    const found = marks.flatMap((mark) => {
      const own = laneMark(timeline, lines, row, mark.buckets);
      return own ? [{ mark, ...own }] : [];
    });
    const color = page.colours[(lane.judged && PATH_COLOURS[lane.path]) || "not_visible"];
    const hover = ({ mark, steps, of, first, rank, ranks }) =>
      `<b>${laneName(lane)}</b><br>` +
      (steps === 1 ? `step ${integer(first)}` : `${integer(steps)} of ${counted(of, "step")} in ${between(mark.first, mark.last)}, from ${integer(first)}`) +
      `<br>rank ${rank}${ranks > 1 ? `, and seen on ${counted(ranks - 1, "other")}` : ""}`;
    // A minority of a mark's steps is drawn lower, but never so low that one step would not show.
    const heights = found.map(({ steps, of }) => Math.min(0.36 + (0.72 * steps) / of, 0.72));
    // Nor may a few steps somewhere in a wide mark pass for a stretch of them.
    const opacity = ({ mark, steps, of }) => (steps > 1 && 2 * steps < of && mark.last - mark.first > 20 * pixel ? 0.45 : 1);
    traces.push({
      type: "bar",
      name: laneName(lane),
      showlegend: false,
      x: found.map(({ mark, steps, first }) => (steps === 1 ? first : mark.middle)),
      width: found.map(({ mark, steps }) => Math.max(steps === 1 ? 1 : mark.last - mark.first + 1, 2 * pixel)),
      base: heights.map((height) => row - height / 2),
      y: heights,
      marker: { color, opacity: found.map(opacity), line: pixel < 1 / 8 && found.every(({ of }) => of === 1) ? { width: 1, color: page.colours.page } : { width: 0 } },
      hovertext: found.map(hover),
    });
    if (pixel < 1 / 4 || found.length > FEW_MARKS) return;
    const lone = found.filter(({ steps }) => steps < 4 * pixel);
    const middle = (marks[0].first + marks.at(-1).last) / 2;
    const crowded = (one, place) => place > 0 && one.first - lone[place - 1].first < 130 * pixel;
    traces.push({
      name: `lone ${laneName(lane)}`,
      mode: "markers+text",
      showlegend: false,
      cliponaxis: false,
      x: lone.map(({ first }) => first),
      y: lone.map(() => row),
      text: lone.map((one, place) => (crowded(one, place) ? "" : ` ${one.steps > 1 ? `${integer(one.steps)} steps from` : "step"} ${integer(one.first)} `)),
      textposition: lone.map(({ first }) => (first > middle ? "middle left" : "middle right")),
      textfont: { size: 11, color: page.colours.ink },
      marker: { color, size: 10, symbol: "diamond" },
      hovertext: lone.map(hover),
    });
  });
  return traces;
}

// A line that is level across each mark, and broken where nothing is known.
function levels(marks, values, more) {
  return {
    mode: "lines",
    showlegend: false,
    x: marks.flatMap((mark) => [mark.first - 0.5, mark.last + 0.5]),
    y: values.flatMap((value) => [value, value]),
    ...more,
  };
}

function batchTraces(timeline, marks, range) {
  const { compute, ink } = page.colours;
  const { batch_unit: unit, largest_captured: captured } = timeline;
  const known = marks.filter((mark) => mark.main.most !== null);
  const x = known.map((mark) => mark.middle);
  const band = {
    type: "bar",
    showlegend: false,
    x,
    width: known.map((mark) => mark.last - mark.first + 1),
    base: known.map((mark) => mark.main.least),
    y: known.map((mark) => mark.main.most - mark.main.least),
    marker: { color: faded(compute, 0.25), line: { width: 0 } },
  };
  const largest = levels(marks, marks.map((mark) => mark.main.most), { name: "batch", line: { color: compute, width: 1.5 } });
  const hovers = {
    mode: "markers",
    showlegend: false,
    x,
    y: known.map((mark) => mark.main.most),
    marker: { size: 1, color: compute },
    hovertext: known.map(({ first, last, main }) => `${stepsText(first, last)}<br>${between(main.least, main.most)} ${unit}`),
  };
  const line = { color: ink, width: 1, dash: "dash" };
  const limit = captured && { name: `Largest decode graph: ${integer(captured)}`, mode: "lines", x: range, y: [captured, captured], line };
  return [band, largest, hovers, limit].filter(Boolean);
}

function slowestTrace(timeline, marks, group, more) {
  const known = marks.filter((mark) => mark[group].slowest);
  const hover = ({ first, last, [group]: { slowest, mean, least, most } }) =>
    `<b>step ${integer(slowest.index)}</b>, rank ${slowest.rank}: ${duration(slowest.ns)}` +
    (first === last ? "" : `<br>the slowest of ${stepsText(first, last)}, whose mean is ${duration(mean)}`) +
    (most === null ? "" : `<br>${between(least, most)} ${timeline.batch_unit}`);
  return {
    mode: "markers",
    cliponaxis: false,
    x: known.map((mark) => mark[group].slowest.index),
    y: known.map((mark) => mark[group].slowest.ns / 1e6),
    hovertext: known.map(hover),
    ...more,
  };
}

// The slowest step in view gets a ring and its index, if it stands out.
function outlierTraces(slowest, [low, high]) {
  const place = slowest.y.indexOf(Math.max(...slowest.y));
  if (!(slowest.y[place] > STANDS_OUT * median(slowest.y))) return [];
  const { ink } = page.colours;
  const ring = {
    name: "outlier",
    mode: "markers+text",
    showlegend: false,
    cliponaxis: false,
    x: [slowest.x[place]],
    y: [slowest.y[place]],
    text: [` step ${integer(slowest.x[place])} `],
    textposition: slowest.x[place] > (low + high) / 2 ? "top left" : "top right",
    textfont: { size: 11, color: ink },
    marker: { size: 11, symbol: "circle-open", color: ink },
  };
  return [ring];
}

// Prefill has a panel of its own, or it would flatten decode and hide a slow decode step.
function measurePanels(timeline, lines, marks, range, merged) {
  const { compute, ink, not_visible } = page.colours;
  const size = marks.length > 80 ? 3.5 : 6;
  const hasTimes = (group) => lines.some((line) => line[group].with_time.some(Boolean));
  const panels = [];
  const add = (title, height, traces, values = traces.flatMap((trace) => trace.y)) =>
    panels.push({ height, traces, axis: axis(title, { nticks: 5, ...scaleFor(values) }) });
  const [batch, step] = timeline.main_is_decode ? ["Decode batch", "Decode step"] : ["Batch", "Step time"];
  if (timeline.batch_unit) {
    const sizes = [timeline.largest_captured, ...marks.flatMap(({ main }) => [main.least, main.most])];
    add(`${batch},<br>${timeline.batch_unit}`, 110, batchTraces(timeline, marks, range), sizes);
    if (Math.max(...sizes) < 5) panels[0].axis.dtick = 1;
  }
  if (hasTimes("main")) {
    const means = marks.map(({ main }) => main.mean && main.mean / 1e6);
    const slowest = slowestTrace(timeline, marks, "main", { name: "Slowest step", showlegend: merged, marker: { size, color: ink } });
    add(`${step},<br>ms`, 120, [
      levels(marks, means, { name: "Mean time", showlegend: merged, line: { color: compute, width: 1.5 } }),
      slowest,
      ...outlierTraces(slowest, range),
    ]);
  }
  if (hasTimes("other")) {
    const marker = { size, color: not_visible, symbol: "square" };
    add("Other steps,<br>ms", 64, [slowestTrace(timeline, marks, "other", { name: "other", showlegend: false, marker })]);
    panels.at(-1).axis.nticks = 3;
  }
  return panels;
}

// Under each index, the time since the first step, where a bucket begins there.
function stepTicks(edges, line, [low, high], width) {
  const apart = roundUp(((high - low) * 90) / width);
  const [tickvals, ticktext] = [[], []];
  for (let index = Math.abs(Math.ceil(low / apart)) * apart; index <= high; index += apart) {
    const since = line.since_first_ms[edges.indexOf(index)] ?? UNKNOWN;
    tickvals.push(index);
    ticktext.push(integer(index) + (since === UNKNOWN ? "" : `<br>${elapsed(since)}`));
  }
  return { tickvals, ticktext, tickangle: 0 };
}

function detailText(marks, widest) {
  if (widest === 1) return "Each mark is one step.";
  const covers = `A mark covers up to ${integer(widest)} steps`;
  if (marks.some(({ buckets: [from, to] }) => to - from > 1)) return `${covers}, and keeps their rare paths and slowest step.`;
  return `${covers}. For more detail, report again with --index ${marks[0].first}-${marks.at(-1).last}.`;
}

function timelineFigure(timeline, lines, range, width) {
  const { edges, lanes } = timeline;
  const marks = marksInView(edges, range, Math.max(width / 2.5, 200)).map((buckets) => {
    const [first, last] = [edges[buckets[0]], edges[buckets[1]] - 1];
    const [main, other] = ["main", "other"].map((group) => measureMark(lines, group, buckets));
    return { buckets, first, last, middle: (first + last) / 2, main, other };
  });
  const widest = Math.max(...marks.map((mark) => mark.last - mark.first + 1));
  const pixel = (range[1] - range[0]) / Math.max(width - 136, 100);
  const paths = {
    height: 24 * lanes.length,
    traces: laneTraces(timeline, lines, marks, pixel),
    axis: axis("", {
      range: [lanes.length - 0.5, -0.5],
      tickvals: lanes.map((_, row) => row),
      ticktext: lanes.map((lane) => `${laneName(lane)} `),
      tickfont: { color: page.colours.ink },
      showgrid: false,
    }),
  };
  const panels = [paths, ...measurePanels(timeline, lines, marks, range, widest > 1 || lines.length > 1)];
  const height = panels.reduce((sum, panel) => sum + panel.height + PANEL_GAP, -PANEL_GAP);
  const title = `Step, and time since the first${timeline.lines.length > 1 ? ` on rank ${lines[0].rank}` : ""}`;
  const layout = {
    height: height + 96,
    margin: { l: 124, r: 12, t: 30, b: 66 },
    barmode: "overlay",
    showlegend: true,
    xaxis: axis(title, { range, fixedrange: false, anchor: "free", position: 0, ...stepTicks(edges, lines[0], range, width - 136) }),
  };
  let top = height;
  const traces = panels.flatMap((panel, place) => {
    const number = place ? place + 1 : "";
    layout[`yaxis${number}`] = { ...panel.axis, domain: [(top - panel.height) / height, top / height] };
    top -= panel.height + PANEL_GAP;
    return panel.traces.map((trace) => ({ ...trace, yaxis: `y${number}` }));
  });
  return { traces, layout, detail: detailText(marks, widest) };
}

function timelineChart(timeline) {
  const [rank, step] = [byId("timeline-rank"), byId("timeline-step")];
  const lines = () => (rank.value === "" ? timeline.lines : [timeline.lines[rank.value]]);
  const chart = new Zoomable("timeline", () => timeline.edges, (range, width) => timelineFigure(timeline, lines(), range, width));
  const goTo = (index) => chart.show([index - 25.5, index + 25.5]);
  rank.onchange = () => chart.draw();
  step.onchange = () => step.value !== "" && step.reportValidity() && goTo(step.valueAsNumber);
  for (const link of document.querySelectorAll("button.step")) {
    link.onclick = () => {
      [rank.value, step.value] = ["", link.dataset.step];
      goTo(step.valueAsNumber);
      chart.element.scrollIntoView({ block: "nearest" });
    };
  }
  return () => chart.draw();
}
