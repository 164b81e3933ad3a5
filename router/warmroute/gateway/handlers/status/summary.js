// The last minute: headline figures, and what became of the prompt tokens.

import { bar, byId, element, update } from "./elements.js";
import { count, duration, percent, plural, roughly } from "./format.js";

export const TIERS = [
  ["gpu", "GPU", "cached on the worker's GPU"],
  ["cpu", "Host memory", "loaded from the worker's CPU tier"],
  ["disk", "Disk", "loaded from the worker's disk"],
  ["peer", "Peer", "copied from another worker"],
];
export const CAUSES = [
  ["new", "New", "never sent before"],
  ["changed", "Changed", "the client edited earlier content"],
  ["busy", "Busy", "cached on a worker that cost more"],
  ["evicted", "Evicted", "pushed out of the GPU's memory"],
  ["tier_evicted", "Evicted from tier", "pushed out of host memory too"],
  ["checkpoint", "No checkpoint", "cached, but the model's window or state was not kept there"],
  ["lost", "Lost", "its worker left, restarted or was reset"],
  ["move_failed", "Move failed", "a load or a pull did not happen"],
];
const ALWAYS_LISTED = new Set(["cached", "new", "changed", "busy", "evicted"]);

/** [class, tokens] pairs, for one request or for a window of them. */
export function tokenSegments(sums) {
  const moved = TIERS.slice(1).map(([tier]) => [tier, sums.tier_tokens[tier] ?? 0]);
  return [
    ["cached", Math.max(moved.reduce((rest, [, tokens]) => rest - tokens, sums.cached_tokens), 0)],
    ...moved,
    ...CAUSES.map(([cause]) => [cause, sums.missed_tokens[cause] ?? 0]),
  ];
}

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
  update(byId("causes"), bar(tokenSegments(sums), sums.prompt_tokens), causeTable(sums), moves(sums.kv_moves));
}

export function tile(id, title, figure, note, trend) {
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
  const kinds = [["cached", "Cached", TIERS[0][2]], ...TIERS.slice(1), ...CAUSES];
  const rows = kinds.filter(([kind]) => ALWAYS_LISTED.has(kind) || tokens.get(kind)).map(([kind, name, meaning]) =>
    element("tr",
      element("th", { scope: "row" }, element(`span.swatch.${kind}`), name),
      element("td.quiet", meaning),
      element("td.number", percent(sums.prompt_tokens ? tokens.get(kind) / sums.prompt_tokens : null))));
  return element("table", element("tbody", rows));
}

function moves({ pull = 0, split = 0 }) {
  const told = [
    pull && `${plural(pull, "request")} pulled KV from a peer.`,
    split && `${plural(split, "prompt")} went to a prefill worker.`,
  ].filter(Boolean);
  return told.length > 0 && element("small.glossary", told.join(" "));
}
