// Joins the buckets that one mark of a chart covers, and the ranks that it shows.

const median = (values) => values.toSorted((a, b) => a - b)[(values.length - 1) >> 1] ?? null;

// Joins neighbouring buckets until about `most` marks show from `low` to `high`.
// Each mark is the numbers of its first bucket and of the one after its last.
function marksInView(edges, [low, high], most) {
  const width = roundUp((high - low) / most);
  const marks = [];
  for (let bucket = 0; bucket + 1 < edges.length; bucket++) {
    if (edges[bucket + 1] - 0.5 <= low || edges[bucket] - 0.5 >= high) continue;
    const last = marks.at(-1);
    const joins = last && Math.floor(edges[last[0]] / width) === Math.floor((edges[bucket + 1] - 1) / width);
    if (joins) last[1] = bucket + 1;
    else marks.push([bucket, bucket + 1]);
  }
  return marks;
}

// Those that lie far enough apart for labels of so many pixels, and not at the very end.
function spacedOut(items, placeOf, [low, high], width, pixels) {
  const apart = ((high - low) * pixels) / width;
  let last = -Infinity;
  const fits = (item) => placeOf(item) >= Math.max(low, last + apart) && placeOf(item) <= high - apart / 4;
  return items.filter((item) => fits(item) && ((last = placeOf(item)), true));
}

// A date stands under the first time of its day. Seconds are left out where minutes tell enough.
function clockTicks(seconds) {
  const times = seconds.map(timeOfDay);
  const length = seconds.length > 1 && seconds.every((time, place) => !place || time - seconds[place - 1] >= 600) ? 5 : 8;
  return times.map(([date, time], place) => time.slice(0, length) + (date === times[place - 1]?.[0] ? "" : `<br>${date}`));
}

// The ranks are never added together: a mark gives the figures of the rank with the most steps.
function laneMark(timeline, lines, lane, [from, to]) {
  let [most, ranks, earliest] = [null, 0, Infinity];
  for (const line of lines) {
    const own = { rank: line.rank, steps: 0, of: 0 };
    for (let bucket = from; bucket < to; bucket++) {
      const steps = line.lane_steps[lane][bucket];
      if (steps) own.first ??= timeline.edges[bucket] + line.lane_first[lane][bucket];
      own.steps += steps;
      own.of += line.steps[bucket];
    }
    if (own.steps) [ranks, earliest] = [ranks + 1, Math.min(earliest, own.first)];
    if (own.steps > (most?.steps ?? 0)) most = own;
  }
  return most && { ...most, ranks, earliest };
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
        mark.slowest = { ns: series.slowest_ns[bucket], index: series.slowest_index[bucket], rank: line.rank, time: line.time[bucket] };
      }
    }
    if (steps) means.push(ns / steps);
  }
  return { ...mark, mean: median(means) };
}

function stackMark(stack, [from, to]) {
  const { edges } = stack;
  const mark = { steps: edges[to] - edges[from], x: (edges[from] + edges[to] - 1) / 2, ns: {}, bound: {} };
  let slowest = from;
  for (let bucket = from; bucket < to; bucket++) {
    const weight = (edges[bucket + 1] - edges[bucket]) / mark.steps;
    for (const part in stack.mean_ns) {
      mark.ns[part] = (mark.ns[part] ?? 0) + weight * stack.mean_ns[part][bucket];
      mark.bound[part] ||= stack.lower_bound[part]?.[bucket] === 1;
    }
    mark.atEdge ||= stack.at_edge[bucket] === 1;
    if (stack.slowest_ns[bucket] > stack.slowest_ns[slowest]) slowest = bucket;
  }
  const [first, last] = [stack.first_index[from], stack.last_index[to - 1]];
  return { ...mark, first, last, clock: stack.clock_s?.[from], slowestNs: stack.slowest_ns[slowest], slowestIndex: stack.slowest_index[slowest] };
}
