// Numbers and names as the charts spell them.

const UNKNOWN = -1;
const INTEGERS = new Intl.NumberFormat("en-US", { maximumFractionDigits: 0 });
const DECIMALS = new Intl.NumberFormat("en-US", { maximumSignificantDigits: 4 });
const integer = (value) => INTEGERS.format(value);
const decimal = (value) => DECIMALS.format(value);
const counted = (count, noun) => `${integer(count)} ${noun}${count === 1 ? "" : noun.endsWith("ch") ? "es" : "s"}`;
const between = (low, high) => (low === high ? integer(low) : `${integer(low)}–${integer(high)}`);
const stepsText = (first, last) => `${first === last ? "step" : "steps"} ${between(first, last)}`;

const HUNDREDTHS = new Intl.NumberFormat("en-US", { minimumFractionDigits: 2, maximumFractionDigits: 2 });
const milliseconds = (ns) => (ns > 0 && ns < 5e3 ? "<0.01" : HUNDREDTHS.format(ns / 1e6));
const percent = (share) => (share > 0 && share < 0.005 ? "<1%" : share < 1 && share >= 0.995 ? ">99%" : `${Math.round(100 * share)}%`);

// Times that stand together share one unit, that of the chart's axis or else of the main one.
const inMs = (ns) => `${milliseconds(ns).replace("<", "&#60;")} ms`;
const inUs = (ns) => `${ns >= 1e7 ? integer(ns / 1e3) : decimal(ns / 1e3)} µs`;
const inSeconds = (ns) => `${decimal(ns / 1e9)} s`;
const unitFor = (ns) => (ns >= 1e6 ? inMs : inUs);

// As [date, time]. The clock's seconds are local ones, so they are spelled as UTC's.
function timeOfDay(seconds) {
  const [date, time] = new Date((page.charts.clock.origin_s + seconds) * 1e3).toISOString().split("T");
  return [date, time.slice(0, 8)];
}

function elapsed(ms) {
  if (ms < 1e5) return `+${Number((ms / 1e3).toFixed(ms < 1e4 ? 3 : 2))} s`;
  const seconds = Math.floor(ms / 1e3);
  const two = (value) => String(Math.floor(value) % 60).padStart(2, "0");
  return `+${Math.floor(seconds / 3600)}:${two(seconds / 60)}:${two(seconds)}`;
}

function bytes(size) {
  const [unit, scale] = size >= 2 ** 20 ? ["MiB", 2 ** 20] : size >= 1024 ? ["KiB", 1024] : ["B", 1];
  return `${decimal(size / scale)} ${unit}`;
}

// Control characters, bidi marks and lone surrogates are spelled out.
function printable(text, most) {
  const characters = [...text];
  return (characters.slice(0, most).join("") + (characters.length > most ? "…" : ""))
    .replace(/[\p{C}\p{Zl}\p{Zp}]/gu, (c) => `\\u${c.codePointAt(0).toString(16).padStart(4, "0")}`);
}

// plotly reads tags and entities in every label, so an input's text goes through this. It reads
// %{...} only in templates, which no chart here uses.
const literal = (text, most) => printable(text, most).replace(/[&<>]/g, (c) => `&#${c.charCodeAt(0)};`);
