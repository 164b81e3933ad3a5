// Forms in dialogs, which stay open and show the router's words if it refuses.

import { byId, say, update } from "./elements.js";

/** Fills the dialog's form with `values`. `save` gets the form's fields, and closes it unless it throws. */
export function openDialog(id, { title, text, action, values = {} }, save) {
  const dialog = byId(id);
  const form = dialog.querySelector("form");
  const [problem, submit] = [".problem", "[type=submit]"].map((selector) => form.querySelector(selector));
  form.reset();
  say(problem, "");
  for (const [selector, words] of [["h2", title], [".consequence", text], ["[type=submit]", action]]) {
    if (words) update(form.querySelector(selector), words);
  }
  for (const [name, value] of Object.entries(values)) form.elements[name].value = value ?? "";
  form.querySelector(".cancel").onclick = () => dialog.close();
  form.onsubmit = async (event) => {
    event.preventDefault();
    submit.disabled = true; // a double click must not make two keys
    try {
      await save(Object.fromEntries(new FormData(form)));
      dialog.close();
    } catch (error) {
      say(problem, error.message);
    } finally {
      submit.disabled = false;
    }
  };
  dialog.showModal();
}
