// A column for each day. A pointer, a finger or the arrow keys choose the day whose figures are spelt out.

import { element, update } from "./elements.js";
import { day } from "./format.js";

const DAY_MS = 86400000;
const MOST_DAYS = 366;

/** `series` are [class, name, value of a row], from the bottom up. */
export function showChart(parent, { rows, first, last, format, series }) {
  if (!rows.length) return parent.replaceChildren(element("p.empty", "Nothing to draw."));
  const endMs = Date.parse(last) || Date.parse(rows.at(-1).day);
  const dayCount = Math.min((endMs - (Date.parse(first) || Date.parse(rows[0].day))) / DAY_MS + 1, MOST_DAYS);
  const days = Array.from({ length: dayCount }, (_, position) => day(new Date(endMs - (dayCount - 1 - position) * DAY_MS).toISOString()));
  const byDay = new Map(rows.map((row) => [row.day, row]));
  const values = days.map((name) => series.map(([, , value]) => (byDay.has(name) ? value(byDay.get(name)) : 0)));
  const top = roundUp(Math.max(...values.map((parts) => parts.reduce((sum, part) => sum + part))));

  const columns = values.map((parts) => element("span.column", parts.map((part, position) => {
    const segment = element(`span.${series[position][0]}`);
    segment.style.height = `${(100 * part) / top}%`;
    return segment;
  })));
  const plot = element("div.plot", { tabindex: 0, role: "group", "aria-label": "Usage by day. The arrow keys choose a day." }, columns);
  const readout = element("p.readout", { "aria-live": "polite" });
  let chosen = 0;
  const choose = (position) => {
    columns[chosen].classList.remove("picked");
    chosen = Math.min(Math.max(position, 0), days.length - 1);
    columns[chosen].classList.add("picked");
    update(readout, element("b", days[chosen]), series.map(([kind, name], part) =>
      element("span", element(`span.swatch.${kind}`), `${name} ${format(values[chosen][part])}`)));
  };
  const point = ({ clientX }) => {
    const box = plot.getBoundingClientRect();
    choose(Math.floor(((clientX - box.left) / box.width) * days.length));
  };
  plot.addEventListener("pointermove", point);
  plot.addEventListener("pointerdown", point);
  plot.addEventListener("keydown", ({ key }) => choose(chosen + ({ ArrowLeft: -1, ArrowRight: 1 }[key] ?? 0)));
  choose(days.findLastIndex((name) => byDay.has(name)));
  parent.replaceChildren(
    element("div.axis.up", [top, top / 2, 0].map((value) => element("span", format(value)))),
    plot,
    element("div.axis.along", element("span", days[0]), days.length > 1 && element("span", days.at(-1))),
    readout);
}

/** To a figure whose half is round too. */
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value || 1));
  return power * [1, 1.2, 1.6, 2, 3, 4, 6, 8, 10].find((factor) => power * factor >= value);
}
