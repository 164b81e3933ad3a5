// Each model's queue, and its workers with their state, cache and load.

import { bar, byId, element, update } from "./elements.js";
import { count, percent, plural, roughly, workerName } from "./format.js";

const TONES = { ready: "good", starting: "warn", draining: "warn" };

export function showWorkers(models, sumsByWorker) {
  update(byId("workers"), models.map((model) => element("div.model",
    element("p",
      element("b", model.name),
      element("span.quiet", `render version ${model.render_version}`),
      element(model.queue_length ? "span.queue.warn" : "span.queue.quiet", `${count(model.queue_length)} in the router's queue`)),
    model.workers.length ? table(model.workers, sumsByWorker) : element("p.empty", "This model has no workers."))));
}

function table(workers, sumsByWorker) {
  const heading = (name, meaning) => element("th.number", { title: meaning }, name);
  return element("table",
    element("thead", element("tr",
      element("th", "Worker"), element("th", "State"), element("th", "Cache fill"),
      heading("Open", "Requests that the routers have open on it"),
      heading("Waiting", "Requests in its own queue"),
      heading("Served", "Requests that it ended in the time that the figures cover"),
      heading("Hit rate", "Of those requests"))),
    workers.map((worker) => rows(worker, sumsByWorker[worker.url])));
}

function rows(worker, sums) {
  const figure = (label, text) => element("td.number", { "data-label": label }, text);
  const tone = TONES[worker.state] ?? "bad";
  const note = (kind, text) => element("tr.note", element(`td.${kind}`, { colspan: 7 }, text));
  return element("tbody",
    element("tr",
      element("th.address", { scope: "row" }, workerName(worker.url), element("small", describeEngine(worker))),
      element("td", element(`span.badge.${tone}`, worker.state)),
      element("td.fill", cacheFill(worker)),
      figure("Open", count(worker.inflight)),
      figure("Waiting", count(sumOverRanks(worker, "waiting"))),
      figure("Served", count(sums?.requests ?? 0)),
      figure("Hit rate", percent(sums?.hit_rate))),
    worker.reason && note(tone, worker.reason),
    worker.warnings.map((warning) => note("warn", warning)));
}

function describeEngine(worker) {
  const engine = worker.simulated ? "simulated" : worker.vllm_version && `vLLM ${worker.vllm_version}`;
  const ranks = worker.ranks.length > 1 && plural(worker.ranks.length, "rank");
  const source = worker.ranks.length && (worker.ranks.every((rank) => rank.events?.connected) ? "KV events" : "no KV events");
  return [engine, ranks, source].filter(Boolean).join(", ");
}

function cacheFill(worker) {
  const capacity = worker.capacity_blocks * worker.ranks.length;
  if (!capacity) return element("span.quiet", percent(null));
  const held = sumOverRanks(worker, "indexed_blocks");
  const tokens = (blocks) => roughly(blocks * worker.block_tokens);
  return [bar([["cached", held]], capacity), element("small", `${percent(held / capacity)} of ${tokens(capacity)} tokens`)];
}

function sumOverRanks(worker, name) {
  const known = worker.ranks.map((rank) => rank[name]).filter((value) => value != null);
  return known.length ? known.reduce((sum, value) => sum + value) : null;
}
