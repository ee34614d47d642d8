// Unpacks plotly.js and the series, draws the charts, and follows the theme, the width and print.

const root = document.documentElement;

async function unpack(id) {
  const text = atob(byId(id).textContent);
  const packed = new Uint8Array(text.length);
  for (let place = 0; place < text.length; place++) packed[place] = text.charCodeAt(place);
  return new Response(new Blob([packed]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
}

function painters({ charts, layers, bandwidth }) {
  const plain = (name, paint, series) => {
    const element = byId(`chart-${name}`);
    return element && (() => paint(element, series));
  };
  return [
    plain("bandwidth", drawBandwidth, bandwidth),
    plain("layers", drawLayers, layers),
    charts.timeline && timelineChart(charts.timeline),
    charts.timeline && showDetail,
    charts.timeline && kernelChart(),
    charts.stacks.length > 0 && stackChart(charts.stacks),
    plain("ranks", drawRanks, charts.ranks),
    plain("waiting", drawWaiting, charts.waiting),
    plain("sizes", drawSizes, charts.allreduce_sizes),
    plain("graphs", drawGraphs, charts.graphs),
    plain("startup", drawStartup, charts.startup),
  ].filter(Boolean);
}

function followSurroundings(paint) {
  let [width, timer, folded] = [root.clientWidth, 0, []];
  byId("theme").onchange = paint;
  matchMedia("(prefers-color-scheme: dark)").onchange = paint;
  new ResizeObserver(() => {
    if (width === root.clientWidth) return;
    width = root.clientWidth;
    clearTimeout(timer);
    timer = setTimeout(paint, 100);
  }).observe(root);
  addEventListener("toggle", fitTables, true);
  onbeforeprint = () => {
    folded = [...document.querySelectorAll("details:not([open])")];
    for (const fold of folded) fold.open = true;
    page.printing = true;
    paint();
  };
  onafterprint = () => {
    for (const fold of folded) fold.open = false;
    page.printing = false;
    paint();
  };
}

async function start() {
  root.dataset.theme = byId("theme").value;
  for (const link of HAS_ADDRESS ? [] : document.querySelectorAll("a[href^='#']")) {
    link.onclick = (event) => {
      event.preventDefault();
      byId(link.getAttribute("href").slice(1)).scrollIntoView();
    };
  }
  const [library, series] = await Promise.all([unpack("library"), unpack("series")]);
  // The page's policy lets this run by its hash.
  document.head.append(Object.assign(document.createElement("script"), { textContent: library }));
  const { part_names: partNames, synthetic, ...drawn } = JSON.parse(series);
  Object.assign(page, { partNames, synthetic, charts: drawn.charts, names: drawn.charts.close_ups?.names });
  const all = painters(drawn);
  // The page of one step is there to show it.
  const edges = page.charts.timeline?.edges ?? [];
  if (edges.at(-1) - edges[0] === 1) page.chosen = findStep(edges[0]);
  page.paint = () => {
    root.dataset.theme = page.printing ? "light" : byId("theme").value;
    readColours();
    const painted = all.map((painter) => painter());
    fitTables();
    return Promise.all(painted);
  };
  followSurroundings(page.paint);
  await page.paint();
  if (page.charts.timeline) await followChoice();
}

start().then(
  () => (root.dataset.charts = "drawn"),
  (error) => {
    root.dataset.charts = "failed";
    for (const chart of document.querySelectorAll(".chart:empty")) {
      chart.textContent = `This chart could not be drawn (${error}). It needs a browser from 2024 or later.`;
    }
    throw error;
  },
);
