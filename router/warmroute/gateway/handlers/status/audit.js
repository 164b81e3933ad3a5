// The audit trail, a page at a time.

import { byId, element, listing, update } from "./elements.js";
import { count, minute } from "./format.js";
import { call, repeating } from "./router.js";

const PAUSE_MS = 1500;
const PAGE_ENTRIES = 20;
const ITEMS_SHOWN = 20; // of a list, such as the keys that went with a tenant
const ACTIONS = {
  "tenant.put": "Tenant saved", "tenant.delete": "Tenant deleted", "tenant.replace": "Tenant replaced",
  "key.create": "Key created", "key.expire": "Expiry changed", "key.revoke": "Key revoked", "settings.reload": "Settings reloaded",
  "key.change": "Key changed", "admin.refuse": "Access refused",
};

let pageEnds = []; // the id of the last entry on each newer page
let lastId = null;

export const audit = repeating(async (isLatest) => {
  const entries = await call("GET", `audit?limit=${PAGE_ENTRIES + 1}&before=${pageEnds.at(-1) ?? ""}`).catch((error) => error);
  if (!isLatest()) return;
  if (entries instanceof Error) return update(byId("audit-rows"), element("p.empty", entries.message));
  lastId = entries[PAGE_ENTRIES - 1]?.id;
  for (const [button, isAtEnd] of [[byId("audit-newer"), !pageEnds.length], [byId("audit-older"), entries.length <= PAGE_ENTRIES]]) {
    if (isAtEnd && button === document.activeElement) button.closest("section").focus();
    button.disabled = isAtEnd;
  }
  update(byId("audit-rows"), !entries.length ? element("p.empty", "No changes yet.") : listing([
    ["Change", (entry) => [ACTIONS[entry.action] ?? entry.action.replace(".", " "), element("small", entry.subject)], "name"],
    ["Details", (entry) => describe(entry.details), "wide"],
    ["Time", (entry) => minute(entry.time), "time"],
    ["By", (entry) => [entry.actor ?? "–", entry.address && element("small", entry.address)], "time"],
  ], entries.slice(0, PAGE_ENTRIES)));
}, PAUSE_MS);

/** Where the entry tells what was there `before`, the settings that were saved unchanged are left out. */
function describe({ before, ...details }) {
  const isNews = (name) => !before || name in before || name.endsWith("_keys");
  const told = Object.entries(details).filter(([name, value]) => value !== "" && isNews(name)).map(([name, value]) =>
    `${name.replaceAll("_", " ")} ${before && name in before ? `from ${spell(name, before[name])} to ` : ""}${spell(name, value)}`);
  return told.join("; ").replace("expires at never", "never expires") || (before ? "nothing changed" : "–");
}

function spell(name, value) {
  if (value == null) return name === "expires_at" ? "never" : "none";
  if (!Array.isArray(value)) return String(value);
  const rest = value.length > ITEMS_SHOWN ? ` and ${count(value.length - ITEMS_SHOWN)} more` : "";
  return (value.slice(0, ITEMS_SHOWN).join(", ") || "none") + rest;
}

function turnTo(ends) {
  pageEnds = [...new Set(ends)]; // a second click may come before the page does
  audit.now();
}

byId("audit-older").addEventListener("click", () => turnTo([...pageEnds, lastId]));
byId("audit-newer").addEventListener("click", () => turnTo(pageEnds.slice(0, -1)));
