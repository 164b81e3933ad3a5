// One request: a line that says why it went where it did, and opens to what every worker would have cost.

import { bar, element, glossary } from "./elements.js";
import { clock, count, duration, plural, workerName } from "./format.js";
import { CAUSES, TIERS, tokenSegments } from "./summary.js";

// The field, its name, its meaning, and how the chosen worker was better if this term decided.
const TERMS = [
  ["wait_s", "Wait", "for the prompts ahead of it, and for memory", "a shorter wait"],
  ["prefill_s", "Prefill", "computing or copying the tokens that are not on that GPU", "a quicker prefill"],
  ["delay_s", "Delay", "to others, which its prefill stalls or its second copy crowds out", "costs others less"],
  ["decode_s", "Decode", "its own, and the slowdown of the batch", "a lighter batch"],
  ["eviction_s", "Eviction", "computing again what it pushes out", "pushes out less"],
  ["crowding_s", "Crowding", "spreads new conversations where all else is equal", "fewer conversations"],
];

const BLOCK_TOKENS = 16; // the usual size; a prompt's last block is not cached
const MOVES = { pull: { name: "Pull", done: "KV pulled from" }, split: { name: "Split", done: "Prefilled on" } };

const sumOfTerms = (cost) => TERMS.reduce((sum, [term]) => sum + cost[term], 0);
const byTotal = (a, b) => a.total_s - b.total_s;

const cachedCount = ({ cached_tokens: counted, estimated_cached_tokens: estimated }) =>
  (estimated == null ? count(counted) : `~${count(estimated + (counted ?? 0))}`);

export function decision(record, longestTokens, models) {
  const segments = tokenSegments(record.outcome === "ok" ? record.token_sources : { unreported: record.prompt_tokens });
  const policy = models.find((model) => model.name === record.model)?.policy;
  const choice = choiceOf(record, policy);
  const details = element("details", element("summary.decision",
    element("span.id", { title: record.id }, record.id),
    bar(segments, longestTokens),
    element("span.number", record.prompt_tokens > 0 && [cachedCount(record), element("span.quiet", ` / ${count(record.prompt_tokens)}`)]),
    element("span.number", duration(record.first_token_s)),
    element("span.address", record.worker && workerName(record.worker)),
    verdict(record, choice)));
  details.addEventListener("toggle", () => details.append(explanation(record, choice)), { once: true });
  return details;
}

/** The chosen cost, why it won, and the term in which it was furthest ahead of the runner-up. */
function choiceOf(record, policy) {
  const costs = record.costs.toSorted(byTotal);
  const own = costs.filter((cost) => cost.worker === record.worker); // one for each rank, and one for a split
  const chosen = own.find((cost) => cost.is_chosen) ?? own[0];
  if (!chosen) return { why: record.worker ? "an upstream serves this model" : "the router answered it" };
  const rival = costs.find((cost) => cost !== chosen);
  if (!rival) return { chosen, why: "the only candidate" };
  if (policy === "round_robin") return { chosen, why: "its turn in round robin" };
  if (rival.total_s < chosen.total_s) return { chosen, why: chosen.is_split ? "sent to a prefill worker" : "the cheapest had no room" };
  if (rival.total_s === chosen.total_s) return { chosen, why: "a tie" };
  if (sumOfTerms(chosen) > sumOfTerms(rival)) return { chosen, why: `${holding(record, chosen)}, and was idle` };
  const lead = ([term]) => rival[term] - chosen[term];
  const [term, name, , better] = TERMS.toSorted((a, b) => lead(b) - lead(a))[0];
  if (!["prefill_s", "delay_s"].includes(term)) return { chosen, term, why: `${name}: ${better}` };
  // A rival's count includes what it would have to copy from elsewhere.
  const leadTokens = chosen.cached_tokens - rival.cached_tokens;
  const isHolder = !chosen.source && (leadTokens > 0 || (rival.source && !rival.is_split && chosen.cached_tokens > 0));
  if (isHolder) return { chosen, term, why: holding(record, chosen) };
  return { chosen, term, why: `${name}: ${leadTokens > 0 ? `${count(leadTokens)} more tokens cached` : better}` };
}

/** A first turn's hit is as a rule a system prompt that many conversations share, unless it leaves next to nothing. */
function holding({ prompt_tokens: tokens, is_follow_up: isFollowUp }, { cached_tokens: cached }) {
  const hasConversation = isFollowUp ? 2 * cached >= tokens : cached > 0 && tokens - cached <= BLOCK_TOKENS;
  return hasConversation ? "It has this conversation" : "It has the start of this prompt";
}

