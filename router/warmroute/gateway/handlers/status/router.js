// Calls to the router's /admin routes, with the admin key that this tab was given.

const PATIENCE_MS = 5000;
const SLOW_PATIENCE_MS = 40000; // for the database
const KEY_ITEM = "warmroute-admin-key";

export const adminKey = {
  get: () => sessionStorage.getItem(KEY_ITEM),
  set: (key) => sessionStorage.setItem(KEY_ITEM, key),
  forget: () => sessionStorage.removeItem(KEY_ITEM),
};

/** The status and the JSON, or a CSV's text. Status 0 stands for silence, and for a proxy's page of errors. */
export async function ask(path, { method = "GET", body, patienceMs = PATIENCE_MS } = {}) {
  const key = adminKey.get();
  try {
    const response = await fetch(`admin/${path}`, {
      method,
      headers: key ? { "x-api-key": key } : {}, // a proxy in front may want Authorization for itself
      body: body && new Blob([JSON.stringify(body)], { type: "application/json" }),
      cache: "no-store",
      signal: AbortSignal.timeout(patienceMs),
    });
    const isCsv = response.headers.get("content-type")?.startsWith("text/csv");
    return { status: response.status, body: await (isCsv ? response.text() : response.json()) };
  } catch {
    return { status: 0 };
  }
}

export const refusal = ({ body }) => body?.error?.message ?? "The router cannot be reached.";

/** The body, or an Error with the router's words. */
export async function call(method, path, body) {
  const answer = await ask(path, { method, body, patienceMs: SLOW_PATIENCE_MS });
  if (answer.status === 200) return answer.body;
  throw new Error(refusal(answer) + (answer.status === 0 && method !== "GET" ? " The change may or may not have been made." : ""));
}

/** `now` runs `load`. `whenDue` does so only after a pause, which grows if the database is slow. */
export function repeating(load, pauseMs) {
  let [dueMs, runCount] = [0, 0];
  async function now() {
    const [beganMs, run] = [performance.now(), ++runCount];
    const isLatest = () => run === runCount; // an answer that a later one has overtaken is not to be shown
    dueMs = Infinity;
    await load(isLatest);
    if (isLatest()) dueMs = performance.now() + Math.max(pauseMs, Math.min(4 * (performance.now() - beganMs), 10 * pauseMs));
  }
  return { now, whenDue: () => performance.now() >= dueMs && now() };
}
