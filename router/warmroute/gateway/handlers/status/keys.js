// Tenants with their budgets, keys, and the audit trail, and the changing of the first two.

import { openDialog } from "./dialogs.js";
import { bar, byId, element, glossary, listing, say, update } from "./elements.js";
import { count, day, minute, money, plural, roughly } from "./format.js";
import { call } from "./router.js";

const DAY_S = 86400;
const ROWS_SHOWN = 100;
const NUMBERS = ["requests_per_minute", "tokens_per_minute", "max_concurrency", "budget"];
const ACTIONS = {
  "tenant.put": "Tenant saved", "tenant.delete": "Tenant deleted", "key.create": "Key created",
  "key.expire": "Expiry changed", "key.revoke": "Key revoked", "settings.reload": "Settings reloaded",
};

let tenants = [];
let keys = [];
let isPriced = false;
let routerAheadS = 0;

export function showKeys(status) {
  isPriced = Object.keys(status.database.prices).length > 0;
  routerAheadS = status.now_unix_s - Date.now() / 1000;
  byId("issued").hidden = true;
  byId("issued-key").value = "";
  load();
}

async function load() {
  try {
    [tenants, keys] = await Promise.all([call("GET", "tenants"), call("GET", "keys")]);
    showTables();
    showAudit(await call("GET", "audit?limit=20"));
    say(byId("keys-problem"), "");
  } catch (error) {
    say(byId("keys-problem"), error.message);
  }
}

const button = (action, id, text, subject) =>
  element("button", { type: "button", "data-action": action, "data-id": id, "aria-label": `${text} ${subject}` }, text);
const keyName = (key) => key.name || key.id;

function showTables() {
  const wanted = byId("filter").value.trim().toLowerCase();
  const matches = (...texts) => texts.some((text) => text.toLowerCase().includes(wanted));
  const activeCounts = new Map();
  for (const key of keys) if (key.state === "active") activeCounts.set(key.tenant, (activeCounts.get(key.tenant) ?? 0) + 1);
  const some = (columns, rows, none) => (rows.length ? [
    listing(columns, rows.slice(0, ROWS_SHOWN)),
    rows.length > ROWS_SHOWN && element("p.empty", `${count(rows.length - ROWS_SHOWN)} more. Use the filter to find them.`),
  ] : element("p.empty", wanted ? "Nothing matches the filter." : none));

  update(byId("tenant-rows"), some([
    ["Tenant", (tenant) => [element("b", tenant.name), element("small", `${tenant.priority} priority`, tenant.source !== "file" && `, ${plural(activeCounts.get(tenant.name) ?? 0, "active key")}`)], "name"],
    ["Limits", limits, "wide"],
    ["Spending", spending, "wide"],
    ["", (tenant) => (tenant.source === "file" ? element("span.quiet", "in the settings")
      : [button("edit", tenant.name, "Edit", tenant.name), button("delete", tenant.name, "Delete", tenant.name)]), "actions"],
  ], tenants.filter((tenant) => matches(tenant.name)), "No tenants yet. Create one for each team, and then give it keys."),
  !isPriced && tenants.some((tenant) => tenant.budget) && element("p.warn", "No model has a price, so no budget is ever spent."));

  const isDead = (key) => key.state !== "active";
  update(byId("key-rows"), some([
    ["Key", (key) => [key.name || "unnamed", element("small", key.id)], "name"],
    ["Tenant", (key) => key.tenant],
    ["State", (key) => element(`span.badge.${{ active: "good", revoked: "quiet" }[key.state] ?? "warn"}`, key.state)],
    ["Created", (key) => day(key.created_at), "time"],
    ["Expires", (key) => (key.expires_at ? minute(key.expires_at) : "never"), "time"],
    ["", (key) => key.state !== "revoked" && [button("expire", key.id, "Expiry", keyName(key)), button("revoke", key.id, "Revoke", keyName(key))], "actions"],
  ], keys.filter((key) => matches(key.name, key.id, key.tenant)).reverse().sort((a, b) => isDead(a) - isDead(b)), "No keys yet."),
  glossary([["Times", "in UTC"], ["Not listed", "keys in the router's settings, which work too"]]));
  byId("new-key").disabled = !tenants.length;
}

function limits(tenant) {
  return [
    !tenant.models.includes("*") && `only ${tenant.models.join(", ") || "no model"}`,
    tenant.requests_per_minute && `${count(tenant.requests_per_minute)} requests a minute`,
    tenant.tokens_per_minute && `${roughly(tenant.tokens_per_minute)} tokens a minute`,
    tenant.max_concurrency && `${count(tenant.max_concurrency)} at once`,
    tenant.cache_group && `cache group ${tenant.cache_group}`,
  ].filter(Boolean).join("; ") || element("span.quiet", "none");
}

