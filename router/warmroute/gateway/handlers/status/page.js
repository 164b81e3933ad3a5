// Polls the router, asks for the admin key, changes views, and says when the figures are out of date.

import { showDecisions } from "./decisions.js";
import { byId, element, say, update } from "./elements.js";
import { clock, duration, plural } from "./format.js";
import { showKeys } from "./keys.js";
import { adminKey, ask, refusal } from "./router.js";
import { showSummary } from "./summary.js";
import { showUsage } from "./usage.js";
import { showWorkers } from "./workers.js";

const POLL_MS = 1000;
const ACCOUNT_VIEWS = new Map([["usage", showUsage], ["keys", showKeys]]);

const main = document.querySelector("main");
const badge = (tone, text) => element(`span.badge.${tone}`, text);
let isPaused = false;
let shown = null;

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
  const isBack = main.hidden || main.classList.contains("stale") || (shown.database?.problem && !status.database?.problem);
  shown = status;
  say(byId("problem"), databaseProblem(status.database));
  main.hidden = byId("views").hidden = false;
  main.classList.remove("stale");
  update(byId("badges"), badges(status));
  update(byId("uptime"), `up ${duration(status.now_unix_s - status.started_unix_s)}`);
  showSummary(status.window);
  showWorkers(status);
  showDecisions(status);
  if (isBack) showView();
}

function showView() {
  if (main.hidden) return;
  const name = ACCOUNT_VIEWS.has(location.hash.slice(1)) ? location.hash.slice(1) : "overview";
  const visible = name === "overview" || shown.database ? name : "no-database";
  for (const view of main.children) view.hidden = view.id !== `${visible}-view`;
  for (const link of byId("views").children) link.ariaCurrent = link.hash === `#${name}` ? "page" : null;
  byId("pause").hidden = name !== "overview";
  if (isPaused && name !== "overview") byId("pause").click();
  ACCOUNT_VIEWS.get(visible)?.(shown);
}

function badges(status) {
  const workers = status.models.flatMap((model) => model.workers);
  const endpoints = status.upstreams.flatMap((model) => model.endpoints);
  const readiness = (all, noun) => {
    const readyCount = all.filter((each) => each.state === "ready").length;
    return badge(readyCount ? (readyCount < all.length ? "warn" : "good") : "bad", `${readyCount} of ${plural(all.length, noun)} ready`);
  };
  return [
    status.models.length > 0 && readiness(workers, "worker"),
    endpoints.length > 0 && readiness(endpoints, "upstream endpoint"),
    status.draining && badge("warn", "shutting down"),
    workers.some((worker) => worker.simulated) && badge("info", "Simulated workers: no model runs"),
    status.models.some((model) => model.policy === "round_robin") && badge("warn", "round robin: the cache is ignored"),
    status.redis_up === false && badge("bad", "Redis is down"),
    status.database?.dropped_requests > 0 && badge("bad", `usage of ${plural(status.database.dropped_requests, "request")} lost`),
    status.peer_count > 0 && badge("info", `requests of ${plural(status.peer_count, "other replica")} not shown`),
  ];
}

const databaseProblem = (database) =>
  database?.problem && `The database is down. Known keys go on working, and usage waits. Cause: ${database.problem}`;

function showFailure(answer) {
  const age = shown ? ` The figures below are from ${clock(shown.now_unix_s)}.` : "";
  say(byId("problem"), answer.status === 403 ? refusal(answer) : `${refusal(answer)} Trying again.${age}`);
  update(byId("badges"), badge("bad", answer.status === 403 ? "no access" : "unreachable"));
  update(byId("uptime"));
  main.classList.add("stale");
}

/** Polling stops until a key is given. */
function askForKey() {
  say(byId("problem"), adminKey.get() && "The router refused that key.");
  adminKey.forget();
  update(byId("badges"));
  update(byId("uptime"));
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  main.hidden = byId("pause").hidden = byId("views").hidden = true;
  byId("sign-in").hidden = false;
  byId("key").focus();
}

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  adminKey.set(byId("key").value.trim());
  event.target.reset();
  event.target.hidden = true;
  poll();
});

byId("pause").addEventListener("click", () => {
  isPaused = !isPaused;
  update(byId("pause"), isPaused ? "Resume" : "Pause");
  if (isPaused) update(byId("uptime"), `paused at ${clock(shown.now_unix_s)}`);
});

addEventListener("hashchange", showView);
poll();
