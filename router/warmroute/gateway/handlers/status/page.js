// Polls the router, asks for the admin key, changes views, and says when the figures are out of date.

import { showDecisions } from "./decisions.js";
import { openDialog } from "./dialogs.js";
import { byId, element, say, update } from "./elements.js";
import { clock, duration, plural } from "./format.js";
import { issuedKeys } from "./issued.js";
import { showKeys } from "./keys.js";
import { adminKey, ask, refusal } from "./router.js";
import { showSummary } from "./summary.js";
import { showUsage } from "./usage.js";
import { canAnswer, showWorkers } from "./workers.js";

const POLL_MS = 1000;
const ACCOUNT_VIEWS = new Map([["usage", showUsage], ["keys", showKeys]]);

const main = document.querySelector("main");
const badge = (tone, text) => element(`span.badge.${tone}`, text);
const viewOf = ({ hash }) => hash.slice(1).split("?")[0];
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
  shown = status;
  say(byId("problem"), databaseProblem(status.database));
  main.hidden = byId("views").hidden = false;
  byId("sign-out").hidden = !adminKey.get();
  main.classList.remove("stale");
  update(byId("badges"), badges(status));
  update(byId("uptime"), `up ${duration(status.now_unix_s - status.started_unix_s)}`);
  showSummary(status.window, status.prefill_ahead_tokens);
  showWorkers(status);
  showDecisions(status);
  showView();
}

function showView() {
  if (main.hidden) return;
  const name = ACCOUNT_VIEWS.has(viewOf(location)) ? viewOf(location) : "overview";
  const visible = name === "overview" || shown.database ? name : "no-database";
  for (const view of main.children) view.hidden = view.id !== `${visible}-view`;
  for (const link of byId("views").children) link.ariaCurrent = viewOf(link) === name ? "page" : null;
  byId("pause").hidden = name !== "overview";
  if (isPaused && name !== "overview") byId("pause").click();
  ACCOUNT_VIEWS.get(visible)?.(shown);
}

function badges(status) {
  const workers = status.models.flatMap((model) => model.workers);
  const endpoints = status.upstreams.flatMap((model) => model.endpoints);
  const [stranded, strandedUpstreams] = [status.models, status.upstreams].map((models) => models.filter((model) => !canAnswer(model)));
  const readiness = (all, noun, hasStranded) => {
    const readyCount = all.filter((each) => each.state === "ready").length;
    return badge(readyCount ? (readyCount < all.length || hasStranded ? "warn" : "good") : "bad", `${readyCount} of ${plural(all.length, noun)} ready`);
  };
  return [
    status.models.length > 0 && readiness(workers, "worker", stranded.length),
    endpoints.length > 0 && readiness(endpoints, "upstream endpoint", strandedUpstreams.length),
    ...stranded.map((model) => badge("bad", `${model.name} has no ready worker`)),
    ...strandedUpstreams.map((model) => badge("bad", `${model.name} has no ready endpoint`)),
    status.is_read_only && badge("info", "read only"),
    status.draining && badge("warn", "shutting down"),
    workers.some((worker) => worker.simulated) && badge("info", "Simulated workers: no model runs"),
    status.models.some((model) => model.policy === "round_robin") && badge("warn", "round robin: the cache is ignored"),
    status.redis_up === false && badge("bad", "Redis is down"),
    status.database?.dropped_requests > 0 && badge("bad", `usage of ${plural(status.database.dropped_requests, "request")} lost`),
    status.peer_count > 0 && badge("info", `requests of ${plural(status.peer_count, "other replica")} not shown`),
    status.silent_processes > 0 && badge("warn", `requests of ${status.silent_processes} of its processes not shown`),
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
  main.hidden = byId("pause").hidden = byId("sign-out").hidden = byId("views").hidden = true;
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

byId("sign-out").addEventListener("click", () => {
  const signOut = () => {
    sessionStorage.clear();
    location.reload(); // which leaves none of the router's figures in the page
  };
  if (!issuedKeys().length) return signOut();
  openDialog("confirm-dialog", { title: "Sign out?", text: "The new key under Keys will not be shown again.", action: "Sign out" }, signOut);
});

addEventListener("hashchange", showView);
poll();
