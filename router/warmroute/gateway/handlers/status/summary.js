// The last minute: headline figures, and what became of the prompt tokens.

import { bar, byId, element, update } from "./elements.js";
import { apportion, duration, percent, plural, points, roughly } from "./format.js";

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
// Every prompt token is in one of these rows. The router's `token_sources` has them under the same names.
const HITS = [["gpu", "Cached", TIERS[0][2]], ...TIERS.slice(1), ["upstream_cached", "Upstream hit", "cached, as an upstream says"]];
const OTHERS = [
  ...CAUSES,
  ["upstream_computed", "Upstream miss", "computed by an upstream"],
  ["unreported", "Not reported", "its server gave no count of cached tokens"],
];
const ALWAYS_LISTED = new Set(["gpu", "new", "changed", "busy", "evicted"]);
const classOf = (source) => (source === "gpu" ? "cached" : source);

/** [class, tokens] pairs, for one request or for a window of them. */
export const tokenSegments = (sources) => [...HITS, ...OTHERS].map(([source]) => [classOf(source), sources[source] ?? 0]);

/** A tilde marks a rate that rests on the router's prediction, wholly or in part. */
export const hitRate = (sums) => `${sums?.estimated_prompt_tokens ? "~" : ""}${percent(sums?.hit_rate)}`;

export function showSummary(sums, aheadTokens = {}) {
  const trend = (name) => sums.steps.map((step) => step[name]);
  const rate = sums.requests / sums.length_s;
  const cached = `${roughly(sums.cached_tokens)} of ${roughly(sums.prompt_tokens)} prompt tokens`;
  const unreported = sums.token_sources.unreported && `; ${roughly(sums.token_sources.unreported)} not reported`;
  update(byId("window"), `Figures cover the last ${duration(sums.length_s)}.`);
  update(
    byId("tiles"),
    tile("hit-rate", `Cache hit rate${sums.estimated_prompt_tokens ? ", estimated" : ""}`, hitRate(sums), [cached, unreported], sparkline(trend("hit_rate"), 1)),
    tile("latency", "Time to first token", duration(sums.first_token_p50_s),
      `median; p99 is ${duration(sums.first_token_p99_s)}`, sparkline(trend("first_token_p50_s"))),
    tile("rate", "Requests a second", rate.toFixed(rate < 100 ? 1 : 0),
      [`${plural(sums.requests, "request")}, `, element(sums.errors ? "span.bad" : "span", plural(sums.errors, "error"))],
      sparkline(trend("requests"))),
    tile("exact", "Hits foreseen", percent(sums.exact_prediction_rate),
      "of workers' replies, to the token", sparkline(trend("exact_prediction_rate"), 1)),
  );
  update(byId("causes"), bar(tokenSegments(sums.token_sources), sums.prompt_tokens), sourceTable(sums), footnote(sums, aheadTokens));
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

/** The hits add up to the hit rate as its tile rounds it, and all rows to 100%. */
function sourceTable({ token_sources: sources, prompt_tokens: total, cached_tokens: cached }) {
  const hitPoints = total && points(cached / total);
  const rows = [[HITS, hitPoints], [OTHERS, 100 - hitPoints]].flatMap(([kinds, allPoints]) => {
    const tokens = kinds.map(([source]) => sources[source] ?? 0);
    const shares = apportion(allPoints, tokens);
    return kinds.map(([source, name, meaning], position) => (ALWAYS_LISTED.has(source) || tokens[position] > 0) && element("tr",
      element("th", { scope: "row" }, element(`span.swatch.${classOf(source)}`), name),
      element("td.quiet", meaning),
      element("td.number", percent(total ? tokens[position] / total : null, shares[position]))));
  });
  return element("table", element("tbody", rows));
}

function footnote({ kv_moves: { pull, split, failed }, token_sources: sources, estimated_prompt_tokens: estimated }, { used = 0, wasted = 0 }) {
  const told = [
    estimated && `Hits and causes are estimates for ${roughly(estimated)} prompt tokens, whose workers report no cached tokens.`,
    !estimated && (sources.cpu || sources.disk || sources.peer) && "Workers count the hits; their places are as the router expected.",
    pull && `${plural(pull, "request")} pulled KV from a peer.`,
    split && `${plural(split, "prompt")} went to a prefill worker.`,
    failed && `${plural(failed, "move")} of KV failed.`,
    (used || wasted) && `Of the tokens prefilled ahead since the start, ${roughly(used)} were used and ${roughly(wasted)} wasted. They count as missed.`,
  ].filter(Boolean);
  return told.length > 0 && element("small.glossary", told.join(" "));
}
