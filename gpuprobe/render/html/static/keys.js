// Every figure that a chart shows on hover can be reached by keyboard too.

const ARROWS = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] };
const LEAPS = { PageUp: -10, PageDown: 10, Home: -Infinity, End: Infinity };
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

const withoutMarkup = (text) =>
  text.replaceAll("<br>", "; ").replace(/<\/?[bi]>/g, "").replace(/&#(\d+);/g, (_, code) => String.fromCharCode(code));

// A heat map gives the middles of its cells, their edges, or neither.
const middleOf = (places, cells, cell) => (!places ? cell : (places[cell] + places[cell + (places.length > cells)]) / 2);

// A series for each trace, and for each row of a heat map. `at` is a figure's place along it.
function seriesOf(chart) {
  return chart.data
    .flatMap((trace, curveNumber) => {
      if (!trace.hovertext || trace.meta?.repeats) return [];
      const subplot = `x${trace.yaxis ?? "y"}`;
      if (trace.type === "heatmap") {
        const [rows, columns] = [trace.hovertext.length, trace.hovertext[0].length];
        const cell = (text, x, y) => ({ text, at: x, subplot, point: { xval: middleOf(trace.x, columns, x), yval: middleOf(trace.y, rows, y) } });
        return trace.hovertext.map((row, y) => row.map((text, x) => cell(text, x, y)));
      }
      const places = trace.meta?.places ?? (trace.orientation === "h" ? trace.y : trace.x);
      const figure = (text, pointNumber) =>
        ({ text, at: Number(places[pointNumber]) || 0, subplot, point: [{ curveNumber, pointNumber }], step: trace.customdata?.[pointNumber] });
      return [trace.hovertext.map(figure)];
    })
    .filter((series) => series.length);
}

function followKeys(chart) {
  const readout = chart.nextElementSibling;
  const hint = readout.textContent;
  let [row, at, place] = [0, -Infinity, null];

  function move(down, along) {
    const all = seriesOf(chart);
    if (!all.length) return null;
    if (all.length === 1) [down, along] = [0, down || along];
    const isFirst = place === null;
    row = clamp(row + (isFirst ? 0 : down), 0, all.length - 1);
    const series = all[row];
    // Another series, or a zoom, has other figures: go on from the nearest.
    if (isFirst || down || series[place]?.at !== at) {
      const distances = series.map((figure) => Math.abs(figure.at - at));
      place = distances.indexOf(Math.min(...distances));
    }
    place = clamp(place + (isFirst && Math.abs(along) === 1 ? 0 : along), 0, series.length - 1);
    const figure = series[place];
    at = figure.at;
    readout.textContent = withoutMarkup(figure.text);
    Plotly.Fx.hover(chart, figure.point, figure.subplot);
    return figure;
  }

  chart.tabIndex = 0;
  chart.onblur = () => {
    [readout.textContent, place] = [hint, null];
    Plotly.Fx.unhover(chart);
  };
  chart.onkeydown = (event) => {
    const { key } = event;
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const zoom = chart.zoomable && { "+": 1 / 3, "=": 1 / 3, "-": 3, 0: Infinity }[key];
    if (key in ARROWS) move(...ARROWS[key]);
    else if (key in LEAPS) move(0, LEAPS[key]);
    else if (zoom) chart.zoomable.zoom(zoom, place === null ? null : at).then(() => move(0, 0));
    else if (key === "Enter" && place !== null && move(0, 0)?.step) openStep(...move(0, 0).step);
    else return;
    event.preventDefault();
  };
}
