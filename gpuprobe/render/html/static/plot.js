// What all charts share: colours, axes, drawing and zooming.

const byId = (id) => document.getElementById(id);
const PRINT_WIDTH = 680;
const LEGEND = { orientation: "h", traceorder: "normal", x: 0, y: 1, yanchor: "bottom", itemclick: false, itemdoubleclick: false };
// `followers` bring the chosen step into their chart's view.
const page = { printing: false, synthetic: false, partNames: {}, colours: {}, chosen: null, followers: [] };

function readColours() {
  const probe = document.body.appendChild(document.createElement("span"));
  const names = ["page", "panel", "rule", "ink", "soft", "link", "compute", "communication"];
  for (const name of [...names, "launches", "gpu_gaps", "host", "not_visible"]) {
    probe.style.color = `var(--${name})`;
    page.colours[name] = getComputedStyle(probe).color;
  }
  probe.remove();
}

const faded = (colour, alpha) => colour.replace("rgb(", "rgba(").replace(")", `, ${alpha})`);

// Neighbours in a stack differ in pattern as well as colour.
const PART_LOOKS = {
  compute: ["compute", ""],
  transfer: ["communication", ""],
  waiting: ["communication", "/"],
  unsplit: ["communication", "."],
  launches: ["launches", ""],
  gpu_gaps: ["gpu_gaps", "\\"],
  host: ["host", ""],
  not_visible: ["not_visible", "x"],
};

function partMarker(part, outlined = true) {
  const [colour, shape] = PART_LOOKS[part];
  const { colours } = page;
  const pattern = { shape, size: 6, solidity: 0.25, fgopacity: 0.85, fgcolor: colours.page };
  return {
    color: colours[colour],
    pattern: { ...pattern, bgcolor: colours[colour] },
    line: { width: outlined ? 1 : 0, color: colours.page },
  };
}

// A zero that is only a lower bound says nothing.
function partText(part, ns, isBound) {
  const time = isBound && !ns ? "not known" : `${isBound ? "≥ " : ""}${inMs(ns)}`;
  return `${page.partNames[part]}: ${time}`;
}

function axis(title, more = {}) {
  const { rule } = page.colours;
  return {
    // plotly cannot keep a distance from no ticks.
    title: { text: title, standoff: more.tickvals?.length === 0 ? undefined : 8, font: { size: 12 } },
    gridcolor: rule,
    linecolor: rule,
    zeroline: false,
    automargin: true,
    fixedrange: true,
    separatethousands: true,
    exponentformat: "none",
    ...more,
  };
}

// 1, 2 or 5 times a power of ten.
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(Math.max(value, 1)));
  return power * [1, 2, 5, 10].find((digit) => digit * power >= value);
}

// From zero, unless the largest values would flatten the rest.
function scaleFor(values) {
  const positive = values.filter((value) => value > 0);
  const [low, high] = [Math.min(...positive), Math.max(...positive, 0)];
  if (!high || high < 10 * median(positive)) return { type: "linear", range: [0, high * 1.18 || 1] };
  const [bottom, top] = [Math.log10(low), Math.log10(high)];
  const tickvals = [];
  for (let power = Math.floor(bottom); power <= top + 1; power++) {
    tickvals.push(...(top - bottom > 2.6 ? [1] : [1, 3]).map((digit) => digit * 10 ** power));
  }
  const margin = (top - bottom) / 7;
  return { type: "log", range: [bottom - margin, top + margin], tickvals, ticktext: tickvals.map(decimal) };
}

const widthOf = (element) => (page.printing ? PRINT_WIDTH : element.clientWidth);

const INVISIBLE = { color: "rgba(0, 0, 0, 0)", line: { width: 0 } };

// Invisible bars as high as the panel, so that a mark answers wherever the pointer is on it.
function targets(spans, [low, high], [bottom, top], more) {
  const seen = spans.map(([from, to]) => [Math.max(from, low), Math.min(to, high)]);
  const [x, width] = [seen.map(([from, to]) => (from + to) / 2), seen.map(([from, to]) => to - from)];
  return { type: "bar", showlegend: false, marker: INVISIBLE, x, width, base: bottom, y: x.map(() => top - bottom), ...more };
}

// A band behind the chosen step, and its name above the chart.
function chosenBand(from, to, [low, high], text) {
  if (!page.chosen || to < low || from > high) return {};
  const { link } = page.colours;
  const [x0, x1] = [Math.max(from, low), Math.min(to, high)];
  const band = { name: "chosen", type: "rect", x0, x1, yref: "paper", y0: 0, y1: 1, line: { color: link, width: 1.5 } };
  const tint = { ...band, name: "tint", layer: "below", fillcolor: faded(link, 0.14) };
  const x = (x0 + x1) / 2;
  const xanchor = ["left", "center", "right"][clamp(Math.floor((3 * (x - low)) / (high - low)), 0, 2)];
  return { shapes: [tint, band], annotations: [chosenLabel(text, { x, xanchor, yref: "paper", y: 1, yanchor: "bottom" })] };
}

