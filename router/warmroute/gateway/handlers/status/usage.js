// The usage ledger: totals, a chart by day, a table by tenant, key or model, and its export.

import { showChart } from "./chart.js";
import { bar, byId, element, glossary, listing, say, update } from "./elements.js";
import { count, day, money, percent, plural, roughly } from "./format.js";
import { call } from "./router.js";
import { CAUSES, tile } from "./summary.js";

const DAY_MS = 86400000;
const ROWS_SHOWN = 200;
const GROUPS = { tenant: "tenant", key: "tenant,key", model: "model", day: "day" };
const MEASURES = {
  tokens: [roughly, [
    ["cached", "Cached prompt", (row) => row.cached_tokens],
    ["new", "Computed prompt", (row) => row.prompt_tokens - row.cached_tokens],
    ["output", "Output", (row) => row.completion_tokens]]],
  cost: [money, [
    ["new", "Unavoidable", (row) => Math.max(row.cost - avoidable(row), 0)],
    ["changed", "Clients' misses", (row) => row.client_miss_cost],
    ["evicted", "Fleet's misses", (row) => row.fleet_miss_cost]]],
  requests: [roughly, [["new", "Requests", (row) => row.requests]]],
};

const { period, from, to, tenant } = byId("period").elements;
const avoidable = (row) => row.client_miss_cost + row.fleet_miss_cost;
const tokens = (row) => row.prompt_tokens + row.completion_tokens;
const utcDay = (unixMs) => day(new Date(unixMs).toISOString());
let routerAheadMs = 0;
let isPriced = false;
let days = [];
let latestLoad = 0;

export function showUsage(status) {
  routerAheadMs = status.now_unix_s * 1000 - Date.now();
  isPriced = Object.keys(status.database.prices).length > 0;
  load();
}

function followPeriod() {
  const now = new Date(Date.now() + routerAheadMs);
  const inMonth = (monthsBack, date) => Date.UTC(now.getUTCFullYear(), now.getUTCMonth() - monthsBack, date);
  const named = { month: [inMonth(0, 1), +now], "last-month": [inMonth(1, 1), inMonth(0, 0)] };
  if (period.value) [from.value, to.value] = (named[period.value] ?? [now - (period.value - 1) * DAY_MS, +now]).map(utcDay);
}

const report = (parameters) =>
  call("GET", `usage?${new URLSearchParams({ from: from.value, to: to.value, tenant: tenant.value.trim(), ...parameters })}`);

async function load() {
  followPeriod();
  const thisLoad = ++latestLoad;
  const group = byId("group").value;
  const [byDay, rows] = await Promise.all([report({ group_by: "day" }), report({ group_by: GROUPS[group] })]).catch((error) => [error]);
  if (thisLoad !== latestLoad) return; // the operator has chosen something else since
  say(byId("usage-problem"), !rows && byDay.message);
  byId("report").hidden = !rows;
  if (!rows) return;
  days = byDay;
  showTotals();
  showDays();
  showRows(group, rows);
}

function showTotals() {
  const total = (name) => days.reduce((sum, row) => sum + row[name], 0);
  const [cost, byClients, byFleet] = ["cost", "client_miss_cost", "fleet_miss_cost"].map(total);
  const [prompt, cached] = ["prompt_tokens", "cached_tokens"].map(total);
  const hasCosts = isPriced || cost > 0;
  update(byId("totals"),
    tile("total-cost", "Cost", hasCosts ? money(cost) : "–", hasCosts ? "in the unit of your prices" : "no model has a price"),
    tile("total-requests", "Requests", roughly(total("requests")), `${roughly(total("completion_tokens"))} output tokens`),
    tile("total-prompt", "Prompt tokens", roughly(prompt), `${percent(prompt ? cached / prompt : null)} from the cache`),
    tile("total-misses", "Cost of misses", hasCosts ? money(byClients + byFleet) : "–",
      hasCosts ? `clients ${money(byClients)}, fleet ${money(byFleet)}` : "give models a cached price to see it"));
  const causes = CAUSES.filter(([cause]) => cause !== "new").map((cause) => [...cause, total(`missed_${cause[0]}_tokens`)]);
  const missed = causes.filter(([, , , amount]) => amount > 0);
  update(byId("misses"), !missed.length ? element("p.empty", "No avoidable misses on these days.") : [
    bar(missed.map(([cause, , , amount]) => [cause, amount]), missed.reduce((sum, [, , , amount]) => sum + amount, 0)),
    element("table", element("tbody", missed.map(([cause, name, meaning, amount]) => element("tr",
      element("th", { scope: "row" }, element(`span.swatch.${cause}`), name),
      element("td.quiet", meaning),
      element("td.number", roughly(amount)))))),
  ]);
}

