// The charts of the whole run: ranks, waiting, message sizes, graphs and start-up.

function rankAxis(ranks) {
  const every = Math.ceil(ranks.length / 32);
  const rows = ranks.map((_, row) => row).filter((row) => row % every === 0);
  const ticktext = rows.map((row) => `rank ${ranks[row].rank} `);
  return axis("", { range: [ranks.length - 0.5, -0.5], tickvals: rows, ticktext, showgrid: false });
}

function drawRanks(element, ranks) {
  const traces = Object.keys(ranks[0].parts)
    .filter((part) => ranks.some(({ parts }) => parts[part].ns))
    .map((part) => ({
      type: "bar",
      orientation: "h",
      name: page.partNames[part],
      y: ranks.map((_, row) => row),
      x: ranks.map(({ parts }) => parts[part].ns / 1e6 || null),
      marker: partMarker(part),
      hovertext: ranks.map(({ rank, parts }) => `rank ${rank}<br>${partText(part, parts[part].ns, parts[part].lower_bound)}`),
    }));
  const walls = ranks.map(({ rank }, y) => ({ rank, y, ns: chosenOn(rank)?.row.wall_ns })).filter(({ ns }) => ns);
  traces.push(...chosenMarkers(walls.map(({ rank, y, ns }) => ({ x: ns / 1e6, y, text: `rank ${rank}: ${inMs(ns)}` })), { orientation: "h" }));
  const height = (widthOf(element) < 600 ? 130 : 84) + Math.min(26 * ranks.length, 640);
  return draw(element, traces, { height, barmode: "stack", bargap: 0.3, showlegend: true, xaxis: axis("ms"), yaxis: rankAxis(ranks) });
}

function drawWaiting(element, { ranks, positions, positions_per_cell: per }) {
  const firsts = Array.from({ length: Math.ceil(positions / per) }, (_, cell) => cell * per);
  const waits = ranks.map((rank) => firsts.map((_, cell) => rank.wait_ns_by_position[cell] ?? UNKNOWN));
  const place = (cell) => between(firsts[cell], Math.min(firsts[cell] + per, positions) - 1);
  const { communication } = page.colours;
  const trace = {
    type: "heatmap",
    x: firsts.map((first) => first + (per - 1) / 2),
    z: waits.map((row) => row.map((ns) => (ns === UNKNOWN ? null : ns / 1e3))),
    zmin: 0,
    zmax: waits.flat().reduce((a, b) => Math.max(a, b), 1) / 1e3,
    ygap: ranks.length > 32 ? 0 : 3,
    // No wait at all is still tinted: only what was not matched is blank.
    colorscale: [[0, faded(communication, 0.14)], [1, communication]],
    colorbar: { title: { text: "Wait, µs", font: { size: 12 }, side: "right" }, nticks: 4, thickness: 10, outlinewidth: 0, len: 1, ypad: 0 },
    hovertext: waits.map((row, r) =>
      row.map((ns, cell) => `rank ${ranks[r].rank}, collective ${place(cell)}<br>${ns === UNKNOWN ? "not matched" : `waits ${inUs(ns)} on average`}`)),
  };
  const longest = ranks.flatMap(({ rank }, y) => {
    const [x, ns] = chosenOn(rank)?.work?.longest_wait ?? [];
    return ns && x < positions ? [{ x, y, text: `rank ${rank}<br>waits longest in collective ${integer(x)}: ${inUs(ns)}` }] : [];
  });
  return draw(element, [trace, ...chosenMarkers(longest, { orientation: "h", name: `Longest wait in step ${integer(page.chosen?.index)}` })], {
    height: 80 + Math.max(Math.min(27 * ranks.length, 640), 90),
    showlegend: longest.length > 0,
    xaxis: axis("Collective, in order", { range: [-0.5, firsts.length * per - 0.5], showgrid: false, dtick: roundUp(positions / 8), tick0: 0 }),
    yaxis: rankAxis(ranks),
  });
}

function drawSizes(element, { sizes }) {
  const { communication, ink } = page.colours;
  const x = sizes.map((size) => size.median_bytes);
  const name = (size) => bytes(size.least_bytes) + (size.most_bytes > size.least_bytes ? ` – ${bytes(size.most_bytes)}` : "");
  const whole = {
    name: "Median, with p10–p90",
    mode: "markers",
    x,
    y: sizes.map((size) => size.median_ns / 1e3),
    error_y: {
      type: "data",
      symmetric: false,
      array: sizes.map((size) => (size.p90_ns - size.median_ns) / 1e3),
      arrayminus: sizes.map((size) => (size.median_ns - size.p10_ns) / 1e3),
      thickness: 1,
      width: 3,
      color: communication,
    },
    marker: { size: 8, color: communication },
    hovertext: sizes.map((size) => `${name(size)}: median ${inUs(size.median_ns)}<br>p10–p90 ${inUs(size.p10_ns)} to ${inUs(size.p90_ns)}<br>${counted(size.count, "allreduce")}`),
  };
  const split = sizes.filter((size) => size.transfer_ns !== null);
  const transfer = {
    name: "Transfer alone",
    mode: "markers",
    x: split.map((size) => size.median_bytes),
    y: split.map((size) => size.transfer_ns / 1e3),
    marker: { size: 7, color: ink, symbol: "diamond-open" },
    hovertext: split.map((size) => `${name(size)}: median ${inUs(size.transfer_ns)} of transfer`),
  };
  const { allreduces, allreduce_bytes: sum, allreduce_ns: ns } = page.chosen?.own?.row ?? {};
  const text = `the mean of ${counted(allreduces, "allreduce")}<br>${bytes(sum / allreduces)}: ${inUs(ns / allreduces)}`;
  const own = sum && ns ? [{ x: sum / allreduces, y: ns / allreduces / 1e3, text }] : [];
  const every = [...x, ...own.map((point) => point.x)];
  const [low, high] = [Math.floor(Math.log2(Math.min(...every)) - 0.5), Math.ceil(Math.log2(Math.max(...every)) + 0.5)];
  const tickvals = [];
  for (let power = low; power <= high; power += Math.ceil((high - low) / (widthOf(element) < 400 ? 3 : 5))) tickvals.push(2 ** power);
  const range = [low - 0.2, high + 0.2].map((power) => power * Math.log10(2));
  return draw(element, [whole, transfer, ...chosenMarkers(own)], {
    height: 260,
    showlegend: true,
    xaxis: axis("Message size", { type: "log", range, tickvals, ticktext: tickvals.map(bytes) }),
    yaxis: axis("µs", scaleFor([...sizes.flatMap((size) => [size.p10_ns / 1e3, size.p90_ns / 1e3]), ...transfer.y, ...own.map((point) => point.y)])),
  });
}

