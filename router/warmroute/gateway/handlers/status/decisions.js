// The list of recent requests, which holds still while someone reads it or aims at it.

import { byId, element, update } from "./elements.js";
import { decision } from "./explanation.js";
import { ask, refusal } from "./router.js";

const list = byId("decisions");
let latest = null; // the last status
let listed = [];
let isInView = false;
let usesTouch = matchMedia("(hover: none)").matches;

export function showDecisions(status) {
  const hasRestarted = latest && status.started_unix_s !== latest.started_unix_s
    && listed.every((record) => record.started_unix_s < status.started_unix_s);
  latest = status;
  if (hasRestarted) byId("found").replaceChildren();
  // A finger cannot be seen until it lands, so on a touch screen the list waits whenever it is in view.
  const isAimedAt = usesTouch ? isInView : list.matches(":hover");
  const isHeld = isAimedAt || list.matches(":focus-within") || list.querySelector("details[open]");
  if (hasRestarted || !listed.length || !isHeld) return refresh();
  update(byId("hint"), "The list waits while you look.");
  byId("newer").classList.toggle("unseen", status.recent[0]?.started_unix_s === listed[0].started_unix_s);
}

function refresh() {
  const isSame = list.hasChildNodes() && JSON.stringify(latest.recent) === JSON.stringify(listed);
  listed = latest.recent;
  update(byId("hint"), "Open one to see why it went there.");
  byId("newer").classList.add("unseen");
  if (isSame) return;
  const longest = Math.max(...listed.map((record) => record.prompt_tokens));
  list.replaceChildren(...listed.map((record) => decision(record, longest, latest.models)));
  if (!listed.length) list.append(element("p.empty", "No requests yet."));
}

new IntersectionObserver((entries) => { isInView = entries.at(-1).isIntersecting; }).observe(list);
for (const name of ["pointerdown", "pointermove"]) {
  addEventListener(name, (event) => { usesTouch = event.pointerType !== "mouse"; }, { passive: true });
}
byId("newer").addEventListener("click", refresh);

byId("search").addEventListener("submit", async (event) => {
  event.preventDefault();
  const id = byId("request-id").value.trim();
  if (!id) return byId("found").replaceChildren();
  const answer = await ask(`requests/${encodeURIComponent(id)}`);
  if (answer.status !== 200) return byId("found").replaceChildren(element("p.empty", refusal(answer)));
  const found = decision(answer.body, answer.body.prompt_tokens, latest.models);
  found.open = true;
  byId("found").replaceChildren(found);
});