function showDays() {
  const [format, series] = MEASURES[byId("measure").value];
  showChart(byId("chart"), { rows: days, first: from.value, last: to.value, format, series });
}

function showRows(group, rows) {
  if (!rows.length) return update(byId("usage-rows"), element("p.empty", "No usage on these days."));
  const weight = rows.some((row) => row.cost) ? (row) => row.cost : tokens;
  const whole = rows.reduce((sum, row) => sum + weight(row), 0);
  const sorted = group === "day" ? rows.toReversed() : rows.toSorted((a, b) => weight(b) - weight(a));
  const name = {
    tenant: (row) => element("button.link", { type: "button", "data-tenant": row.tenant }, row.tenant),
    key: (row) => [row.key || "unnamed", element("small", `${row.tenant}, ${row.key_id}`)],
  }[group] ?? ((row) => row[group]);
  update(byId("usage-rows"),
    listing([
      [byId("group").selectedOptions[0].text, name, "name"],
      ["Share", (row) => element("span.share", bar([["new", weight(row)]], whole), percent(whole ? weight(row) / whole : null)), "wide"],
      ["Requests", (row) => count(row.requests), "number"],
      ["Prompt", (row) => roughly(row.prompt_tokens), "number"],
      ["Hit rate", (row) => percent(row.prompt_tokens ? row.cached_tokens / row.prompt_tokens : null), "number"],
      ["Output", (row) => roughly(row.completion_tokens), "number"],
      ["Own misses", (row) => money(row.client_miss_cost), "number"],
      ["Fleet's misses", (row) => money(row.fleet_miss_cost), "number"],
      ["Cost", (row) => element("b", money(row.cost)), "number"],
    ], sorted.slice(0, ROWS_SHOWN)),
    rows.length > ROWS_SHOWN && element("p.empty", `The export has ${plural(rows.length - ROWS_SHOWN, "more row")}.`),
    glossary([
      ["Share", `of the ${weight === tokens ? "tokens" : "cost"}`],
      ["Own misses", "the part of the cost that came from changing earlier content"],
      ["Fleet's misses", "the part that came from tokens that the fleet had seen, and had to compute again"],
    ]));
}

async function download(format) {
  try {
    const content = await report({ group_by: GROUPS[byId("group").value], format });
    // Excel reads UTF-8 only after a byte-order mark.
    const file = new Blob([format === "csv" ? `\uFEFF${content}` : JSON.stringify(content, null, 2)]);
    const link = element("a", { href: URL.createObjectURL(file), download: `usage-${from.value}-${to.value}.${format}` });
    link.click();
    setTimeout(() => URL.revokeObjectURL(link.href), 60000);
  } catch (error) {
    say(byId("usage-problem"), error.message);
  }
}

byId("period").addEventListener("change", ({ target }) => {
  if (target === from || target === to) period.value = "";
  load();
});
byId("period").addEventListener("submit", (event) => {
  event.preventDefault();
  load();
});
byId("group").addEventListener("change", load);
byId("measure").addEventListener("change", showDays);
byId("usage-rows").addEventListener("click", ({ target }) => {
  if (!target.dataset.tenant) return;
  tenant.value = target.dataset.tenant;
  byId("group").value = "key";
  byId("group").focus();
  load();
});
for (const format of ["csv", "json"]) byId(`export-${format}`).addEventListener("click", () => download(format));
