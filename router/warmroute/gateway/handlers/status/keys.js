// Tenants with their budgets, and keys. The tables follow changes made elsewhere, and a dialog sends only what was edited.

import { audit } from "./audit.js";
import { openDialog, typedNumber } from "./dialogs.js";
import { bar, byId, element, glossary, listing, say, update } from "./elements.js";
import { count, day, minute, money, plural, roughly } from "./format.js";
import { addIssued, focusIssued } from "./issued.js";
import { call, repeating } from "./router.js";

const DAY_MS = 86400000;
const PAUSE_MS = 1500;
const ROWS_SHOWN = 100;
const whole = (label) => (text) => typedNumber(text, label, { isWhole: true });
// How each field of the tenant's form becomes its setting.
const TENANT_FIELDS = {
  name: (text) => text.trim(),
  priority: String,
  budget: (text) => typedNumber(text, "Budget", { isWhole: false }),
  budget_period: String,
  requests_per_minute: whole("Requests a minute"),
  tokens_per_minute: whole("Tokens a minute"),
  max_concurrency: whole("Requests at once"),
  cache_group: (text) => text.trim() || null,
  models: (text) => text.split(",").map((model) => model.trim()).filter(Boolean),
};

let tenants = [];
let keys = [];
let newestTenant = null; // the name of the last that this page created
let isPriced = false;
let isReadOnly = false;
let routerAheadMs = 0;

export function showKeys(status) {
  isPriced = Object.keys(status.database.prices).length > 0;
  isReadOnly = byId("new-tenant").hidden = byId("new-key").hidden = status.is_read_only;
  routerAheadMs = status.now_unix_s * 1000 - Date.now();
  tables.whenDue();
  audit.whenDue();
}

const tables = repeating(async (isLatest) => {
  const lists = await Promise.all([call("GET", "tenants"), call("GET", "keys")]).catch((error) => error);
  if (!isLatest()) return;
  say(byId("keys-problem"), lists instanceof Error && `${lists.message} The tables may be out of date.`);
  if (lists instanceof Error) return;
  [tenants, keys] = lists;
  showTables();
}, PAUSE_MS);

const button = (action, id, text, subject) =>
  !isReadOnly && element("button", { type: "button", "data-action": action, "data-id": id, "aria-label": `${text} ${subject}` }, text);
const keyName = (key) => key.name || key.id;

const filter = () => byId("filter").value.trim().toLowerCase();

/** Rows move and vanish under the focus. This notes a row's button, and returns a way back to it or to its table. */
function bookmark(target) {
  const [section, { action, id }] = [target.closest("section"), target.dataset];
  return () => action && (section.querySelector(`[data-action="${action}"][data-id="${CSS.escape(id)}"]`) ?? section).focus({ preventScroll: true });
}

function showTables() {
  const [wanted, refocus] = [filter(), bookmark(document.activeElement)];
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
  refocus();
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

/** Waits for the tables, so that the next dialog starts from the changed values. `onDone` does not wait for them. */
async function change(method, path, body, onDone) {
  const answer = await call(method, path, body);
  onDone?.(answer);
  await Promise.all([tables.now(), audit.now()]);
}

const tenantPath = (name) => `tenants/${encodeURIComponent(name)}`;
const settingsOf = (fields) => Object.fromEntries(Object.entries(fields).map(([name, text]) => [name, TENANT_FIELDS[name](text)]));
const timeIn = (days) => new Date(Date.now() + routerAheadMs + days * DAY_MS).toISOString().slice(0, 19);

function createTenant() {
  byId("tenant-name").readOnly = false;
  openDialog("tenant-dialog", { title: "New tenant" },
    (fields) => change("POST", "tenants", settingsOf(fields), ({ name }) => { newestTenant = name; }));
}

function editTenant(tenant) {
  const values = Object.fromEntries(Object.keys(TENANT_FIELDS).map((name) => [name, [tenant[name]].flat().join(", ")]));
  byId("tenant-name").readOnly = true;
  return openDialog("tenant-dialog", { title: `Edit ${tenant.name}`, values },
    (_, edited) => change("PATCH", tenantPath(tenant.name), settingsOf(edited)));
}

/** The tenant that the filter singles out, or else the one just created, or the only one. */
function likelyTenant(names) {
  const found = names.filter((name) => name.toLowerCase().includes(filter()));
  if (found.length === 1) return found[0];
  return found.find((name) => name.toLowerCase() === filter()) ?? found.find((name) => name === newestTenant);
}

async function createKey() {
  const names = tenants.map(({ name }) => name);
  byId("key-tenant").replaceChildren(element("option", { value: "" }, "Choose one"), ...names.map((name) => element("option", name)));
  await openDialog("key-dialog", { values: { tenant: likelyTenant(names) } }, ({ tenant, name, days }) =>
    change("POST", "keys", { tenant, name: name.trim(), expires_at: days ? timeIn(days) : null }, addIssued));
  focusIssued();
}

function editExpiry(key) {
  const values = { days: key.expires_at && "chosen", time: key.expires_at?.slice(0, 19) };
  return openDialog("expiry-dialog", { title: `Expiry of ${keyTitle(key)}`, values },
    (_, edited) => "time" in edited && change("PATCH", `keys/${key.id}`, { expires_at: edited.time || null }));
}

const keyOf = (id) => keys.find((key) => key.id === id);
const keyTitle = (key) => (key.name ? `${key.name} (${key.id})` : key.id);
const ROW_ACTIONS = {
  edit: (name) => editTenant(tenants.find((tenant) => tenant.name === name)),
  delete: (name) => openDialog("confirm-dialog",
    { title: `Delete ${name}?`, text: "All its keys are revoked for good. Its usage stays in the ledger.", action: "Delete tenant" },
    () => change("DELETE", tenantPath(name))),
  expire: (id) => editExpiry(keyOf(id)),
  revoke: (id) => openDialog("confirm-dialog",
    { title: `Revoke ${keyTitle(keyOf(id))}?`, text: `This key of ${keyOf(id).tenant} stops working on every replica, for good.`, action: "Revoke key" },
    () => change("DELETE", `keys/${id}`)),
};

byId("keys-view").addEventListener("click", ({ target }) => ROW_ACTIONS[target.dataset.action]?.(target.dataset.id).then(bookmark(target)));
byId("filter").addEventListener("input", showTables);
byId("new-tenant").addEventListener("click", createTenant);
byId("new-key").addEventListener("click", createKey);
// The time is what gets saved. The list is a quick way to fill it in.
byId("expiry-dialog").addEventListener("input", ({ target }) => {
  const { days, time } = target.form.elements;
  if (target === days) time.value = days.value && timeIn(days.value);
  else days.value = time.value && "chosen";
});
