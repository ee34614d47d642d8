// Numbers and names as the charts spell them.

const UNKNOWN = -1;
const INTEGERS = new Intl.NumberFormat("en-US", { maximumFractionDigits: 0 });
const DECIMALS = new Intl.NumberFormat("en-US", { maximumSignificantDigits: 4 });
const integer = (value) => INTEGERS.format(value);
const decimal = (value) => DECIMALS.format(value);
const counted = (count, noun) => `${integer(count)} ${noun}${count === 1 ? "" : "s"}`;
const between = (low, high) => (low === high ? integer(low) : `${integer(low)}–${integer(high)}`);
const stepsText = (first, last) => `${first === last ? "step" : "steps"} ${between(first, last)}`;

function duration(ns) {
  const [unit, size] = ns >= 1e9 ? ["s", 1e9] : ns >= 1e5 ? ["ms", 1e6] : ["µs", 1e3];
  return `${decimal(ns / size)} ${unit}`;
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

// plotly reads tags and entities in every label, so an input's text goes through this. It reads
// %{...} only in templates, which no chart here uses.
function literal(text, most) {
  const characters = [...text];
  return (characters.slice(0, most).join("") + (characters.length > most ? "…" : ""))
    .replace(/[\p{C}\p{Zl}\p{Zp}]/gu, (c) => `\\u${c.codePointAt(0).toString(16).padStart(4, "0")}`)
    .replace(/[&<>]/g, (c) => `&#${c.charCodeAt(0)};`);
}