function verdict(record, choice) {
  if (record.outcome === "hung_up") return element("span.why.quiet", "the client hung up");
  if (record.outcome !== "ok") return element("span.why.bad", failure(record));
  if (record.fallbacks.length) return element("span.why.warn", `fell back to ${record.model}`);
  if (record.failures.length) return element("span.why.warn", `after ${plural(record.failures.length, "failed attempt")}`);
  if (record.move_outcome === "failed") return element("span.why.warn", `${MOVES[record.kv_move].name} failed`);
  const move = record.kv_move && element("span.badge.info", record.kv_move);
  return element(choice.term ? "span.why" : "span.why.quiet", move, choice.why);
}

function moveLabel({ kv_move: kind, move_outcome: outcome }) {
  const { name, done } = MOVES[kind] ?? {};
  return outcome === kind ? done : `${name} ${outcome === "failed" ? "failed" : "planned"}, from`;
}

const failure = (record) =>
  `${record.outcome.replaceAll("_", " ")} (${record.status})${record.reason ? `: ${record.reason}` : ""}`;

function explanation(record, choice) {
  const missed = CAUSES.filter(([cause]) => record.missed_tokens[cause]).map(([cause, name]) =>
    `${count(record.missed_tokens[cause])} ${name.toLowerCase()}${cause === "changed" && record.diverged_at_message != null ? ` at messages[${record.diverged_at_message}]` : ""}`);
  const tiers = TIERS.filter(([tier]) => record.token_sources[tier]);
  const facts = [
    ["Request", record.id],
    ["Reply", record.reply_id],
    ["Field at fault", record.param],
    ["Decided by", choice.chosen && choice.why],
    ["Hit from", tiers.some(([tier]) => tier !== "gpu") && tiers.map(([tier, name]) => `${name}: ${count(record.token_sources[tier])}`).join(", ")],
    [moveLabel(record), record.kv_source && workerName(record.kv_source)],
    ["Failed KV moves", record.failed_moves && count(record.failed_moves)],
    [record.estimated_cached_tokens == null ? "Missed" : "Missed, estimated", missed.join(", ")],
    ["Prefilled ahead", record.ahead_tokens && count(record.ahead_tokens)],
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
    !["ok", "hung_up"].includes(record.outcome) && element("p.bad", failure(record)),
    record.fallbacks.map((fallback) => element("p.warn", `${fallback.model} could not answer: ${fallback.reason}`)),
    record.failures.map((each) => element("p.bad", `${workerName(each.worker)} failed: ${each.reason}`)),
    record.costs.length > 0 && [shortlistNote(record), ...costTable(record.costs.toSorted(byTotal), choice)],
    element("dl", facts.map(([name, value]) => element("div", element("dt", name), element("dd", value)))));
}

function shortlistNote({ costs, rank_count: rankCount }) {
  const compared = new Set(costs.map((cost) => (cost.is_split ? cost.source : `${cost.worker} ${cost.rank}`))).size;
  return compared < rankCount && element("p.quiet", `A shortlist: ${compared} of the model's ${rankCount} ranks. The router `
    + "leaves out those that cannot take the request. In a large fleet it compares only the warmest, the least busy and the emptiest.");
}

function costTable(costs, { chosen, term: decidingTerm }) {
  const isDiscounted = (cost) => cost.total_s < 0.99 * sumOfTerms(cost);
  const cell = (cost, term, name) => element(cost[term] ? "td.number" : "td.number.quiet", { "data-label": name },
    cost === chosen && term === decidingTerm ? element("mark", duration(cost[term])) : duration(cost[term]));
  const row = (cost) => element(cost === chosen ? "tr.chosen" : "tr",
    element("th", { scope: "row" }, workerName(cost.worker), cost.rank != null && ` rank ${cost.rank}`,
      cost === chosen && element("span.badge", "chosen"),
      cost.source && element("small", `${cost.is_split ? "prefilled on" : "with KV from"} ${workerName(cost.source)}, to copy in ${duration(cost.transfer_s)}`)),
    element("td.number", { "data-label": "Cached" }, count(cost.cached_tokens)),
    element("td.number", { "data-label": "Total" }, element("b", duration(cost.total_s), isDiscounted(cost) && "*")),
    element("td.total", bar([[cost === chosen ? "cached" : "unreported", cost.total_s]], costs.at(-1).total_s)),
    TERMS.map(([term, name]) => cell(cost, term, name)));
  return [
    element("div.costs", { tabindex: 0, role: "group", "aria-label": "Estimated cost on each worker" },
      element("table",
        element("thead", element("tr",
          element("th", "Estimated cost on"), element("th.number", "Cached"),
          element("th.number", "Total"), element("td.total"),
          TERMS.map(([, name]) => element("th.number", name)))),
        element("tbody", costs.map(row)))),
    glossary([
      ...TERMS.map(([, name, meaning]) => [name, meaning]),
      ...(costs.some(isDiscounted) ? [["*", "less than the sum, to keep a conversation on its worker while that is idle"]] : []),
    ]),
  ];
}
