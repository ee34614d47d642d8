// The charts of the model: each operator in each layer, and each operator's bandwidth.

const LAYER_LABELS = 170; // pixels
const THINNEST_CELL = 5;

// A tenth off the median shows clearly, and twice or half of it is the end of the scale.
function ratioColours() {
  const { compute, communication, not_visible: grey } = page.colours;
  const slower = [[0.57, faded(communication, 0.5)], [0.75, faded(communication, 0.8)], [1, communication]];
  const faster = [[0, compute], [0.25, faded(compute, 0.8)], [0.43, faded(compute, 0.5)]];
  return [...faster, [0.5, faded(grey, 0.36)], ...slower];
}

function drawLayers(element, { first_layer: first, layers, layers_per_cell: per, whole, operators }) {
  const rows = [whole, ...operators];
  const cells = whole.ns.length;
  const width = widthOf(element);
  // Where the layers do not fit side by side, they run down the page.
  const upright = (width - LAYER_LABELS) / cells < THINNEST_CELL;
  const place = (cell) => {
    const [low, high] = [first + cell * per, first + Math.min((cell + 1) * per, layers) - 1];
    return `${low === high ? "layer" : "the slowest of layers"} ${between(low, high)}`;
  };
  const grid = (value) =>
    upright ? whole.ns.map((_, cell) => rows.map((row) => value(row, cell))) : rows.map((row) => row.ns.map((_, cell) => value(row, cell)));
  const hover = (row, cell) =>
    `<b>${row.name}</b>, ${place(cell)}<br>` +
    (row.ns[cell] === null ? "no such kernel" : `${inUs(row.ns[cell])}, ${(row.ns[cell] / row.median_ns).toFixed(2)}× the median`);
  const thickness = upright ? Math.min(Math.max(780 / cells, THINNEST_CELL), 14) : Math.min((width - LAYER_LABELS) / cells, 60);
  const gap = thickness < 10 ? 0 : thickness < 20 ? 1 : 2;
  const [along, across] = upright ? ["y", "x"] : ["x", "y"];
  const height = upright ? Math.max(cells * thickness, 100) : 24 * rows.length;
  const above = upright ? LAYER_LABELS - 20 : 0;
  const trace = {
    type: "heatmap",
    // The edges of the cells, which unlike their middles also give the width of a lone one.
    [along]: Array.from({ length: cells + 1 }, (_, cell) => first + cell * per - 0.5),
    z: grid((row, cell) => (row.ns[cell] === null ? null : Math.log2(row.ns[cell] / row.median_ns))),
    zmin: -1,
    zmax: 1,
    [`${along}gap`]: gap,
    [`${across}gap`]: 2,
    colorscale: ratioColours(),
    colorbar: {
      orientation: "h",
      ...{ x: 0, xanchor: "left", y: 1 + above / height, yanchor: "bottom", xpad: 0, ypad: 8 },
      ...{ lenmode: "pixels", len: Math.min(width - LAYER_LABELS - 30, 260), thickness: 8, outlinewidth: 0 },
      tickvals: [-1, 0, 1],
      ticktext: ["≤ ½×", "median", "≥ 2×"],
      ticklabeloverflow: "allow",
    },
    hovertext: grid(hover),
  };
  const every = roundUp((per * (upright ? 30 : 34)) / thickness);
  const tickvals = [];
  for (let layer = Math.ceil(first / every) * every; layer < first + layers; layer += every) tickvals.push(layer);
  const range = [first - 0.5, first + cells * per - 0.5];
  const names = { showgrid: false, ticks: "", tickvals: rows.map((_, row) => row), ticktext: rows.map((row) => `${row.name} · ${decimal(Number((row.median_ns / 1e3).toPrecision(3)))} µs `) };
  const numbers = { showgrid: false, tickvals: tickvals.length ? tickvals : [first] };
  const axes = upright
    ? { xaxis: axis("", { ...names, tickangle: -90, side: "top", automargin: false }), yaxis: axis("Layer", { ...numbers, range: range.reverse() }) }
    : {
        xaxis: axis("Layer", { ...numbers, range, domain: [0, Math.min((cells * thickness) / (width - LAYER_LABELS), 1)] }),
        yaxis: axis("", { ...names, range: [rows.length - 0.5, -0.5] }),
      };
  const rule = { type: "line", [`${along}ref`]: `${along} domain`, [`${along}0`]: 0, [`${along}1`]: 1, [`${across}0`]: 0.5, [`${across}1`]: 0.5 };
  return draw(element, [trace], {
    height: height + above + 100,
    margin: { l: 56, r: 12, t: above + 50, b: 50 },
    shapes: [{ ...rule, line: { color: page.colours.soft, width: 1 } }],
    ...axes,
  });
}

