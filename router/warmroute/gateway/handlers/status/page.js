// Polls the router, asks for the admin key, and says when the figures are out of date.

import { decision, showDecisions } from "./decisions.js";
import { byId, element, update } from "./elements.js";
import { clock, duration, plural } from "./format.js";
import { showSummary } from "./summary.js";
import { showWorkers } from "./workers.js";

const POLL_MS = 1000;
const PATIENCE_MS = 5000;
const KEY_ITEM = "warmroute-admin-key";

const main = document.querySelector("main");
const badge = (tone, text) => element(`span.badge.${tone}`, text);
let isPaused = false;
let shownUnixS = null;

/** The status and the JSON. Status 0 stands for silence, and for a proxy's page of errors. */
async function ask(path) {
  const key = sessionStorage.getItem(KEY_ITEM);
  try {
    const response = await fetch(`admin/${path}`, {
      headers: key ? { "x-api-key": key } : {}, // a proxy in front may want Authorization for itself
      cache: "no-store",
      signal: AbortSignal.timeout(PATIENCE_MS),
    });
    return { status: response.status, body: await response.json() };
  } catch {
    return { status: 0 };
  }
}

const refusal = ({ body }) => body?.error?.message ?? "The router cannot be reached.";

async function poll() {
  if (!isPaused && !document.hidden) {
    const answer = await ask("status");
    if (answer.status === 401) return askForKey();
    if (answer.status !== 200) showFailure(answer);
    else if (!isPaused) show(answer.body);
  }
  setTimeout(poll, POLL_MS);
}

function show(status) {
  shownUnixS = status.now_unix_s;
  showProblem("");
  main.hidden = byId("pause").hidden = false;
  main.classList.remove("stale");
  update(byId("badges"), badges(status));
  update(byId("uptime"), `up ${duration(status.now_unix_s - status.started_unix_s)}`);
  showSummary(status.window);
  showWorkers(status.models, status.window.workers);
  showDecisions(status.recent);
}

function badges(status) {
  const workers = status.models.flatMap((model) => model.workers);
  const readyCount = workers.filter((worker) => worker.state === "ready").length;
  const readiness = `${readyCount} of ${plural(workers.length, "worker")} ready`;
  return [
    badge(readyCount ? (readyCount < workers.length ? "warn" : "good") : "bad", readiness),
    readyCount > 0 && !status.ready && badge("warn", "shutting down"),
    workers.some((worker) => worker.simulated) && badge("info", "Simulated workers: no model runs"),
    status.models.some((model) => model.policy === "round_robin") && badge("warn", "round robin: the cache is ignored"),
    status.redis_up === false && badge("bad", "Redis is down"),
    status.peer_count > 0 && badge("info", `requests of ${plural(status.peer_count, "other replica")} not shown`),
  ];
}

function showFailure(answer) {
  const age = shownUnixS ? ` The figures below are from ${clock(shownUnixS)}.` : "";
  showProblem(answer.status === 403 ? refusal(answer) : `${refusal(answer)} Trying again.${age}`);
  update(byId("badges"), badge("bad", answer.status === 403 ? "no access" : "unreachable"));
  update(byId("uptime"));
  main.classList.add("stale");
}

function showProblem(text) {
  update(byId("problem"), text);
  byId("problem").hidden = !text;
}

/** Polling stops until a key is given. */
function askForKey() {
  showProblem(sessionStorage.getItem(KEY_ITEM) ? "The router refused that key." : "");
  sessionStorage.removeItem(KEY_ITEM);
  update(byId("badges"));
  update(byId("uptime"));
  main.hidden = byId("pause").hidden = true;
  byId("sign-in").hidden = false;
  byId("key").focus();
}

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem(KEY_ITEM, byId("key").value.trim());
  event.target.reset();
  event.target.hidden = true;
  poll();
});

byId("pause").addEventListener("click", () => {
  isPaused = !isPaused;
  update(byId("pause"), isPaused ? "Resume" : "Pause");
  if (isPaused) update(byId("uptime"), `paused at ${clock(shownUnixS)}`);
});

byId("search").addEventListener("submit", async (event) => {
  event.preventDefault();
  const id = byId("request-id").value.trim();
  if (!id) return byId("found").replaceChildren();
  const answer = await ask(`requests/${encodeURIComponent(id)}`);
  if (answer.status !== 200) return byId("found").replaceChildren(element("p.empty", refusal(answer)));
  const found = decision(answer.body, answer.body.prompt_tokens);
  found.open = true;
  byId("found").replaceChildren(found);
});

poll();
