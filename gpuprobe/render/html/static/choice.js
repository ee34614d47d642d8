// Which step is chosen: by a link, a click, a key, "Go to step" or the address.

// A frame in a notebook has none, and its links would count from the notebook's.
const HAS_ADDRESS = location.protocol !== "about:";

const bucketOf = (edges, index) => (index < edges.at(-1) ? edges.findLastIndex((edge) => edge <= index) : UNKNOWN);

// Where a step lies among a rank's timed ones, if it was timed.
function placeInStacks(index, rank) {
  for (const [series, stack] of page.charts.stacks.entries()) {
    const bucket = stack.rank === rank ? stack.first_index.findLastIndex((first) => first <= index) : UNKNOWN;
    const [first, last] = [stack.first_index[bucket], stack.last_index[bucket]];
    // Only the ends of a bucket with gaps are known to be in it.
    const isWhole = last - first + 1 === stack.edges[bucket + 1] - stack.edges[bucket];
    if (index === first || index === last || (isWhole && index < last)) return { series, stack, bucket, isAlone: first === last };
  }
  return null;
}

// What the charts' series know of a step whose kernels the page does not hold.
function stepInSeries(index, line) {
  const { edges, lanes, batch_unit: unit } = page.charts.timeline;
  const bucket = bucketOf(edges, index);
  const known = (value) => (value === UNKNOWN ? null : value);
  const own = { row: { rank: line.rank, index }, pauses: [] };
  if (line.steps[bucket] && edges[bucket + 1] - edges[bucket] === 1) {
    const { kind, path } = lanes.find((lane, row) => lane.kind !== "draft" && line.lane_steps[row][bucket]);
    const measure = (name) => known(Math.max(line.main[name][bucket], line.other[name][bucket]));
    Object.assign(own.row, { kind, path, duration_ns: measure("slowest_ns"), [unit]: measure("most_batch") });
  }
  const timed = placeInStacks(index, line.rank);
  if (timed?.isAlone) {
    const { ns, bound, slowestNs, atEdge } = stackMark(timed.stack, [timed.bucket, timed.bucket + 1]);
    const part = (name) => [name, { ns: bound[name] && !ns[name] ? null : ns[name], lower_bound: bound[name] }];
    own.parts = Object.fromEntries(Object.keys(ns).map(part));
    Object.assign(own.row, { kind: timed.stack.kind, wall_ns: slowestNs, edge: atEdge });
  }
  return own.row.kind ? own : null;
}

// Only the steps that are kept show whether two ranks count alike.
function countAlike(rank, other) {
  const pairs = page.charts.close_ups.steps.map((step) => [rank, other].map((one) => step.find(({ row }) => row.rank === one)?.row.index));
  const both = pairs.filter((pair) => !pair.includes(undefined));
  return rank === other || (both.length > 0 && both.every(([mine, theirs]) => mine === theirs));
}

// The next step that the report has on a rank, going one way or the other.
function neighbour({ index, rank }, way) {
  const { edges, lines } = page.charts.timeline;
  const steps = lines.find((line) => line.rank === rank)?.steps ?? [];
  let bucket = bucketOf(edges, index + way);
  while (steps[bucket] === 0) bucket += way;
  return steps[bucket] ? clamp(index + way, edges[bucket], edges[bucket + 1] - 1) : null;
}

function keptStep(index, rank) {
  return page.charts.close_ups.steps.find((step) => step.some(({ row }) => row.index === index && row.rank === rank));
}

// With no rank given, one that a link names is preferred, and then one whose kernels are kept.
function findStep(index, wanted) {
  const { timeline, close_ups: { notable } } = page.charts;
  const bucket = bucketOf(timeline.edges, index);
  const holders = timeline.lines.filter((line) => line.steps[bucket]).map((line) => line.rank);
  const rank = wanted ?? notable.find((step) => step.index === index)?.rank ?? holders.find((own) => keptStep(index, own)) ?? holders[0];
  const kept = keptStep(index, rank);
  const ranks = kept ?? timeline.lines.filter((line) => countAlike(rank, line.rank)).map((line) => stepInSeries(index, line)).filter(Boolean);
  return { index, rank, ranks, isKept: Boolean(kept), own: ranks.find(({ row }) => row.rank === rank) };
}

// The same step may have another index on another rank.
const chosenOn = (rank) => page.chosen?.ranks.find(({ row }) => row.rank === rank);
const chosenIndexOn = (rank) => chosenOn(rank)?.row.index ?? page.chosen?.index;

async function openStep(index, rank = null, { zoom = false, scroll = true } = {}) {
  page.chosen = index === null ? null : findStep(index, rank);
  byId("timeline-step").value = index ?? "";
  const address = page.chosen ? `#step=${index}${page.chosen.rank === undefined ? "" : `&rank=${page.chosen.rank}`}` : "#step";
  if (HAS_ADDRESS) history.replaceState(null, "", address);
  for (const follow of page.chosen ? page.followers : []) follow(zoom);
  await page.paint();
  if (!page.chosen || !scroll) return;
  byId("step-title").focus({ preventScroll: true });
  // The chart above it stays in view where there is room for both.
  const top = (id) => byId(id).getBoundingClientRect().top;
  const below = document.querySelector("header").getBoundingClientRect().bottom;
  scrollBy(0, Math.max(top("timeline-controls") - Math.max(below, 0) - 8, top("step-title") - innerHeight + 240));
}

function followChoice() {
  const input = byId("timeline-step");
  const go = (scroll) => input.value !== "" && input.reportValidity() && openStep(input.valueAsNumber, timelineRank(), { zoom: true, scroll });
  // Its arrows and Tab change it too, and must not lose the keyboard's place.
  input.onchange = () => go(false);
  input.onkeydown = (event) => {
    if (event.key !== "Enter") return;
    event.preventDefault();
    go(true);
  };
  addEventListener("click", ({ target }) => {
    const { step, rank, stay } = target.closest("button[data-step]")?.dataset ?? {};
    if (step) openStep(Number(step), rank ? Number(rank) : null, { zoom: !stay, scroll: !stay });
  });
  byId("step-close").onclick = () => {
    input.focus({ preventScroll: true });
    openStep(null);
  };
  onhashchange = () => {
    const [, index, rank] = location.hash.match(/^#step=(\d{1,15})(?:&rank=(\d{1,9}))?$/) ?? [];
    return index && openStep(Number(index), rank ? Number(rank) : null, { zoom: true });
  };
  return onhashchange();
}