const BANDWIDTH_LOOKS = {
  null: ["Achieved", "compute", ""],
  above_peak: ["Over the peak: a cache, or a wrong estimate", "communication", "x"],
  arithmetic: ["May be bound by arithmetic", "not_visible", "."],
  other_width: ["In doubt: its kernel is for weights of another width", "communication", "."],
};

function drawBandwidth(element, { peak: peakRate, bars: rows }) {
  const { colours } = page;
  const peak = peakRate / 1e9;
  const narrow = widthOf(element) < 600;
  // One wild estimate should not flatten the rest. Its label says that it is cut.
  const drawn = (rate) => Math.min(rate / 1e9, 1.15 * peak);
  const placed = rows.map((row, y) => ({ ...row, y }));
  const bars = (name, own, marker) => ({
    ...{ type: "bar", orientation: "h", width: 0.62, name, marker },
    y: own.map((row) => row.y),
    hovertext: own.map((row) => `<b>${row.name}</b>, estimated<br>${literal(row.rate_text, 40)} GB/s, ${literal(row.share_text, 40)} of peak`),
  });
  const traces = Object.entries(BANDWIDTH_LOOKS).map(([caveat, [name, colour, shape]]) => {
    const own = placed.filter((row) => row.least !== null && String(row.caveat) === caveat);
    const pattern = { shape, size: 6, solidity: 0.25, fgcolor: colours.page, bgcolor: colours[colour] };
    return { ...bars(narrow ? name.split(":")[0] : name, own, { color: colours[colour], pattern }), x: own.map((row) => drawn(row.least)) };
  });
  const ranged = placed.filter((row) => row.most > row.least);
  const hatch = { shape: "/", size: 6, solidity: 0.3, fgcolor: colours.compute, bgcolor: colours.page };
  traces.push({
    ...bars("Somewhere in this range", ranged, { color: colours.compute, pattern: hatch, line: { width: 1, color: colours.compute } }),
    base: ranged.map((row) => drawn(row.least)),
    x: ranged.map((row) => drawn(row.most) - drawn(row.least)),
  });
  const labelOf = (row) =>
    literal(row.share_text, 40) +
    ({ above_peak: " ▲", arithmetic: narrow ? "" : ", arithmetic" }[row.caveat] ?? "") +
    (drawn(row.most) < row.most / 1e9 ? " (cut)" : "");
  const labels = placed.map((row) => ({
    ...{ x: row.least === null ? 0 : drawn(row.most), y: row.y, xanchor: "left", xshift: 3, showarrow: false, bgcolor: colours.page, borderpad: 0 },
    text: row.least === null ? "<i>not known</i>" : labelOf(row),
    font: { color: row.least === null ? colours.soft : colours.ink },
  }));
  const line = { type: "line", x0: peak, x1: peak, yref: "paper", y0: 0, y1: 1, line: { color: colours.ink, width: 1, dash: "dash" } };
  const peakLabel = { x: peak, y: 1, yref: "paper", yanchor: "bottom", showarrow: false, text: `Peak: ${integer(peak)} GB/s`, font: { color: colours.ink } };
  const shown = traces.filter((trace) => trace.y.length);
  // Each label needs its room to the right of its bar.
  const room = widthOf(element) - (narrow ? 125 : 190);
  const end = Math.max(peak / (1 - 45 / room), ...labels.map(({ x, text }) => x / Math.max(1 - (7 * text.length + 6) / room, 0.4)));
  const top = 30 + 20 * (narrow ? shown.length : 1);
  return draw(element, shown, {
    height: top + 50 + 24 * rows.length,
    margin: { l: 56, r: 12, t: top, b: 50 },
    barmode: "overlay",
    showlegend: true,
    legend: { orientation: narrow ? "v" : "h", x: 0, y: 1 + 20 / (24 * rows.length), yanchor: "bottom", itemclick: false, itemdoubleclick: false },
    shapes: [line],
    annotations: [...labels, peakLabel],
    xaxis: axis("GB/s, estimated", { range: [0, end] }),
    yaxis: axis("", {
      range: [rows.length - 0.5, -0.5],
      showgrid: false,
      tickvals: placed.map((row) => row.y),
      ticktext: rows.map((row) => `${row.name}${narrow || row.ns === null ? "" : ` · ${(row.ns / 1e6).toFixed(2)} ms`} `),
    }),
  });
}
