// The chosen step in words and tables, beside the median step.

const PAUSES = {
  capture: "A CUDA graph was captured",
  "torch-compile": "torch.compile ran",
  "triton-compile": "Triton compiled a kernel",
  "garbage-collection": "Python's garbage collector ran",
};
const COMMUNICATION_PARTS = ["transfer", "waiting", "unsplit"];
const NOTABLE_DIFFERENCE = 0.01; // of the step

const code = (text) => make("code", "", text);
const note = (...children) => make("p", "note", ...children);
const block = (id, title, ...children) => Object.assign(make("div", "", make("h3", "", title), ...children), { id });
const cell = (ns, isBound) => (ns === null || ns === undefined ? notKnown() : `${isBound ? "≥ " : ""}${milliseconds(ns)}`);
// Of the figures as they are shown, so that a row adds up.
const minus = (ns, other) => (Math.round(ns / 1e4) - Math.round(other / 1e4)) * 1e4;
const difference = (ns) => `${ns > 0 ? "+" : ns < 0 ? "−" : ""}${milliseconds(Math.abs(ns))}`;
const timeOf = ({ row }) => row.wall_ns ?? row.duration_ns ?? null;

function stepLink(text, index, rank, stay = false) {
  const link = make("button", "step", text);
  Object.assign(link.dataset, { step: index, rank }, stay ? { stay } : {});
  return link;
}

// On each rank that has it.
function medianStep() {
  const median = page.charts.close_ups.notable.find(({ role }) => role === "median");
  return median ? keptStep(median.index, median.rank) : [];
}

// If it is another step of the same kind. Ranks differ in their parts, so another's gives only a time.
function medianFor(own) {
  const usual = medianStep();
  const same = usual.find(({ row }) => row.rank === own.row.rank) ?? (usual.length > 0 && { row: usual[0].row });
  return same && same !== own && same.row.kind === own.row.kind ? same : null;
}

// Lower bounds cannot be subtracted.
function partDifference(part, own, median) {
  const [mine, usual] = [own.parts[part], median.parts[part]];
  return mine.lower_bound || usual.lower_bound ? null : minus(mine.ns, usual.ns);
}

function batchText({ requests, tokens, padded_tokens: padded }) {
  const sizes = [requests && counted(requests, "request"), tokens && counted(tokens, "token")].filter(Boolean);
  return sizes.join(", ") + (tokens && padded > tokens ? ` padded to ${integer(padded)}` : "");
}

function factsLine({ row }) {
  const launches = row.kernel_launches ?? null;
  const facts = [
    row.path ? laneName(row) : row.kind,
    row.draft_path && `draft ${row.draft_path}`,
    batchText(row),
    launches !== null && `${counted(row.graph_launches, "graph launch")}, ${counted(launches, "kernel launch")}`,
    row.time && `at ${row.time.slice(0, 23).replace("T", " ")} ${row.time.slice(26)}`,
    row.reason && `the engine's reason: ${printable(row.reason, 200)}`,
  ];
  return make("p", "run", facts.filter(Boolean).map((fact) => make("span", "", fact)));
}

function leadLine(own, median, isKept) {
  const [ns, usual] = [timeOf(own), median && timeOf(median)];
  if (ns === null) return isKept && make("p", "lead", "How long it took is not known.");
  const lead = make("p", "lead", "It took ", make("b", "", `${milliseconds(ns)} ms`), isKept && !own.parts && " on the host");
  if (usual) {
    const { rank, index } = median.row;
    const batchDiffers = ["requests", "tokens", "padded_tokens"].some((name) => own.row[name] && own.row[name] !== median.row[name]);
    const batch = batchDiffers && batchText(median.row);
    const link = stepLink("the median step", index, rank, true);
    lead.append(`, against ${milliseconds(usual)} ms for `, link, rank === own.row.rank ? "" : ` on rank ${rank}`, batch ? ` (${batch})` : "");
  }
  lead.append(medianStep().includes(own) ? ", and is the median step. " : ". ");
  if (own.parts && median?.parts && Math.abs(ns - usual) >= NOTABLE_DIFFERENCE * usual) {
    const sign = Math.sign(ns - usual);
    // Of a part that may hide in another, only what was seen is compared.
    const changes = Object.keys(own.parts).map((part) => [part, minus(own.parts[part].ns, median.parts[part].ns)]);
    const [part, change] = changes.reduce((a, b) => (sign * b[1] > sign * a[1] ? b : a));
    if (partDifference(part, own, median)) lead.append(`The largest difference is ${page.partNames[part]}, ${difference(change)} ms. `);
    const waits = page.chosen.ranks.filter(({ parts }) => parts && !parts.waiting.lower_bound);
    if (part === "waiting" && sign > 0 && waits.length > 1) {
      const { row, parts } = waits.reduce((a, b) => (b.parts.waiting.ns < a.parts.waiting.ns ? b : a));
      if (parts !== own.parts) lead.append(stepLink(`Rank ${row.rank}`, row.index, row.rank, true), ` waited least, ${milliseconds(parts.waiting.ns)} ms. `);
    }
  }
  for (const { row, pauses } of page.chosen.ranks.filter(({ pauses }) => pauses.length).slice(0, 3)) {
    for (const { kind, name, duration_ns: long, when } of pauses) {
      lead.append(`${PAUSES[kind]}${name ? ` (${printable(name, 100)})` : ""} on rank ${row.rank} ${when} this step${long ? `, for ${milliseconds(long)} ms` : ""}. `);
    }
  }
  return lead;
}

