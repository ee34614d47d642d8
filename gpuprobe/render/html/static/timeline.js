// The path, batch and time of every step.

const PATH_COLOURS = {
  full: "compute",
  graph: "compute",
  piecewise: "gpu_gaps",
  partial: "communication",
  eager: "communication",
};
const FEW_STEPS = 5;

function laneName({ kind, path }) {
  return kind === "unknown" || kind === path ? path : `${kind} · ${path}`;
}

// The ranks are never added together: a mark gives the figures of the rank with the most steps.
function laneMark(timeline, lines, lane, [from, to]) {
  let [most, ranks] = [null, 0];
  for (const line of lines) {
    const own = { rank: line.rank, steps: 0, of: 0 };
    for (let bucket = from; bucket < to; bucket++) {
      const steps = line.lane_steps[lane][bucket];
      if (steps) own.first ??= timeline.edges[bucket] + line.lane_first[lane][bucket];
      own.steps += steps;
      own.of += line.steps[bucket];
    }
    if (own.steps) ranks++;
    if (own.steps > (most?.steps ?? 0)) most = own;
  }
  return most && { ...most, ranks };
}

function measureMark(lines, group, [from, to]) {
  const mark = { least: null, most: null, slowest: null };
  const means = [];
  for (const line of lines) {
    const series = line[group];
    let [steps, ns] = [0, 0];
    for (let bucket = from; bucket < to; bucket++) {
      if (series.most_batch[bucket] !== UNKNOWN) {
        mark.least = Math.min(mark.least ?? Infinity, series.least_batch[bucket]);
        mark.most = Math.max(mark.most ?? 0, series.most_batch[bucket]);
      }
      if (!series.with_time[bucket]) continue;
      steps += series.with_time[bucket];
      ns += series.with_time[bucket] * series.mean_ns[bucket];
      if (series.slowest_ns[bucket] > (mark.slowest?.ns ?? -1)) {
        mark.slowest = { ns: series.slowest_ns[bucket], index: series.slowest_index[bucket], rank: line.rank };
      }
    }
    if (steps) means.push(ns / steps);
  }
  means.sort((a, b) => a - b);
  return { ...mark, mean: means[(means.length - 1) >> 1] ?? null };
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
    // The height gives the share of a mark's steps, and has a floor so that one step shows.
    const heights = found.map(({ steps, of }) => 0.3 + (0.42 * steps) / of);
    traces.push({
      type: "bar",
      name: laneName(lane),
      showlegend: false,
      x: found.map(({ mark, steps, first }) => (steps === 1 ? first : mark.middle)),
      width: found.map(({ mark, steps }) => Math.max(steps === 1 ? 1 : mark.last - mark.first + 1, 2 * pixel)),
      base: heights.map((height) => row - height / 2),
      y: heights,
      marker: { color, line: pixel < 1 / 8 && found.every(({ of }) => of === 1) ? { width: 1, color: page.colours.page } : { width: 0.6, color } },
      hovertext: found.map(hover),
    });
    if (pixel < 1 / 4 || found.length > FEW_STEPS) return;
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
      text: lone.map((one, place) => (crowded(one, place) ? "" : ` step ${integer(one.first)} `)),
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

function batchTraces(timeline, marks) {
  const { compute, not_visible } = page.colours;
  const hover = (group) => (mark) =>
    `${stepsText(mark.first, mark.last)}<br>${between(mark[group].least, mark[group].most)} ${timeline.batch_unit}`;
  const [main, other] = ["main", "other"].map((group) => marks.filter((mark) => mark[group].most !== null));
  return [
    {
      type: "bar",
      showlegend: false,
      x: main.map((mark) => mark.middle),
      width: main.map((mark) => mark.last - mark.first + 1),
      base: main.map((mark) => mark.main.least),
      y: main.map((mark) => mark.main.most - mark.main.least),
      marker: { color: faded(compute, 0.25), line: { width: 0 } },
    },
    levels(marks, marks.map((mark) => mark.main.most), { name: "batch", line: { color: compute, width: 1.5 } }),
    ...[[main, "main", { size: 1, color: compute }], [other, "other", { size: 5, color: not_visible, symbol: "square-open" }]].map(
      ([own, group, marker]) => ({
        mode: "markers",
        showlegend: false,
        x: own.map((mark) => mark.middle),
        y: own.map((mark) => mark[group].most),
        marker,
        hovertext: own.map(hover(group)),
      }),
    ),
  ].map((trace) => ({ ...trace, yaxis: "y2" }));
}

function timeTraces(timeline, marks, merged) {
  const { compute, ink, not_visible } = page.colours;
  const slowest = (group, name, marker) => {
    const own = marks.filter((mark) => mark[group].slowest);
    return {
      name,
      mode: "markers",
      marker,
      cliponaxis: false,
      x: own.map((mark) => mark[group].slowest.index),
      y: own.map((mark) => mark[group].slowest.ns / 1e6),
      hovertext: own.map(({ first, last, [group]: { slowest: step, mean } }) =>
        `<b>step ${integer(step.index)}</b>, rank ${step.rank}: ${duration(step.ns)}` +
        (first === last ? "" : `<br>the slowest of ${stepsText(first, last)}, whose mean is ${duration(mean)}`)),
    };
  };
  const noun = timeline.main_is_decode ? "decode step" : "step";
  const means = marks.map((mark) => mark.main.mean && mark.main.mean / 1e6);
  return [
    levels(marks, means, { name: `Mean ${noun}`, showlegend: merged, line: { color: compute, width: 1.5 } }),
    slowest("main", merged ? `Slowest ${noun}` : `A ${noun}`, { size: marks.length > 80 ? 4 : 6, color: ink }),
    slowest("other", merged ? "Largest or slowest other step" : "Another kind of step", { size: 5, color: not_visible, symbol: "square-open" }),
  ].map((trace) => ({ ...trace, yaxis: "y3" }));
}

// Under each index, the time since the first step, where a bucket begins there.
function stepTicks(edges, line, [low, high], width) {
  const apart = roundUp(((high - low) * 110) / width);
  const [tickvals, ticktext] = [[], []];
  for (let index = Math.abs(Math.ceil(low / apart)) * apart; index <= high; index += apart) {
    const since = line.since_first_ms[edges.indexOf(index)] ?? UNKNOWN;
    tickvals.push(index);
    ticktext.push(integer(index) + (since === UNKNOWN ? "" : `<br>${elapsed(since)}`));
  }
  return { tickvals, ticktext, tickangle: 0 };
}

function timelineFigure(timeline, lines, range, width) {
  const { edges, lanes, batch_unit: unit } = timeline;
  const marks = marksInView(edges, range, Math.max(width / 2.5, 200)).map((buckets) => {
    const [first, last] = [edges[buckets[0]], edges[buckets[1]] - 1];
    const [main, other] = ["main", "other"].map((group) => measureMark(lines, group, buckets));
    return { buckets, first, last, middle: (first + last) / 2, main, other };
  });
  const widest = Math.max(...marks.map((mark) => mark.last - mark.first + 1));
  const hasTimes = lines.some((line) => [line.main, line.other].some((group) => group.with_time.some(Boolean)));
  const batches = unit ? batchTraces(timeline, marks) : [];
  const times = hasTimes ? timeTraces(timeline, marks, widest > 1 || lines.length > 1) : [];

  const [laneHeight, gap] = [24 * lanes.length, 22];
  const [batchHeight, timeHeight] = [unit ? 120 : 0, hasTimes ? 140 : 0];
  const height = laneHeight + batchHeight + timeHeight + gap * (Boolean(unit) + hasTimes);
  const batchBottom = timeHeight + gap * hasTimes;
  const captured = unit && timeline.largest_captured;
  const sizes = marks.flatMap(({ main, other }) => [main.least, main.most, other.most]);
  const batchScale = scaleFor([...sizes, captured]);
  const title = `Step, and time since the first${timeline.lines.length > 1 ? ` on rank ${lines[0].rank}` : ""}`;
  const layout = {
    height: height + 96,
    margin: { l: 124, r: 12, t: 30, b: 66 },
    barmode: "overlay",
    xaxis: axis(title, { range, fixedrange: false, anchor: "free", position: 0, ...stepTicks(edges, lines[0], range, width) }),
    yaxis: axis("", {
      domain: [1 - laneHeight / height, 1],
      range: [lanes.length - 0.5, -0.5],
      tickvals: lanes.map((_, row) => row),
      ticktext: lanes.map((lane) => `${laneName(lane)} `),
      tickfont: { color: page.colours.ink },
      showgrid: false,
    }),
  };
  if (unit) {
    layout.yaxis2 = axis(`Batch, ${unit}`, { domain: [batchBottom / height, (batchBottom + batchHeight) / height], ...batchScale });
    if (batchScale.range[1] < 6 && batchScale.type === "linear") layout.yaxis2.dtick = 1;
  }
  if (hasTimes) {
    layout.yaxis3 = axis("Step time, ms", { domain: [0, timeHeight / height], ...scaleFor(times.flatMap((trace) => trace.y)) });
  }
  if (captured) {
    const line = { color: page.colours.ink, width: 1, dash: "dash" };
    batches.push({ name: `Largest captured size: ${integer(captured)}`, mode: "lines", x: range, y: [captured, captured], yaxis: "y2", line });
  }
  const pixel = (range[1] - range[0]) / Math.max(width - 136, 100);
  return {
    traces: [...laneTraces(timeline, lines, marks, pixel), ...batches, ...times],
    layout,
    detail: widest > 1 ? `A mark covers up to ${integer(widest)} steps, and keeps their rare paths and slowest step.` : "Each mark is one step.",
  };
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
