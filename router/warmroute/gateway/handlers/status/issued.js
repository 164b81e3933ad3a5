// New keys, which the router tells only once. This tab keeps each until Done is pressed, even across a reload.

import { byId, update } from "./elements.js";
import { plural } from "./format.js";

const ITEM = "warmroute-issued-keys";

export const issuedKeys = () => JSON.parse(sessionStorage.getItem(ITEM)) ?? [];

export function addIssued(key) {
  show([key, ...issuedKeys()]);
}

/** False if no key waits. */
export function focusIssued() {
  byId("issued-key").focus();
  byId("issued-key").select();
  return !byId("issued").hidden;
}

function show(keys) {
  sessionStorage.setItem(ITEM, JSON.stringify(keys));
  const [key, ...earlier] = keys;
  byId("issued").hidden = !key;
  byId("issued-key").value = key?.key ?? "";
  update(byId("issued-title"),
    key && `Copy the key for ${key.tenant} now (${key.name || key.id}). After Done it is not shown again.`,
    earlier.length > 0 && ` Behind it: ${plural(earlier.length, "earlier key")}.`);
  update(byId("copy"), "Copy");
}

byId("copy").addEventListener("click", () => {
  byId("issued-key").select();
  // navigator.clipboard exists only on HTTPS and localhost, and many routers are on neither.
  if (document.execCommand("copy")) update(byId("copy"), "Copied");
});
byId("issued-done").addEventListener("click", () => {
  show(issuedKeys().slice(1));
  if (!focusIssued()) byId("new-key").focus();
});
show(issuedKeys());
