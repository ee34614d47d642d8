// The parts of each timed step, stacked.

function stackHover(mark) {
  const parts = Object.keys(mark.ns).filter((part) => mark.ns[part] || (mark.bound[part] && part !== "unsplit"));
  const one = mark.steps === 1;
  return [
    `<b>${stepsText(mark.first, mark.last)}</b>: ${one ? inMs(mark.slowestNs) : `means of ${integer(mark.steps)} timed`}`,
    ...(mark.clock === undefined ? [] : [timeOfDay(mark.clock).join(" ")]),
    ...parts.reverse().map((part) => partText(part, mark.ns[part], mark.bound[part])),
    ...(one ? [] : [`Slowest: step ${integer(mark.slowestIndex)}, ${inMs(mark.slowestNs)}`]),
    ...(mark.atEdge ? [`${one ? "It" : "One"} may include a wait for<br>work that was not recorded.`] : []),
  ].join("<br>");
}

// Where the chosen step is, or would be if it were among these.
function chosenPlace(stack) {
  const index = chosenIndexOn(stack.rank);
  const bucket = stack.first_index.findLastIndex((first) => first <= index);
  const [from, to] = [stack.edges[bucket], stack.edges[bucket + 1]];
  if (!(index <= stack.last_index[bucket])) return { index, from: to, to, isAbsent: true };
  return { index, from, to };
}

function chosenInStack(stack, range) {
  if (!page.chosen) return {};
  const { index, from, to, isAbsent } = chosenPlace(stack);
  return chosenBand(from - 0.5, to - 0.5, range, `step ${integer(index)}${isAbsent ? ", not among these" : ""}`);
}

function stackFigure(stack, range, width) {
  const marks = marksInView(stack.edges, range, Math.max(width / 5, 60)).map((buckets) => stackMark(stack, buckets));
  const x = marks.map((mark) => mark.x);
  const gap = marks.length > 60 ? 0 : 0.18;
  const traces = Object.keys(stack.mean_ns)
    .filter((part) => marks.some((mark) => mark.ns[part]))
    .map((part) => ({
      type: "bar",
      name: page.partNames[part],
      x,
      y: marks.map((mark) => mark.ns[part] / 1e6 || null),
      width: marks.map((mark) => mark.steps - gap),
      marker: partMarker(part, gap > 0),
    }));
  const widest = Math.max(...marks.map((mark) => mark.steps));
  traces.push({
    name: "Slowest step",
    mode: "markers",
    showlegend: widest > 1,
    x,
    y: marks.map((mark) => mark.slowestNs / 1e6),
    marker: { size: 4, color: page.colours.ink, opacity: widest > 1 ? 1 : 0 },
  });
  const top = (Math.max(...marks.map((mark) => mark.slowestNs)) / 1e6) * 1.05 || 1;
  const spans = marks.map((mark) => [mark.x - mark.steps / 2, mark.x + mark.steps / 2]);
  const customdata = marks.map((mark) => [mark.slowestIndex, stack.rank]);
  traces.push(targets(spans, range, [0, top], { hovertext: marks.map(stackHover), customdata }));
  const ticks = spacedOut(marks, (mark) => mark.x, range, width - 70, stack.clock_s ? 110 : 80);
  const times = stack.clock_s ? clockTicks(ticks.map((mark) => mark.clock)) : [];
  // A lone step should not fill the page.
  const spare = stack.edges.at(-1) < 8 ? (8 - stack.edges.at(-1)) / 2 : 0;
  const layout = {
    height: width < 600 ? 400 : 340,
    legend: raisedLegend(230),
    ...chosenInStack(stack, range),
    barmode: "stack",
    hovermode: "x",
    showlegend: true,
    xaxis: axis(`Timed ${stack.kind === "unknown" ? "" : `${stack.kind} `}steps of rank ${stack.rank}`, {
      range: [range[0] - spare, range[1] + spare],
      fixedrange: false,
      showgrid: false,
      tickangle: 0,
      tickvals: ticks.map((mark) => mark.x),
      ticktext: ticks.map((mark, place) => [integer(mark.first), ...times.slice(place, place + 1)].join("<br>")),
    }),
    yaxis: axis("ms", { range: [0, top] }),
  };
  const detail = widest > 1 ? `A bar is the mean of up to ${integer(widest)} steps, and a dot their slowest.` : "Each bar is one step.";
  return { traces, layout, detail };
}

function stackChart(stacks) {
  const series = byId("stack-series");
  const chart = new Zoomable("stack", () => extentOf(stacks[series.value].edges), 1, (range, width) => stackFigure(stacks[series.value], range, width));
  series.onchange = () => chart.show(null);
  page.followers.push((zoom) => {
    const { index, rank, own } = page.chosen;
    const alike = stacks.findIndex((stack) => stack.rank === rank && stack.kind === (own?.row.kind ?? stack.kind));
    const wanted = String(placeInStacks(index, rank)?.series ?? (alike < 0 ? series.value : alike));
    if (stacks[wanted].kind !== stacks[series.value].kind) chart.range = null;
    series.value = wanted;
    const { from, to } = chosenPlace(stacks[wanted]);
    chart.reach(Math.floor((from + to - 1) / 2), stacks[wanted].edges, zoom);
  });
  return () => chart.draw();
}
