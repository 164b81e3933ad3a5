// Forms in dialogs, which stay open and show the router's words if it refuses.

import { byId, say, update } from "./elements.js";

/**
 * Fills the dialog's form with `values`, and resolves when it closes. `save` gets all the form's fields, and those
 * that were edited. The dialog closes unless `save` throws.
 */
export function openDialog(id, { title, text, action, values = {} }, save) {
  const dialog = byId(id);
  const form = dialog.querySelector("form");
  const [problem, cancel, submit] = [".problem", ".cancel", "[type=submit]"].map((selector) => form.querySelector(selector));
  form.reset();
  say(problem, "");
  for (const [selector, words] of [["h2", title], [".consequence", text], ["[type=submit]", action]]) {
    if (words) update(form.querySelector(selector), words);
  }
  for (const [name, value] of Object.entries(values)) form.elements[name].value = value ?? "";
  const initial = new FormData(form);

  // A change that has been sent cannot be called back, and a double click must not make two keys.
  const setSending = (isSending) => {
    cancel.disabled = submit.disabled = isSending;
    dialog.closedBy = isSending ? "none" : "closerequest";
  };
  dialog.oncancel = () => !submit.disabled; // for browsers without closedBy
  cancel.onclick = () => dialog.close();
  form.onsubmit = async (event) => {
    event.preventDefault();
    const fields = [...new FormData(form)];
    setSending(true);
    try {
      await save(Object.fromEntries(fields), Object.fromEntries(fields.filter(([name, value]) => value !== initial.get(name))));
      dialog.close();
    } catch (error) {
      say(problem, error.message);
    }
    setSending(false);
    if (dialog.open) submit.focus();
  };
  dialog.showModal();
  return new Promise((resolve) => { dialog.onclose = resolve; });
}

/** A number as people type it, or null for none. A browser's own number field would read 12,50 as 1250. */
export function typedNumber(typed, label, { isWhole }) {
  const text = typed.replace(/[\s_']/g, "");
  if (!text) return null;
  const isGrouped = /^[1-9]\d{0,2}(,\d{3})+(\.\d+)?$/.test(text);
  if (!isWhole && isGrouped && /^\d+,\d+$/.test(text)) {
    throw new Error(`${label}: ${text} can be read in two ways. Type ${text.replace(",", "")} or ${text.replace(",", ".")}.`);
  }
  const plain = isGrouped ? text.replaceAll(",", "") : text.replace(",", ".");
  if (!(isWhole ? /^\d+(e\d{1,2})?$/i : /^(\d+\.?|\d*\.\d+)(e-?\d{1,2})?$/i).test(plain) || !Number.isFinite(Number(plain))) {
    throw new Error(`${label}: type ${isWhole ? "a whole number, such as 1200" : "a number, such as 12.50"}, or nothing.`);
  }
  return Number(plain);
}