function shareBar(part, share) {
  const fill = make("span", `fill ${COMMUNICATION_PARTS.includes(part) ? "communication" : part} ${part}`);
  fill.style.width = `${100 * share}%`;
  return make("span", "track", share > 0 && fill);
}

const shownParts = (steps) =>
  Object.keys(PART_LOOKS).filter((part) => part !== "unsplit" || steps.some(({ parts }) => parts.unsplit.ns));

function partsTable(own, median) {
  const { wall_ns: wall } = own.row;
  const beside = (...cells) => (median ? cells : []);
  const rows = shownParts([own, median].filter(Boolean)).map((part) => {
    const { ns, lower_bound: isBound } = own.parts[part];
    const change = median && partDifference(part, own, median);
    return [
      page.partNames[part],
      cell(ns, isBound),
      ns === null ? "" : `${isBound ? "≥ " : ""}${percent(ns / wall)}`,
      shareBar(part, ns / wall),
      ...beside(median && cell(median.parts[part].ns, median.parts[part].lower_bound), change === null ? "" : difference(change)),
    ];
  });
  const usual = median?.row.wall_ns;
  const total = ["Whole step", cell(wall), "", "", ...beside(cell(usual), difference(minus(wall, usual)))];
  const after = own.row.duration_ns - wall;
  return block(
    "step-parts",
    "Its parts",
    table(["Part", "ms", "Share", null, ...beside("Median step", "Difference")], rows, total),
    own.row.edge && note("The step before it was not timed, so it may include a wait for work that was not recorded."),
    after >= NOTABLE_DIFFERENCE * wall && note(`Another ${milliseconds(after)} ms passed before the next step, which was not timed.`),
  );
}

function operatorsTable({ work }, median) {
  const usual = median?.work?.by_operator === work.by_operator ? median.work : null;
  const timeIn = ({ compute, compute_is_whole: isWhole }, name) => compute.find((row) => row[0] === name)?.[2] ?? (isWhole ? 0 : undefined);
  const gone = usual?.compute_is_whole && work.compute_is_whole ? usual.compute.filter(([name]) => !work.compute.some((row) => row[0] === name)) : [];
  const rows = [...work.compute, ...gone.map(([name]) => [name, 0, 0])].map(([name, count, ns]) => {
    const before = usual ? timeIn(usual, name) : undefined;
    const title = printable(page.names[name], 120);
    const beside = before === undefined ? ["", ""] : [cell(before), difference(minus(ns, before))];
    return [work.by_operator ? title : code(title), integer(count), cell(ns), ...(usual ? beside : [])];
  });
  const source = work.by_operator ? (work.operators_are_inferred ? " Operators are inferred from the order of the kernels." : "") : " No layers were found in this step.";
  return block(
    "step-operators",
    work.by_operator ? "Its operators" : "Its kernels, by name",
    table([work.by_operator ? "Operator" : "Kernel", "Calls", "ms", ...(usual ? ["Median step", "Difference"] : [])], rows),
    note(`Kernel time, summed over streams.${source}`),
  );
}

function collectivesTable({ work: { collectives }, parts }) {
  const rows = collectives?.map((row) =>
    [page.names[row.name], row.bytes === null ? notKnown() : bytes(row.bytes), integer(row.count), cell(row.ns), cell(row.transfer_ns), cell(row.wait_ns)]);
  const none = !rows ? "They cannot be listed, since some kernels of the step are hidden." : parts.unsplit.lower_bound ? "None was recognised." : "It ran none.";
  const shown = rows?.length
    ? [table(["Kind", "Size", "Calls", "ms", "Transfer", "Waiting"], rows), note("Kernel time, including what overlaps with compute.")]
    : [note(none)];
  return block("step-collectives", "Its collectives", shown);
}

function ranksTable({ ranks, rank: chosen }) {
  const timed = ranks.filter(({ parts }) => parts);
  const parts = timed.length ? shownParts(timed).filter((part) => timed.some((own) => own.parts[part].ns !== 0)) : [];
  const rows = ranks.map((own) => {
    const { rank, index, path } = own.row;
    const times = parts.map((part) => cell(own.parts?.[part].ns, own.parts?.[part].lower_bound));
    return [rank === chosen ? make("b", "", `${rank}`) : stepLink(`${rank}`, index, rank, true), integer(index), path, ...times, cell(timeOf(own))];
  });
  const lacking = page.charts.timeline.lines.length - ranks.length;
  return block(
    "step-ranks",
    "On each rank, in ms",
    table(["Rank", "Index", "Path", ...parts.map((part) => page.partNames[part]), "Whole step"], rows),
    lacking > 0 && note(ranks.length === page.charts.close_ups.most_ranks
      ? `To stay small, the page leaves out ${counted(lacking, "rank")}. It keeps those that spent least time in collectives, as a straggler does.`
      : `The page has no matching step for ${counted(lacking, "other rank")}.`),
  );
}