function spending({ spent, budget, budget_period: period, resets_at: resetsAt }) {
  const when = period === "day" ? "today" : "this month";
  if (budget == null) return `${money(spent)} ${when}`;
  const isSpent = spent >= budget;
  return element("span.budget",
    element(isSpent ? "span.bad" : "span", `${money(spent)} of ${money(budget)} ${when}`),
    bar([[isSpent ? "lost" : "new", spent]], budget),
    element("small", `${isSpent ? "refused until" : "resets on"} ${day(resetsAt)}`));
}

function showAudit(entries) {
  const details = (entry) => Object.entries(entry.details).filter(([, value]) => value != null && value !== "")
    .map(([name, value]) => `${name.replaceAll("_", " ")} ${value}`).join("; ");
  update(byId("audit-rows"), !entries.length ? element("p.empty", "No changes yet.") : listing([
    ["Change", (entry) => [ACTIONS[entry.action] ?? entry.action.replace(".", " "), element("small", entry.subject)], "name"],
    ["Details", (entry) => details(entry) || "–", "wide"],
    ["Time", (entry) => minute(entry.time), "time"],
    ["From", (entry) => entry.address ?? "–", "time"],
  ], entries));
}

async function change(method, path, body) {
  const answer = await call(method, path, body);
  load();
  return answer;
}

const expiry = (days) => (days ? Math.floor(Date.now() / 1000 + routerAheadS) + days * DAY_S : null);

function editTenant(tenant) {
  const fields = ["name", "priority", "cache_group", "budget_period", ...NUMBERS];
  const values = tenant && { ...Object.fromEntries(fields.map((name) => [name, tenant[name]])), models: tenant.models.join(", ") };
  byId("tenant-name").readOnly = Boolean(tenant);
  openDialog("tenant-dialog", { title: tenant ? `Edit ${tenant.name}` : "New tenant", values }, (form) => {
    if (!tenant && tenants.some(({ name }) => name === form.name)) throw new Error("A tenant has this name already.");
    return change("PUT", `tenants/${encodeURIComponent(form.name)}`, {
      ...form,
      ...Object.fromEntries(NUMBERS.map((name) => [name, form[name] === "" ? null : Number(form[name])])),
      models: form.models.split(",").map((model) => model.trim()).filter(Boolean),
      cache_group: form.cache_group.trim() || null,
    });
  });
}

function createKey() {
  byId("key-tenant").replaceChildren(...tenants.map(({ name }) => element("option", name)));
  openDialog("key-dialog", {}, async ({ tenant, name, days }) => {
    const key = await change("POST", "keys", { tenant, name: name.trim(), expires_at: expiry(days) });
    byId("key-dialog").close();
    byId("issued").hidden = false;
    update(byId("issued-title"), `Copy the key for ${key.tenant} now. It will not be shown again.`);
    update(byId("copy"), "Copy");
    byId("issued-key").value = key.key;
    byId("issued-key").focus();
    byId("issued-key").select();
  });
}

const keyOf = (id) => keys.find((key) => key.id === id);
const ROW_ACTIONS = {
  edit: (name) => editTenant(tenants.find((tenant) => tenant.name === name)),
  delete: (name) => openDialog("confirm-dialog",
    { title: `Delete ${name}?`, text: "All its keys are revoked for good. Its usage stays in the ledger.", action: "Delete tenant" },
    () => change("DELETE", `tenants/${encodeURIComponent(name)}`)),
  expire: (id) => openDialog("expiry-dialog", { title: `Expiry of ${keyName(keyOf(id))}` },
    ({ days }) => change("PATCH", `keys/${id}`, { expires_at: expiry(days) })),
  revoke: (id) => openDialog("confirm-dialog",
    { title: `Revoke ${keyName(keyOf(id))}?`, text: `This key of ${keyOf(id).tenant} stops working on every replica, for good.`, action: "Revoke key" },
    () => change("DELETE", `keys/${id}`)),
};

byId("keys-view").addEventListener("click", ({ target: { dataset } }) => ROW_ACTIONS[dataset.action]?.(dataset.id));
byId("filter").addEventListener("input", showTables);
byId("new-tenant").addEventListener("click", () => editTenant());
byId("new-key").addEventListener("click", createKey);
byId("copy").addEventListener("click", () => {
  byId("issued-key").select();
  // navigator.clipboard exists only on HTTPS and localhost, and many routers are on neither.
  if (document.execCommand("copy")) update(byId("copy"), "Copied");
});
byId("issued-done").addEventListener("click", () => {
  byId("issued").hidden = true;
  byId("issued-key").value = "";
});
