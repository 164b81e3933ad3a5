// Figures as text. One that the router does not know is a dash.

const UNKNOWN = "–";
const plain = new Intl.NumberFormat("en");
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export const count = (value) => (value == null ? UNKNOWN : plain.format(value));
export const roughly = (value) => compact.format(value);
export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
export const clock = (unixS) => new Date(unixS * 1000).toLocaleTimeString("en-GB");
export const workerName = (url) => url.replace(/^https?:\/\//, "");

/** Whole percentage points. Rounding must not turn a few misses into none. */
export const points = (share) => (share < 0.01 ? 0 : Math.min(Math.round(share * 100), share < 1 ? 99 : 100));

export function percent(share, wholePoints = points(share)) {
  if (share == null) return UNKNOWN;
  return share > 0 && !wholePoints ? "<1%" : `${wholePoints}%`;
}

/** Whole numbers in proportion to `amounts` that add up to `total`, by the largest remainders. */
export function apportion(total, amounts) {
  const sum = amounts.reduce((a, b) => a + b, 0);
  if (!sum) return amounts;
  const exact = amounts.map((amount) => (total * amount) / sum);
  const spare = total - exact.reduce((a, b) => a + Math.floor(b), 0);
  const raised = [...exact.keys()].sort((a, b) => (exact[b] % 1) - (exact[a] % 1)).slice(0, spare);
  return exact.map((value, position) => Math.floor(value) + raised.includes(position));
}

export function duration(seconds) {
  if (seconds == null) return UNKNOWN;
  if (seconds < 0.9995) return `${(seconds * 1000).toFixed(seconds > 0 && seconds < 0.00995 ? 1 : 0)} ms`;
  if (seconds < 120) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  if (seconds < 7200) return `${Math.floor(seconds / 60)} min`;
  return seconds < 172800 ? `${Math.floor(seconds / 3600)} h` : `${Math.floor(seconds / 86400)} days`;
}

const cents = new Intl.NumberFormat("en", { minimumFractionDigits: 2, maximumFractionDigits: 2 });
const crumbs = new Intl.NumberFormat("en", { maximumSignificantDigits: 2 });

/** In the unit of the operator's prices. A small cost must not read as none. */
export const money = (value) => (value > 0 && value < 0.095 ? crumbs : cents).format(value);
export const day = (time) => time.slice(0, 10);
export const minute = (time) => `${day(time)} ${time.slice(11, 16)}`;