function lackOfRow(index, rank, again) {
  const { edges, lines, is_folded: isFolded, main_is_decode: isDecode } = page.charts.timeline;
  const [line, bucket] = [lines.find((one) => one.rank === rank), bucketOf(edges, index)];
  // Ranks slice a recording in their own places, so another bucket may hold this one's sums.
  const mayExist = line?.steps[bucket] || (line && isFolded && (edges[bucket + 1] - edges[bucket] > 1 || (bucket !== UNKNOWN && index < line.kept_from)));
  if (!mayExist) return note("This report has no such step. It may not have been chosen, or may not have finished.");
  const [steps, slowest] = [stepsText(edges[bucket], edges[bucket + 1] - 1), line.main.slowest_index[bucket]];
  const near = slowest !== UNKNOWN && [
    ` The slowest ${isDecode ? "decode " : ""}step of ${steps} is `,
    slowest === index ? "this one" : stepLink(`step ${integer(slowest)}`, slowest, rank),
    `, at ${milliseconds(line.main.slowest_ns[bucket])} ms.`,
  ];
  return index < line.kept_from
    ? note(`To stay within its size, the recording has dropped most single steps before step ${integer(line.kept_from)}, and kept their sums.`, near)
    : note(`To stay small, the page has only sums over ${steps}. For this step, run `, again, ".", near);
}

// What the page lacks of it, and how to get that.
function lackLine({ index, rank, own, isKept }) {
  const { timeline, stacks, close_ups: { most_ranks: mostRanks } } = page.charts;
  const again = code(`gpuprobe report INPUT --index ${index}${timeline.lines.length > mostRanks ? ` --rank ${rank}` : ""} -o step.html`);
  if (own?.work) return null;
  if (own?.parts) return note("To stay small, the page holds the kernels of only some steps. For this one's, run ", again, ".");
  if (!own) return lackOfRow(index, rank, again);
  if (own.row.kind === "empty") return note("It had no batch to run.");
  const timed = page.charts.close_ups.steps.flat().filter(({ row, work }) => work && row.rank === rank && laneName(row) === laneName(own.row));
  const nearest = timed.toSorted((a, b) => Math.abs(a.row.index - index) - Math.abs(b.row.index - index))[0]?.row.index;
  const like = nearest !== undefined && [" The nearest like it whose kernels are here is ", stepLink(`step ${integer(nearest)}`, nearest, rank), "."];
  const hasEveryTimedStep = !timeline.is_folded && stacks.every((stack) => stack.edges.at(-1) === stack.first_index.length);
  return (isKept && !(own.row.traced && timeline.is_folded)) || hasEveryTimedStep
    ? note("It was not timed, so its parts and kernels are not known.", like)
    : note("The page has no parts or kernels of it. If it was timed and the input still has them, ", again, " shows them.", like);
}

function showDetail() {
  const { chosen } = page;
  byId("step-detail").hidden = !chosen;
  if (!chosen) return;
  const { index, rank, own, ranks } = chosen;
  const several = page.charts.timeline.lines.length > 1 && rank !== undefined;
  const median = own && medianFor(own);
  const title = byId("step-title");
  // A link that is about to be replaced would take the keyboard's place with it.
  if (byId("step-detail").contains(document.activeElement) && document.activeElement.matches(".step")) title.focus({ preventScroll: true });
  title.replaceChildren(`Step ${integer(index)}${several ? ` on rank ${rank}` : ""}`, page.synthetic ? make("small", "", " SYNTHETIC") : "");
  for (const [id, other] of [["step-previous", neighbour(chosen, -1)], ["step-next", neighbour(chosen, 1)]]) {
    // Unlike a disabled button, it keeps the focus.
    byId(id).ariaDisabled = other === null;
    byId(id).onclick = () => other !== null && openStep(other, rank, { scroll: false });
  }
  byId("step-summary").replaceChildren(...[own && factsLine(own), own && leadLine(own, median, chosen.isKept), lackLine(chosen)].filter(Boolean));
  const apart = ranks.filter((one) => one.has_own_clock).map(({ row }) => row.rank);
  byId("step-clocks").textContent = apart.length ? `Times cannot be compared across clocks, and these ranks have another: ${apart.join(", ")}.` : "";
  const first = [own?.parts && partsTable(own, median?.parts && median), own?.work && collectivesTable(own)].filter(Boolean);
  const second = own?.work?.compute.length ? [operatorsTable(own, median)] : [];
  byId("step-tables").replaceChildren(...[first, second].filter((side) => side.length).map((side) => make("div", "", side)));
  byId("step-others").replaceChildren(chosen.isKept && several ? ranksTable(chosen) : "");
}
