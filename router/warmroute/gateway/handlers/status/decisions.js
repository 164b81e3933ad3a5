// Recent requests: a line each, which opens to what every worker would have cost.

import { bar, byId, element, update } from "./elements.js";
import { clock, count, duration, plural, workerName } from "./format.js";
import { CAUSES, tokenSegments } from "./summary.js";

const TERMS = [
  ["wait_s", "Wait", "For the prompts ahead of it, and for memory"],
  ["prefill_s", "Prefill", "Computing the tokens that are not cached there"],
  ["delay_s", "Delay", "To the requests that its prefill stalls"],
  ["decode_s", "Decode", "Its own, and the slowdown of the batch"],
  ["eviction_s", "Eviction", "Computing again what it pushes out"],
  ["crowding_s", "Crowding", "Spreads new conversations where all else is equal"],
];

export function showDecisions(records) {
  const list = byId("decisions");
  // A list that moves can be neither read nor aimed at.
  const isPointedAt = matchMedia("(hover: hover)").matches && list.querySelector("details:hover");
  const isHeld = isPointedAt || list.querySelector("details[open], :focus-visible");
  update(byId("hint"), isHeld ? "The list waits while you look." : "Open one to see each worker's cost.");
  if (isHeld) return;
  const longest = Math.max(...records.map((record) => record.prompt_tokens));
  list.replaceChildren(...records.map((record) => decision(record, longest)));
  if (!records.length) list.append(element("p.empty", "No requests yet."));
}

export function decision(record, longestTokens) {
  const segments = record.cached_tokens == null ? [["unreported", record.prompt_tokens]] : tokenSegments(record);
  const details = element("details", element("summary.decision",
    element("span.id", { title: record.id }, record.id),
    bar(segments, longestTokens),
    element("span.number", record.prompt_tokens > 0 && [count(record.cached_tokens), element("span.quiet", ` / ${count(record.prompt_tokens)}`)]),
    element("span.number", duration(record.first_token_s)),
    element("span.address", record.worker && workerName(record.worker)),
    verdict(record)));
  details.addEventListener("toggle", () => details.append(explanation(record)), { once: true });
  return details;
}

/** Of a worker's ranks, the cheapest is taken. */
function chosenCost(record) {
  return record.costs.filter((cost) => cost.worker === record.worker).sort((a, b) => a.total_s - b.total_s)[0];
}

function verdict(record) {
  if (record.outcome === "hung_up") return element("span.why.quiet", "the client hung up");
  if (record.outcome !== "ok") return element("span.why.bad", `${record.outcome.replaceAll("_", " ")} (${record.status})`);
  if (record.failures.length) return element("span.why.warn", `after ${plural(record.failures.length, "failed attempt")}`);
  const chosen = chosenCost(record);
  if (!chosen) return element("span.why.quiet", record.route);
  const others = record.costs.filter((cost) => cost !== chosen);
  if (!others.length) return element("span.why.quiet", "the only candidate");
  if (others.some((cost) => cost.total_s < chosen.total_s)) return element("span.why.quiet", "its turn in round robin");
  const leadTokens = chosen.cached_tokens - Math.max(...others.map((cost) => cost.cached_tokens));
  if (leadTokens > 0) return element("span.why", `had ${count(leadTokens)} more tokens cached`);
  return element("span.why.quiet", leadTokens ? "cheaper than the warmest" : "none warmer; the least load");
}

function explanation(record) {
  const missed = CAUSES.filter(([cause]) => record.missed_tokens[cause]).map(([cause]) =>
    `${count(record.missed_tokens[cause])} ${cause}${cause === "changed" && record.diverged_at_message != null ? ` at messages[${record.diverged_at_message}]` : ""}`);
  const facts = [
    ["Missed", missed.join(", ")],
    ["Hit foreseen", record.predicted_cached_tokens != null && count(record.predicted_cached_tokens)],
    ["Arrived", clock(record.started_unix_s)],
    ["Route", record.route],
    ["Model", record.model],
    ["Tenant", record.tenant !== "default" && record.tenant],
    ["Prompt mode", record.prompt_mode],
    ["Generated", record.completion_tokens && count(record.completion_tokens)],
    ["Rendering", record.render_s && duration(record.render_s)],
    ["Queued", record.queue_s && duration(record.queue_s)],
    ["In all", duration(record.duration_s)],
    ["Continued", record.continuations && plural(record.continuations, "time")],
    ["Repairs", Object.entries(record.repairs).map(([kind, times]) => `${times} ${kind}`).join(", ")],
  ].filter(([, value]) => value);
  return element("div.explanation",
    record.costs.length > 0 && costTable(record),
    record.failures.map((failure) => element("p.bad", `${workerName(failure.worker)} failed: ${failure.reason}`)),
    element("dl", facts.map(([name, value]) => element("div", element("dt", name), element("dd", value)))));
}

function costTable(record) {
  const chosen = chosenCost(record);
  const dearest = Math.max(...record.costs.map((cost) => cost.total_s));
  const isDiscounted = (cost) => cost.total_s < 0.99 * TERMS.reduce((sum, [term]) => sum + cost[term], 0);
  const row = (cost) => element(cost === chosen ? "tr.chosen" : "tr",
    element("th", { scope: "row" }, workerName(cost.worker), cost.rank != null && ` rank ${cost.rank}`,
      cost === chosen && element("span.badge", "chosen")),
    element("td.number", count(cost.cached_tokens)),
    element("td.number", element("b", duration(cost.total_s), isDiscounted(cost) && "*")),
    element("td.total", bar([[cost === chosen ? "cached" : "unreported", cost.total_s]], dearest)),
    TERMS.map(([term]) => element(cost[term] ? "td.number" : "td.number.quiet", duration(cost[term]))));
  return element("div.costs", { tabindex: 0, role: "group", "aria-label": "Estimated cost on each worker" },
    element("table",
      element("thead", element("tr",
        element("th", "Estimated cost on"), element("th.number", "Cached"),
        element("th.number", "Total"), element("td.total"),
        TERMS.map(([, name, meaning]) => element("th.number", { title: meaning }, name)))),
      element("tbody", record.costs.toSorted((a, b) => a.total_s - b.total_s).map(row))),
    record.costs.some(isDiscounted) && element("small", "* Less than the sum, to keep a conversation on its worker while that is idle."));
}