const chosenLabel = (text, place) =>
  ({ name: "chosen", text, showarrow: false, font: { size: 11, color: page.colours.page }, bgcolor: page.colours.link, borderpad: 1, ...place });

// The chosen step's own figures, on a chart of the whole run.
function chosenMarkers(points, more) {
  if (!points.length) return [];
  const marker = { size: 10, symbol: "diamond", color: page.colours.link, line: { width: 1.5, color: page.colours.page } };
  const column = (name) => points.map((point) => point[name]);
  const name = `Step ${integer(page.chosen.index)}`;
  return [{ name, mode: "markers", cliponaxis: false, marker, x: column("x"), y: column("y"), hovertext: column("text").map((text) => `<b>${name}</b>, ${text}`), ...more }];
}

// A legend that leaves a line free beneath it, for the chosen step's name.
const raisedLegend = (height) => ({ ...LEGEND, y: 1 + 20 / height });

async function draw(element, traces, layout) {
  const { colours } = page;
  const font = { family: getComputedStyle(document.body).fontFamily, size: 12, color: colours.soft };
  const whole = {
    width: widthOf(element),
    font,
    paper_bgcolor: colours.page,
    plot_bgcolor: colours.page,
    margin: { l: 56, r: 12, t: 30, b: 50 },
    legend: LEGEND,
    hoverlabel: { bgcolor: colours.panel, bordercolor: colours.soft, align: "left", font: { ...font, color: colours.ink } },
    hovermode: "closest",
    ...layout,
  };
  const shown = traces.map((trace) => ({ hoverinfo: trace.hovertext ? "text" : "skip", ...trace }));
  const isNew = !element.data;
  const drawn = Plotly.react(element, shown, whole, { displayModeBar: false, showTips: false, doubleClick: false });
  if (isNew) followKeys(element);
  await drawn;
}

const DOUBLE_CLICK_MS = 320;

// A chart that is drawn afresh for each range of its x axis, so that zooming shows more.
class Zoomable {
  constructor(name, extent, narrowest, figure) {
    Object.assign(this, { name, extent, narrowest, figure, element: byId(`chart-${name}`), range: null });
    this.element.zoomable = this;
    byId(`${name}-reset`).onclick = () => this.show(null);
  }

  get shown() {
    const [first, end] = this.extent();
    const [low, high] = this.range ?? [first, end];
    const width = Math.min(Math.max(high - low, this.narrowest), end - first);
    const from = clamp((low + high - width) / 2, first, end - width);
    return [from, from + width];
  }

  show(range) {
    this.range = range;
    return this.draw();
  }

  zoom(factor, middle) {
    const [low, high] = this.shown;
    const [at, half] = [middle ?? (low + high) / 2, ((high - low) * factor) / 2];
    return this.show(Number.isFinite(half) ? [at - half, at + half] : null);
  }

  // Brings a step into view. A zoom shows its neighbours, and less than all of even a short run.
  reach(place, edges, zoom) {
    const [low, high] = this.shown;
    const bucket = bucketOf(edges, place);
    const near = Math.max(edges[bucket + 1] - edges[bucket] || 0, Math.min(Math.floor((edges.at(-1) - edges[0]) / 4), 25) + 0.5);
    const half = zoom ? near : (high - low) / 2;
    if (zoom || place < low || place > high) this.range = [place - half, place + half];
  }

  async draw() {
    const { traces, layout, detail } = this.figure(this.shown, widthOf(this.element));
    byId(`${this.name}-detail`).replaceChildren(...[detail].flat());
    await draw(this.element, traces, { dragmode: "zoom", ...layout });
    if (this.listening) return;
    this.listening = true;
    let click = 0;
    // The first click of a double one must not scroll the chart away.
    this.element.on("plotly_click", ({ points: [{ customdata: step }] }) => {
      clearTimeout(click);
      if (step) click = setTimeout(() => openStep(...step), DOUBLE_CLICK_MS);
    });
    this.element.on("plotly_doubleclick", () => {
      setTimeout(() => clearTimeout(click));
      this.show(null);
    });
    this.element.on("plotly_relayout", (change) => {
      const moved = Object.keys(change).some((key) => key.startsWith("xaxis.range"));
      if (moved) this.show([...this.element.layout.xaxis.range]);
    });
  }
}

const extentOf = (edges) => [edges[0] - 0.5, edges.at(-1) - 0.5];
