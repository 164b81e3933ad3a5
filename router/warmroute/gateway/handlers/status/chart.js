// A column for each day, or each longer unit. A pointer, a finger or the arrow keys choose the one that is spelt out.

import { element, update } from "./elements.js";

const DAY_MS = 86400000;
const MOST_COLUMNS = 120;
const dateAfter = (days) => new Date(days * DAY_MS).toISOString().slice(0, 10);
const yearOf = (date) => Number(date.slice(0, 4));
// A unit's name, the number of the column that a date falls into, and a column's name. 1970 began on a Thursday.
const UNITS = [
  ["day", (date) => Date.parse(date) / DAY_MS, dateAfter],
  ["week", (date) => Math.floor((Date.parse(date) / DAY_MS + 3) / 7), (week) => `week of ${dateAfter(7 * week - 3)}`],
  ["month", (date) => 12 * yearOf(date) + Number(date.slice(5, 7)) - 1, (month) => `${Math.floor(month / 12)}-${String((month % 12) + 1).padStart(2, "0")}`],
  ["year", yearOf, String],
  ["century", (date) => Math.floor(yearOf(date) / 100), (century) => `${100 * century} to ${100 * century + 99}`],
];

let chosenName = null; // the reader's choice, which outlasts a refresh

/** `series` are [class, name, value of a row], from the bottom up. Returns the name of the unit. */
export function showChart(parent, { rows, first, last, format, series }) {
  if (!rows.length) {
    parent.replaceChildren(element("p.empty", "Nothing to draw."));
    return "day";
  }
  const ends = [first || rows[0].day, last || rows.at(-1).day];
  const [unit, numberOf, nameOf] = UNITS.find(([, number]) => number(ends[1]) - number(ends[0]) < MOST_COLUMNS);
  const [start, end] = ends.map(numberOf);
  const names = Array.from({ length: end - start + 1 }, (_, position) => nameOf(start + position));
  const values = names.map(() => series.map(() => 0));
  for (const row of rows) series.forEach(([, , value], part) => { values[numberOf(row.day) - start][part] += value(row); });
  const top = roundUp(Math.max(...values.map((parts) => parts.reduce((sum, part) => sum + part))));

  const columns = values.map((parts) => element("span.column", parts.map((part, position) => {
    const segment = element(`span.${series[position][0]}`);
    segment.style.height = `${(100 * part) / top}%`;
    return segment;
  })));
  const plot = element("div.plot", { tabindex: 0, role: "group", "aria-label": `Usage by ${unit}. The arrow keys choose one.` }, columns);
  const readout = element("p.readout", { "aria-live": "polite" });
  let chosen = 0;
  const choose = (position) => {
    columns[chosen].classList.remove("picked");
    chosen = Math.min(Math.max(position, 0), names.length - 1);
    columns[chosen].classList.add("picked");
    update(readout, element("b", names[chosen]), series.map(([kind, name], part) =>
      element("span", element(`span.swatch.${kind}`), `${name} ${format(values[chosen][part])}`)));
  };
  const pick = (position) => {
    choose(position);
    chosenName = names[chosen];
  };
  const point = ({ clientX }) => {
    const box = plot.getBoundingClientRect();
    pick(Math.floor(((clientX - box.left) / box.width) * names.length));
  };
  plot.addEventListener("pointermove", point);
  plot.addEventListener("pointerdown", point);
  plot.addEventListener("keydown", ({ key }) => pick(chosen + ({ ArrowLeft: -1, ArrowRight: 1 }[key] ?? 0)));
  choose(names.includes(chosenName) ? names.indexOf(chosenName) : numberOf(rows.at(-1).day) - start);
  const hadFocus = parent.contains(document.activeElement);
  parent.replaceChildren(
    element("div.axis.up", [top, top / 2, 0].map((value) => element("span", format(value)))),
    plot,
    element("div.axis.along", element("span", names[0]), names.length > 1 && element("span", names.at(-1))),
    readout);
  if (hadFocus) plot.focus({ preventScroll: true });
  return unit;
}

/** To a figure whose half is round too. */
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value || 1));
  return power * [1, 1.2, 1.6, 2, 3, 4, 6, 8, 10].find((factor) => power * factor >= value);
}
