// The last minute: headline figures, and what became of the prompt tokens.

import { bar, byId, element, update } from "./elements.js";
import { count, duration, percent, plural, roughly } from "./format.js";

export const CAUSES = [
  ["new", "New", "never sent before"],
  ["changed", "Changed", "the client edited earlier content"],
  ["busy", "Busy", "cached on a worker that cost more"],
  ["evicted", "Evicted", "sent before, but no longer cached"],
];

/** [class, tokens] pairs, for one request or for a window of them. */
export const tokenSegments = (sums) => [
  ["cached", sums.cached_tokens],
  ...CAUSES.map(([cause]) => [cause, sums.missed_tokens[cause] ?? 0]),
];

export function showSummary(sums) {
  const trend = (name) => sums.steps.map((step) => step[name]);
  const rate = sums.requests / sums.length_s;
  const cached = `${roughly(sums.cached_tokens)} of ${roughly(sums.prompt_tokens)} prompt tokens`;
  update(byId("window"), `Figures cover the last ${duration(sums.length_s)}.`);
  update(
    byId("tiles"),
    tile("hit-rate", "Cache hit rate", percent(sums.hit_rate), cached, sparkline(trend("hit_rate"), 1)),
    tile("latency", "Time to first token", duration(sums.first_token_p50_s),
      `median; p99 is ${duration(sums.first_token_p99_s)}`, sparkline(trend("first_token_p50_s"))),
    tile("rate", "Requests a second", rate.toFixed(rate < 100 ? 1 : 0),
      [`${plural(sums.requests, "request")}, `, element(sums.errors ? "span.bad" : "span", plural(sums.errors, "error"))],
      sparkline(trend("requests"))),
    tile("exact", "Hits foreseen", percent(sums.exact_prediction_rate),
      "of requests, exact to the token", sparkline(trend("exact_prediction_rate"), 1)),
  );
  update(byId("causes"), bar(tokenSegments(sums), sums.prompt_tokens), causeTable(sums));
}

function tile(id, title, figure, note, trend) {
  return element("section.card.tile", { id }, element("h2", title), element("strong", figure), trend, element("p.quiet", note));
}

/** From zero to `top`. A step with no requests has no value, and the line passes over it. */
function sparkline(values, top = 1.15 * Math.max(...values, 1e-9)) {
  const points = values.flatMap((value, step) => (value == null ? [] : [[(100 * step) / (values.length - 1), 30 - (30 * value) / top]]));
  const line = `M${points.map((point) => point.map((each) => each.toFixed(1))).join("L")}`;
  return element("svg", { viewBox: "0 0 100 30", preserveAspectRatio: "none", "aria-hidden": "true" }, points.length > 1 && [
    element("path.area", { d: `${line}V30H${points[0][0].toFixed(1)}Z` }),
    element("path.line", { d: line }),
  ]);
}

function causeTable(sums) {
  const tokens = new Map(tokenSegments(sums));
  const rows = [["cached", "Cached", "the worker had them already"], ...CAUSES].map(([kind, name, meaning]) =>
    element("tr",
      element("th", { scope: "row" }, element(`span.swatch.${kind}`), name),
      element("td.quiet", meaning),
      element("td.number", { title: `${count(tokens.get(kind))} tokens` },
        percent(sums.prompt_tokens ? tokens.get(kind) / sums.prompt_tokens : null))));
  return element("table", element("tbody", rows));
}
