// Each model's queue, its workers with their state, caches and load, and the upstream endpoints.

import { bar, byId, element, glossary, update } from "./elements.js";
import { count, percent, plural, roughly, workerName } from "./format.js";
import { hitRate } from "./summary.js";

const TONES = { ready: "good", starting: "warn", paused: "warn", draining: "warn", limited: "warn" };
const toneOf = (worker) => TONES[worker.state] ?? "bad";
const hasWarnings = (worker) => Boolean(worker.in_doubt || worker.warnings?.length);
const health = (worker) => ({ bad: 0, warn: 1 })[toneOf(worker)] ?? (hasWarnings(worker) ? 2 : 3);
const isPrefill = (worker) => worker.role === "prefill";
const isPartial = (worker) => worker.ranks.some((rank) => !rank.index_complete);
const troubleFirst = (workers) => workers.toSorted((a, b) => health(a) - health(b) || isPrefill(a) - isPrefill(b));

const serversOf = (model) => model.workers ?? model.endpoints;
const serving = (model) => serversOf(model).filter((worker) => worker.state === "ready" && !isPrefill(worker));

export const canAnswer = (model) => serving(model).length > 0;

export function showWorkers({ models, upstreams, fallbacks, window: sums }) {
  const fallback = (model) => Object.hasOwn(fallbacks, model.name) && element("span.quiet", `falls back to ${fallbacks[model.name].join(", then ")}`);
  const worst = (model) => (canAnswer(model) ? Math.min(...serversOf(model).map(health)) : -1);
  const pool = (model) => element("div.model",
    element("p",
      element("b", model.name),
      element("span.quiet", `render version ${model.render_version}`),
      fallback(model),
      shortage(model),
      element(model.queue_length ? "span.queue.warn" : "span.queue.quiet", `${count(model.queue_length)} in the router's queue`)),
    model.workers.length ? table("Worker", model.workers, sums.workers) : element("p.empty.bad", "This model has no workers."));
  const upstream = (model) => element("div.model",
    element("p", element("b", model.name), element("span.quiet", `upstream, as ${model.upstream_model}`), fallback(model)),
    table("Endpoint", model.endpoints.map((endpoint) => ({ ranks: [], warnings: [], ...endpoint, isUpstream: true })), sums.workers));
  update(byId("workers"),
    [...models, ...upstreams].sort((a, b) => worst(a) - worst(b)).map((model) => (model.workers ? pool : upstream)(model)),
    glossary([
      ["Open", "requests that the routers have open on it"],
      ["Waiting", "those in its own queue"],
      ["Served and hit rate", "of the requests that it answered in full, in the time that the figures cover"],
      ...(models.some((model) => model.workers.some(isPartial)) ? [["Partial", "the router has missed KV events, or gets none, so the cache may hold more"]] : []),
    ]));
}

function shortage(model) {
  return model.wanted_workers > Math.max(serving(model).length, 1) && element("span.warn", `its load needs ${plural(model.wanted_workers, "worker")}`);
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
  const isHeard = ["ready", "paused", "draining"].includes(worker.state); // of any other, the last figures are stale
  return element("tbody",
    element("tr",
      element("th.address", { scope: "row" }, workerName(worker.url),
        ["prefill", "decode"].includes(worker.role) && element("span.badge.info", worker.role),
        element("small", describeEngine(worker))),
      element("td", element(`span.badge.${toneOf(worker)}`, worker.state)),
      element("td.fill", { "data-label": "Cache fill" }, isHeard && worker.ranks.length ? cacheFill(worker) : element("span.quiet", "unknown")),
      figure("Open", count(worker.inflight)),
      figure("Waiting", count(isHeard ? sumOverRanks(worker, "waiting") : null)),
      figure("Served", count(sums?.served ?? 0)),
      figure("Hit rate", hitRate(sums))),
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

/** A share is shown only of a size that the worker has told, and a count that may be too low is marked. */
function cacheFill(worker) {
  const tier = (kind, label, prefix, isWhole) => {
    const [held, sizes] = [sumOverRanks(worker, `${prefix}_tokens`), worker.ranks.map((rank) => rank[`${prefix}_capacity_tokens`])];
    const room = sizes.every(Boolean) && sumOverRanks(worker, `${prefix}_capacity_tokens`);
    const mark = isWhole ? "" : ", partial";
    if (!held && !isWhole) return [element("small", `${label}unknown`)];
    if (!room) return [element("small", `${label}${roughly(held)} tokens${mark}`)];
    return [bar([[kind, held]], room), element("small", `${label}${percent(held / room)} of ${roughly(room)} tokens${mark}`)];
  };
  const hasHost = worker.ranks.some((rank) => rank.cpu_tier_capacity_tokens !== 0);
  const hasDisk = worker.ranks.some((rank) => rank.disk_tier_tokens > 0);
  return [
    ...tier("cached", hasHost || hasDisk ? "GPU " : "", "gpu", !isPartial(worker)),
    ...(hasHost ? tier("cpu", "Host ", "cpu_tier", worker.ranks.every((rank) => rank.cpu_tier_complete)) : []),
    ...(hasDisk ? tier("disk", "Disk ", "disk_tier", !isPartial(worker)) : []),
  ];
}

function sumOverRanks(worker, name) {
  const known = worker.ranks.map((rank) => rank[name]).filter((value) => value != null);
  return known.length ? known.reduce((sum, value) => sum + value) : null;
}
