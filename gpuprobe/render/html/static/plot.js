// What all charts share: colours, axes, drawing and zooming.

const byId = (id) => document.getElementById(id);
const PRINT_WIDTH = 680;
const page = { printing: false, synthetic: false, partNames: {}, colours: {} };

function readColours() {
  const probe = document.body.appendChild(document.createElement("span"));
  const names = ["page", "panel", "rule", "ink", "soft", "compute", "communication"];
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
  const time = isBound && !ns ? "not known" : `${isBound ? "≥ " : ""}${duration(ns)}`;
  return `${page.partNames[part]}: ${time}`;
}

function axis(title, more = {}) {
  const { rule } = page.colours;
  return {
    title: { text: title, standoff: 8, font: { size: 12 } },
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

function draw(element, traces, layout) {
  const { colours } = page;
  const font = { family: getComputedStyle(document.body).fontFamily, size: 12, color: colours.soft };
  // A picture of one chart must say so too.
  const stamp = { text: "SYNTHETIC", font: { size: 9 }, showarrow: false, xref: "paper", yref: "paper" };
  const stamps = page.synthetic ? [{ ...stamp, x: 0, y: 0, xanchor: "right", yanchor: "top", yshift: -34 }] : [];
  const whole = {
    width: widthOf(element),
    font,
    paper_bgcolor: colours.page,
    plot_bgcolor: colours.page,
    margin: { l: 56, r: 12, t: 30, b: 50 },
    legend: { orientation: "h", traceorder: "normal", x: 0, y: 1, yanchor: "bottom", itemclick: false, itemdoubleclick: false },
    hoverlabel: { bgcolor: colours.panel, bordercolor: colours.soft, align: "left", font: { ...font, color: colours.ink } },
    hovermode: "closest",
    ...layout,
    annotations: [...(layout.annotations ?? []), ...stamps],
  };
  const shown = traces.map((trace) => ({ hoverinfo: trace.hovertext ? "text" : "skip", ...trace }));
  return Plotly.react(element, shown, whole, { displayModeBar: false, showTips: false, doubleClick: false });
}

// A chart that is drawn afresh for each range of its x axis, so that zooming shows more.
class Zoomable {
  constructor(name, edges, figure) {
    Object.assign(this, { name, edges, figure, element: byId(`chart-${name}`), range: null });
    byId(`${name}-reset`).onclick = () => this.show(null);
  }

  show(range) {
    this.range = range;
    return this.draw();
  }

  async draw() {
    const edges = this.edges();
    const [first, end] = [edges[0] - 0.5, edges.at(-1) - 0.5];
    let range = [Math.max(this.range?.[0] ?? first, first), Math.min(this.range?.[1] ?? end, end)];
    if (range[0] >= range[1]) range = [first, end];
    const { traces, layout, detail } = this.figure(range, widthOf(this.element));
    byId(`${this.name}-detail`).textContent = detail;
    await draw(this.element, traces, { dragmode: "zoom", ...layout });
    if (this.listening) return;
    this.listening = true;
    this.element.on("plotly_doubleclick", () => this.show(null));
    this.element.on("plotly_relayout", (change) => {
      const moved = Object.keys(change).some((key) => key.startsWith("xaxis.range"));
      if (moved) this.show([...this.element.layout.xaxis.range]);
    });
  }
}
