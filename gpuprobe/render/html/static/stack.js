// The parts of each timed step, stacked.

function stackHover(mark) {
  const parts = Object.keys(mark.ns).filter((part) => mark.ns[part] || (mark.bound[part] && part !== "unsplit"));
  const one = mark.steps === 1;
  return [
    `<b>${stepsText(mark.first, mark.last)}</b>: ${one ? duration(mark.slowestNs) : `means of ${integer(mark.steps)} timed`}`,
    ...parts.reverse().map((part) => partText(part, mark.ns[part], mark.bound[part])),
    ...(one ? [] : [`Slowest: step ${integer(mark.slowestIndex)}, ${duration(mark.slowestNs)}`]),
    ...(mark.atEdge ? [`${one ? "It" : "One"} may include a wait for work that was not recorded.`] : []),
  ].join("<br>");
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
    hovertext: marks.map(stackHover),
  });
  const every = Math.ceil((marks.length * 80) / width);
  const ticks = marks.filter((_, place) => place % every === 0);
  // A lone step should not fill the page.
  const spare = stack.edges.at(-1) < 8 ? (8 - stack.edges.at(-1)) / 2 : 0;
  const layout = {
    height: 330,
    barmode: "stack",
    hovermode: "x",
    showlegend: true,
    xaxis: axis(`Timed ${stack.kind === "unknown" ? "" : `${stack.kind} `}steps of rank ${stack.rank}, by index`, {
      range: [range[0] - spare, range[1] + spare],
      fixedrange: false,
      showgrid: false,
      tickangle: 0,
      tickvals: ticks.map((mark) => mark.x),
      ticktext: ticks.map((mark) => integer(mark.first)),
    }),
    yaxis: axis("ms", { range: [0, (Math.max(...marks.map((mark) => mark.slowestNs)) / 1e6) * 1.05 || 1] }),
  };
  const detail = widest > 1 ? `A bar is the mean of up to ${integer(widest)} steps, and a dot their slowest.` : "Each bar is one step.";
  return { traces, layout, detail };
}

function stackChart(stacks) {
  const series = byId("stack-series");
  const chart = new Zoomable("stack", () => stacks[series.value].edges, (range, width) => stackFigure(stacks[series.value], range, width));
  series.onchange = () => chart.show(null);
  return () => chart.draw();
}
