// Each model's queue, its workers with their state, caches and load, and the upstream endpoints.

import { bar, byId, element, glossary, update } from "./elements.js";
import { count, percent, plural, roughly, workerName } from "./format.js";

const TONES = { ready: "good", starting: "warn", draining: "warn", limited: "warn" };
const toneOf = (worker) => TONES[worker.state] ?? "bad";
const hasWarnings = (worker) => Boolean(worker.in_doubt || worker.warnings?.length);
const health = (worker) => ({ bad: 0, warn: 1 })[toneOf(worker)] ?? (hasWarnings(worker) ? 2 : 3);
const isPrefill = (worker) => worker.role === "prefill";
const troubleFirst = (workers) => workers.toSorted((a, b) => health(a) - health(b) || isPrefill(a) - isPrefill(b));

export function showWorkers({ models, upstreams, fallbacks, window: sums }) {
  const fallback = (model) => Object.hasOwn(fallbacks, model.name) && element("span.quiet", `falls back to ${fallbacks[model.name].join(", then ")}`);
  const worst = (model) => Math.min(...model.workers.map(health));
  update(byId("workers"),
    models.toSorted((a, b) => worst(a) - worst(b)).map((model) => element("div.model",
      element("p",
        element("b", model.name),
        element("span.quiet", `render version ${model.render_version}`),
        fallback(model),
        shortage(model),
        element(model.queue_length ? "span.queue.warn" : "span.queue.quiet", `${count(model.queue_length)} in the router's queue`)),
      model.workers.length ? table("Worker", model.workers, sums.workers) : element("p.empty", "This model has no workers."))),
    upstreams.map((model) => element("div.model",
      element("p", element("b", model.name), element("span.quiet", `upstream, as ${model.upstream_model}`), fallback(model)),
      table("Endpoint", model.endpoints.map((endpoint) => ({ ranks: [], warnings: [], ...endpoint, isUpstream: true })), sums.workers))),
    glossary([
      ["Open", "requests that the routers have open on it"],
      ["Waiting", "those in its own queue"],
      ["Served and hit rate", "of the requests that it ended in the time that the figures cover"],
    ]));
}

function shortage({ workers, wanted_workers: wanted }) {
  const serving = workers.filter((worker) => worker.state === "ready" && !isPrefill(worker));
  return wanted > Math.max(serving.length, 1) && element("span.warn", `its load needs ${plural(wanted, "worker")}`);
}

function table(noun, workers, sumsByWorker) {
  return element("table",
    element("thead", element("tr",
      element("th", noun), element("th", "State"), element("th", "Cache fill"),
      ["Open", "Waiting", "Served", "Hit rate"].map((name) => element("th.number", name)))),
    troubleFirst(workers).map((worker) => rows(worker, sumsByWorker[worker.url])));
}

function rows(worker, sums) {
  const figure = (label, text) => element("td.number", { "data-label": label }, text);
  const note = (kind, text) => element("tr.note", element(`td.${kind}`, { colspan: 7 }, text));
  const isHeard = ["ready", "draining"].includes(worker.state); // of any other, the last figures are stale
  return element("tbody",
    element("tr",
      element("th.address", { scope: "row" }, workerName(worker.url),
        ["prefill", "decode"].includes(worker.role) && element("span.badge.info", worker.role),
        element("small", describeEngine(worker))),
      element("td", element(`span.badge.${toneOf(worker)}`, worker.state)),
      element("td.fill", isHeard && worker.capacity_blocks ? cacheFill(worker) : element("span.quiet", "unknown")),
      figure("Open", count(worker.inflight)),
      figure("Waiting", count(isHeard ? sumOverRanks(worker, "waiting") : null)),
      figure("Served", count(sums?.requests ?? 0)),
      figure("Hit rate", percent(sums?.hit_rate))),
    worker.reason && note(toneOf(worker), worker.reason),
    worker.warnings.map((warning) => note("warn", warning)));
}

function describeEngine(worker) {
  if (worker.isUpstream) return "takes text";
  const engine = worker.simulated ? "simulated" : worker.engine && `${worker.engine} ${worker.engine_version ?? ""}`.trim();
  const ranks = worker.ranks.length > 1 && plural(worker.ranks.length, "rank");
  const source = worker.ranks.length && (worker.ranks.every((rank) => rank.events?.connected) ? "KV events" : "no KV events");
  const adapters = worker.adapters?.length && plural(worker.adapters.length, "adapter");
  return [engine, ranks, source, worker.peer_pull && "peer pull", adapters].filter(Boolean).join(", ");
}

function cacheFill(worker) {
  const [hostTokens, hostRoom, diskTokens] = ["cpu_tier_tokens", "cpu_tier_capacity_tokens", "disk_tier_tokens"].map((name) => sumOverRanks(worker, name));
  const tier = (kind, label, held, room) =>
    [bar([[kind, held]], room), element("small", `${label}${percent(held / room)} of ${roughly(room)} tokens`)];
  const gpuRoom = worker.capacity_blocks * worker.ranks.length * worker.block_tokens;
  return [
    ...tier("cached", hostRoom || diskTokens ? "GPU " : "", sumOverRanks(worker, "indexed_blocks") * worker.block_tokens, gpuRoom),
    ...(hostRoom ? tier("cpu", "Host ", hostTokens, hostRoom) : []),
    diskTokens > 0 && element("small", `Disk ${roughly(diskTokens)} tokens`),
  ];
}

function sumOverRanks(worker, name) {
  const known = worker.ranks.map((rank) => rank[name]).filter((value) => value != null);
  return known.length ? known.reduce((sum, value) => sum + value) : null;
}
