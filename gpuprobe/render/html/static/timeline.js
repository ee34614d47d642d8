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

function laneTraces(timeline, lines, marks, [low, high], pixel) {
  const traces = [];
  timeline.lanes.forEach((lane, row) => {
    const found = marks.flatMap((mark) => {
      const own = laneMark(timeline, lines, row, mark.buckets);
      const isInView = own && own.earliest - 0.5 < high && (own.steps === 1 ? own.first : lane.latest_index) + 0.5 > low;
      return isInView ? [{ mark, ...own }] : [];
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
    // A wide mark must not show a path before it began, or after it ended.
    const spans = found.map(({ mark, steps, first, earliest }) =>
      (steps === 1 ? [first - 0.5, first + 0.5] : [earliest - 0.5, Math.min(mark.last, lane.latest_index) + 0.5]).map((end) => clamp(end, low, high)));
    traces.push({
      type: "bar",
      name: laneName(lane),
      showlegend: false,
      x: spans.map(([from, to]) => (from + to) / 2),
      width: spans.map(([from, to]) => Math.max(to - from, 2 * pixel)),
      base: heights.map((height) => row - height / 2),
      y: heights,
      marker: { color, opacity: found.map(opacity), line: pixel < 1 / 8 && found.every(({ of }) => of === 1) ? { width: 1, color: page.colours.page } : { width: 0 } },
      hovertext: found.map(hover),
      customdata: found.map(({ first, rank }) => [first, rank]),
    });
    if (pixel < 1 / 4 || found.length > FEW_MARKS) return;
    const lone = found.filter(({ steps, first }, place) => steps < 4 * pixel && first >= low && spans[place][1] - first < 20 * pixel);
    const middle = (low + high) / 2;
    // A label that the edge would cut is left out, since it would read as another number.
    const label = ({ steps, first }) => {
      const text = ` ${steps > 1 ? `${integer(steps)} steps from` : "step"} ${integer(first)} `;
      return 6 * text.length * pixel < Math.max(first - low, high - first) ? text : "";
    };
    const crowded = (one, place) => place > 0 && one.first - lone[place - 1].first < 130 * pixel;
    traces.push({
      name: `lone ${laneName(lane)}`,
      mode: "markers+text",
      showlegend: false,
      cliponaxis: false,
      x: lone.map(({ first }) => first),
      y: lone.map(() => row),
      text: lone.map((one, place) => (crowded(one, place) ? "" : label(one))),
      textposition: lone.map(({ first }) => (first > middle ? "middle left" : "middle right")),
      textfont: { size: 11, color: page.colours.ink },
      marker: { color, size: 10, symbol: "diamond" },
      hovertext: lone.map(hover),
      customdata: lone.map(({ first, rank }) => [first, rank]),
      meta: { repeats: true },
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
  const { largest_captured: captured } = timeline;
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
  const line = { color: ink, width: 1, dash: "dash" };
  const limit = captured && { name: `Largest decode graph: ${integer(captured)}`, mode: "lines", x: range, y: [captured, captured], line };
  return [band, largest, limit].filter(Boolean);
}

const spanOf = ({ first, last }) => [first - 0.5, last + 0.5];

function slowestTrace(timeline, marks, group, more) {
  const known = marks.filter((mark) => mark[group].slowest);
  const hover = ({ first, last, [group]: { slowest, mean, least, most } }) =>
    `<b>step ${integer(slowest.index)}</b>, rank ${slowest.rank}: ${inMs(slowest.ns)}` +
    (first === last ? "" : `<br>the slowest of ${stepsText(first, last)},<br>whose mean is ${inMs(mean)}`) +
    (most === null ? "" : `<br>${between(least, most)} ${timeline.batch_unit}`) +
    (page.charts.clock && slowest.time !== UNKNOWN ? `<br>${first === last ? "at" : "at or after"} ${timeOfDay(slowest.time).join(" ")}` : "");
  return {
    mode: "markers",
    cliponaxis: false,
    x: known.map((mark) => mark[group].slowest.index),
    y: known.map((mark) => mark[group].slowest.ns / 1e6),
    hovertext: known.map(hover),
    customdata: known.map(({ [group]: { slowest } }) => [slowest.index, slowest.rank]),
    spans: known.map(spanOf),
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
  const panels = [];
  // `figures` is what the panel answers with, anywhere above or below a mark.
  const add = (title, height, traces, figures, values = traces.flatMap((trace) => trace.y)) => {
    const scale = scaleFor(values);
    const reach = scale.range.map((end) => (scale.type === "log" ? 10 ** end : end));
    const { spans, hovertext, customdata } = figures;
    const around = targets(spans, range, reach, { hovertext, customdata, meta: { repeats: traces.includes(figures) } });
    panels.push({ height, traces: [around, ...traces], axis: axis(title, { nticks: 5, ...scale }) });
  };
  const [batch, step] = timeline.main_is_decode ? ["Decode batch", "Decode step"] : ["Batch", "Step time"];
  if (timeline.batch_unit) {
    const sizes = [timeline.largest_captured, ...marks.flatMap(({ main }) => [main.least, main.most])];
    const known = marks.filter(({ main }) => main.most !== null);
    const figures = {
      spans: known.map(spanOf),
      hovertext: known.map(({ first, last, main }) => `${stepsText(first, last)}<br>${between(main.least, main.most)} ${timeline.batch_unit}`),
      customdata: known.map(({ first, main: { slowest } }) => (slowest ? [slowest.index, slowest.rank] : [first, timelineRank()])),
    };
    add(`${batch},<br>${timeline.batch_unit}`, 80, batchTraces(timeline, marks, range), figures, sizes);
    if (Math.max(...sizes) < 5) panels[0].axis.dtick = 1;
  }
  if (lines.some(({ main }) => main.with_time.some(Boolean))) {
    const means = marks.map(({ main }) => main.mean && main.mean / 1e6);
    const slowest = slowestTrace(timeline, marks, "main", { name: "Slowest step", showlegend: merged, marker: { size, color: ink } });
    const mean = levels(marks, means, { name: "Mean time", showlegend: merged, line: { color: compute, width: 1.5 } });
    add(`${step},<br>ms`, 120, [mean, slowest, ...outlierTraces(slowest, range)], slowest);
  }
  if (lines.some(({ other }) => other.slowest_ns.some((ns) => ns !== UNKNOWN))) {
    const marker = { size, color: not_visible, symbol: "square" };
    const slowest = slowestTrace(timeline, marks, "other", { name: "other", showlegend: false, marker });
    add("Other steps,<br>ms", 64, [slowest], slowest);
    panels.at(-1).axis.nticks = 3;
  }
  return panels;
}

// Under each index of a short run, the time since the first step, where a bucket begins there.
function stepTicks(edges, line, [low, high], width) {
  const apart = roundUp(((high - low) * 90) / width);
  const [tickvals, end] = [[], high - ((high - low) * 20) / width]; // plotly hides a label that overhangs
  for (let index = Math.abs(Math.ceil(low / apart)) * apart; index <= end; index += apart) tickvals.push(index);
  // On a phone, no round number may be in view.
  if (!tickvals.length) tickvals.push(Math.round((low + high) / 2));
  const ticktext = tickvals.map((index) => {
    const since = page.charts.clock ? UNKNOWN : line.time[edges.indexOf(index)] ?? UNKNOWN;
    return integer(index) + (since === UNKNOWN ? "" : `<br>${elapsed(since)}`);
  });
  return { tickvals, ticktext, tickangle: 0 };
}

// A server idles at times, so a tick stands only at a step whose time is known.
function clockAxis(edges, line, range, width) {
  const known = edges.map((index, bucket) => ({ index, seconds: line.time[bucket] })).filter(({ seconds }) => seconds > UNKNOWN);
  const ticks = spacedOut(known, ({ index }) => index, range, width, 96);
  const ticktext = clockTicks(ticks.map(({ seconds }) => seconds));
  const place = { overlaying: "x", anchor: "free", position: 0, range, showgrid: false, ticks: "outside", tickcolor: page.colours.rule };
  const whose = page.charts.timeline.lines.length > 1 ? ` on rank ${line.rank}` : "";
  return axis(`Time of day${whose}, ${page.charts.clock.zone}`, { ...place, showline: true, tickvals: ticks.map(({ index }) => index), ticktext, tickangle: 0 });
}

function detailText(marks, widest, keptFrom) {
  if (widest === 1) return "Each mark is one step.";
  const covers = `A mark covers up to ${integer(widest)} steps`;
  const dropped = marks[0].first < keptFrom ? ` Before step ${integer(keptFrom)}, the recording has dropped most single steps.` : "";
  if (marks.some(({ buckets: [from, to] }) => to - from > 1)) return `${covers}, and keeps their rare paths and slowest step.${dropped}`;
  if (marks.at(-1).last < keptFrom) return `${covers}.${dropped}`;
  return [`${covers}. For more detail, report again with `, code(`--index ${Math.max(marks[0].first, keptFrom)}-${marks.at(-1).last}`), `.${dropped}`];
}

function timelineFigure(timeline, lines, range, width) {
  const { edges, lanes } = timeline;
  const { clock } = page.charts;
  const marks = marksInView(edges, range, Math.max(width / 2.5, 200)).map((buckets) => {
    const [first, last] = [edges[buckets[0]], edges[buckets[1]] - 1];
    const [main, other] = ["main", "other"].map((group) => measureMark(lines, group, buckets));
    return { buckets, first, last, middle: (first + last) / 2, main, other };
  });
  const widest = Math.max(...marks.map((mark) => mark.last - mark.first + 1));
  const pixel = (range[1] - range[0]) / Math.max(width - 136, 100);
  const paths = {
    height: 24 * lanes.length,
    traces: laneTraces(timeline, lines, marks, range, pixel),
    axis: axis("", {
      range: [lanes.length - 0.5, -0.5],
      tickvals: lanes.map((_, row) => row),
      ticktext: lanes.map((lane) => `${laneName(lane)} `),
      tickfont: { color: page.colours.ink },
      showgrid: false,
    }),
  };
  const panels = [paths, ...measurePanels(timeline, lines, marks, range, widest > 1 || lines.length > 1)];
  const forIndexes = clock ? 44 : 0; // above the time of day
  const height = panels.reduce((sum, panel) => sum + panel.height + PANEL_GAP, forIndexes - PANEL_GAP);
  const title = clock ? "Step" : `Step, and time${timeline.lines.length > 1 ? ` on rank ${lines[0].rank}` : " since the first"}`;
  const index = lines.length > 1 ? page.chosen?.index : chosenIndexOn(lines[0].rank);
  const hasLegend = panels.some(({ traces }) => traces.some((trace) => trace.showlegend !== false));
  const above = !hasLegend ? 24 : width < 600 ? 90 : 50;
  const layout = {
    height: height + above + 66,
    margin: { l: 124, r: 12, t: above, b: 66 },
    barmode: "overlay",
    showlegend: true,
    legend: raisedLegend(height),
    xaxis: axis(title, { range, fixedrange: false, anchor: "free", position: forIndexes / height, ...stepTicks(edges, lines[0], range, width - 136) }),
    ...chosenBand(index - 0.5, index + 0.5, range, `step ${integer(index)}`),
  };
  let top = height;
  const traces = panels.flatMap((panel, place) => {
    const number = place ? place + 1 : "";
    layout[`yaxis${number}`] = { ...panel.axis, domain: [(top - panel.height) / height, top / height] };
    top -= panel.height + PANEL_GAP;
    return panel.traces.map((trace) => ({ ...trace, yaxis: `y${number}` }));
  });
  if (clock) {
    layout.xaxis2 = clockAxis(edges, lines[0], range, width - 136);
    // plotly draws no axis that has no trace.
    traces.push({ xaxis: "x2", x: [], y: [], showlegend: false });
    for (const band of layout.shapes ?? []) band.y0 = forIndexes / height;
  }
  return { traces, layout, detail: detailText(marks, widest, Math.max(...lines.map((line) => line.kept_from))) };
}

const timelineRank = () => (byId("timeline-rank").value === "" ? null : page.charts.timeline.lines[byId("timeline-rank").value].rank);

function timelineChart(timeline) {
  const rank = byId("timeline-rank");
  const lines = () => (rank.value === "" ? timeline.lines : [timeline.lines[rank.value]]);
  const chart = new Zoomable("timeline", () => extentOf(timeline.edges), 1, (range, width) => timelineFigure(timeline, lines(), range, width));
  rank.onchange = () => chart.draw();
  page.followers.push((zoom) => {
    if (timelineRank() !== page.chosen.rank) rank.value = "";
    chart.reach(page.chosen.index, timeline.edges, zoom);
  });
  return () => chart.draw();
}