function drawGraphs(element, { sizes }) {
  const { compute, communication } = page.colours;
  const x = sizes.map((size) => integer(size.tokens));
  const hovertext = sizes.map((size) =>
    `<b>${counted(size.tokens, "token")}</b><br>replayed in ${counted(size.steps, "step")}` +
    (size.steps ? `<br>${decimal(size.mean_tokens)} real tokens on average,<br>so ${(100 * size.padding).toFixed(1)}% is padding` : ""));
  const roomy = widthOf(element) / sizes.length > 48;
  const bars = { type: "bar", x, hovertext, textposition: "outside", constraintext: "none", textfont: { size: 10 }, cliponaxis: false, width: Math.min(0.7, sizes.length / 16) };
  const padding = sizes.map((size) => (size.steps ? 100 * size.padding : null));
  const steps = sizes.map((size) => size.steps);
  const traces = [
    { ...bars, y: steps, text: roomy ? steps.map((count) => (count ? integer(count) : "unused")) : [], marker: { color: compute } },
    { ...bars, y: padding, text: roomy ? padding.map((share) => (share === null ? "" : `${share.toFixed(1)}%`)) : [], yaxis: "y2", meta: { repeats: true }, marker: { color: communication } },
  ];
  const { path, padded_tokens: padded } = page.chosen?.own?.row ?? {};
  const used = ["full", "piecewise", "graph"].includes(path) ? sizes.findIndex((size) => size.tokens === padded) : UNKNOWN;
  return draw(element, traces, {
    ...(used === UNKNOWN ? {} : chosenBand(used - 0.5, used + 0.5, [-0.5, sizes.length - 0.5], `step ${integer(page.chosen.index)}`)),
    height: 300,
    hovermode: "x",
    showlegend: false,
    margin: { l: 56, r: 12, t: 24, b: 50 },
    xaxis: axis("Captured size, tokens", { type: "category", anchor: "y2", showgrid: false }),
    yaxis: axis("Steps replayed", { domain: [0.46, 1], range: [0, 1.15 * Math.max(...steps, 4)] }),
    yaxis2: axis("Padding, %", { domain: [0, 0.36], range: [0, 1.3 * Math.max(...padding, 10)] }),
  });
}

function drawStartup(element, { phases }) {
  const ranks = [...new Set(phases.flatMap(({ spans }) => spans.map((span) => span.rank)))].sort((a, b) => a - b);
  const thickness = 0.76 / ranks.length;
  const spans = phases.flatMap(({ name, spans: own }, row) =>
    own.map((span) => ({ ...span, name, y: row - 0.38 + thickness * (ranks.indexOf(span.rank) + 0.5) })));
  const [ended, open] = [spans.filter((span) => span.duration_ns !== null), spans.filter((span) => span.duration_ns === null)];
  const hover = (span) =>
    `<b>${literal(span.name, 80)}</b><br>rank ${span.rank}: ${span.duration_ns === null ? "never ended" : inSeconds(span.duration_ns)}`;
  const { compute, communication } = page.colours;
  const traces = [
    {
      type: "bar",
      orientation: "h",
      showlegend: false,
      y: ended.map((span) => span.y),
      base: ended.map((span) => span.start_ns / 1e9),
      x: ended.map((span) => span.duration_ns / 1e9),
      width: thickness * 0.6,
      marker: { color: compute, line: { color: compute, width: 0.6 } },
      hovertext: ended.map(hover),
    },
    {
      name: "Began, and never ended",
      mode: "markers",
      y: open.map((span) => span.y),
      x: open.map((span) => span.start_ns / 1e9),
      marker: { color: communication, size: 10, symbol: "triangle-right" },
      hovertext: open.map(hover),
    },
  ];
  const ticktext = phases.map(({ name, median_ns: ns }) => `${literal(name, 24)}${ns === null ? "" : ` · ${inSeconds(ns)}`} `);
  return draw(element, traces, {
    height: 80 + phases.length * Math.min(22 + 2.5 * ranks.length, 60),
    showlegend: open.length > 0,
    xaxis: axis("Seconds", { rangemode: "tozero" }),
    yaxis: axis("", { range: [phases.length - 0.5, -0.5], tickvals: phases.map((_, row) => row), ticktext, showgrid: false }),
  });
}
