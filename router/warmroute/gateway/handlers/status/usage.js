// The usage ledger: totals, a chart, a table by tenant, key or model, and its export. The address holds what is chosen.

import { showChart } from "./chart.js";
import { bar, byId, element, glossary, listing, say, update } from "./elements.js";
import { clock, count, day, money, percent, plural, roughly } from "./format.js";
import { call, repeating } from "./router.js";
import { CAUSES, tile } from "./summary.js";

const DAY_MS = 86400000;
const PAUSE_MS = 2500;
const TYPING_MS = 300;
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
const CONTROLS = { period, from, to, tenant, group: byId("group"), measure: byId("measure") };
const DEFAULTS = Object.fromEntries(Object.entries(CONTROLS).map(([name, control]) => [name, control.value]));
const avoidable = (row) => row.client_miss_cost + row.fleet_miss_cost;
const tokens = (row) => row.prompt_tokens + row.completion_tokens;
const utcDay = (unixMs) => day(new Date(unixMs).toISOString());
let routerAheadMs = 0;
let isPriced = false;
let address = null; // the one that the controls stand for
let chosen = DEFAULTS;
let shown = null; // the parameters of the report on the page
let days = [];
let typing = null;

export function showUsage(status) {
  routerAheadMs = status.now_unix_s * 1000 - Date.now();
  isPriced = Object.keys(status.database.prices).length > 0;
  if (location.hash === address) return report.whenDue();
  const given = new URLSearchParams(location.hash.split("?")[1]);
  for (const [name, control] of Object.entries(CONTROLS)) {
    control.value = given.get(name) ?? DEFAULTS[name];
    if (control.selectedIndex < 0) control.value = DEFAULTS[name];
  }
  choose("replaceState");
}

/** Loads what the controls say. `remember` names the method of `history` that puts it into the address. */
function choose(remember = "pushState") {
  chosen = Object.fromEntries(Object.entries(CONTROLS).map(([name, control]) => [name, control.value.trim()]));
  if (chosen.period) [chosen.from, chosen.to] = ["", ""];
  const query = new URLSearchParams(Object.entries(chosen).filter(([name, value]) => value !== DEFAULTS[name])).toString();
  address = query ? `#usage?${query}` : "#usage";
  byId("usage-link").href = address;
  if (address !== location.hash) history[remember](null, "", address);
  report.now();
}

function chosenDays() {
  if (!chosen.period) return { from: chosen.from, to: chosen.to };
  const now = new Date(Date.now() + routerAheadMs);
  const inMonth = (monthsBack, date) => Date.UTC(now.getUTCFullYear(), now.getUTCMonth() - monthsBack, date);
  const named = { month: [inMonth(0, 1), +now], "last-month": [inMonth(1, 1), inMonth(0, 0)] };
  const [first, last] = (named[chosen.period] ?? [now - (chosen.period - 1) * DAY_MS, +now]).map(utcDay);
  for (const [field, value] of [[from, first], [to, last]]) if (field !== document.activeElement) field.value = value;
  return { from: first, to: last };
}

const usage = (parameters) => call("GET", `usage?${new URLSearchParams(parameters)}`);

/** The one tenant that `typed` names, in any case or in part. Deleted tenants are known by their usage. */
function tenantNamed(typed, names) {
  const found = names.filter((name) => name.toLowerCase().includes(typed.toLowerCase()));
  const best = [found.filter((name) => name === typed), found.filter((name) => name.length === typed.length), found].find((some) => some.length);
  if (best?.length === 1) return best[0];
  throw new Error(best ? `Which tenant? ${best.slice(0, 10).join(", ")}${best.length > 10 ? " and more" : ""}.` : `No tenant has "${typed}" in its name.`);
}

const report = repeating(async (isLatest) => {
  const [{ group, tenant: typed }, range] = [chosen, chosenDays()];
  try {
    const [tenants, byTenant] = await Promise.all([call("GET", "tenants"), usage({ ...range, group_by: "tenant" })]);
    const names = [...new Set([...tenants.map(({ name }) => name), ...byTenant.map((row) => row.tenant)])].sort();
    update(byId("tenant-names"), names.map((name) => element("option", { value: name })));
    const only = { ...range, tenant: typed && tenantNamed(typed, names) };
    const asOfS = (Date.now() + routerAheadMs) / 1000;
    const [byDay, rows] = await Promise.all(["day", GROUPS[group]].map((groups) => usage({ ...only, group_by: groups })));
    if (!isLatest()) return;
    [shown, days] = [{ ...only, group_by: GROUPS[group] }, byDay];
    update(byId("scope"), `${only.tenant ? `Tenant ${only.tenant}` : "All tenants"}, as of ${clock(asOfS)}`);
    say(byId("usage-problem"), "");
    byId("report").hidden = false;
    showTotals();
    showDays();
    showRows(group, rows);
  } catch (error) {
    if (!isLatest()) return;
    say(byId("usage-problem"), error.message);
    byId("report").hidden = true;
  }
}, PAUSE_MS);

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
  const [format, series] = MEASURES[chosen.measure];
  const unit = showChart(byId("chart"), { rows: days, first: shown.from, last: shown.to, format, series });
  update(byId("chart-title"), `By ${unit}`);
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
    const parameters = { ...shown, format };
    const [content] = await Promise.all([usage(parameters), report.now()]); // so that the table is as new as the file
    // Excel reads UTF-8 only after a byte-order mark.
    const file = new Blob([format === "csv" ? `\uFEFF${content}` : JSON.stringify(content, null, 2)]);
    const link = element("a", { href: URL.createObjectURL(file), download: `usage-${parameters.from}-${parameters.to}.${format}` });
    link.click();
    setTimeout(() => URL.revokeObjectURL(link.href), 60000);
  } catch (error) {
    say(byId("usage-problem"), error.message);
  }
}

byId("usage-view").addEventListener("change", ({ target }) => {
  if (target === from || target === to) period.value = "";
  if (target !== tenant) choose();
});
tenant.addEventListener("input", () => {
  clearTimeout(typing);
  const remember = chosen.tenant && tenant.value ? "replaceState" : "pushState"; // one step back undoes a whole name
  typing = setTimeout(() => location.hash === address && choose(remember), TYPING_MS);
});
byId("period").addEventListener("submit", (event) => {
  event.preventDefault();
  choose();
});
byId("usage-rows").addEventListener("click", ({ target }) => {
  if (!target.dataset.tenant) return;
  tenant.value = target.dataset.tenant;
  byId("group").value = "key";
  byId("group").focus();
  choose();
});
for (const format of ["csv", "json"]) byId(`export-${format}`).addEventListener("click", () => download(format));
