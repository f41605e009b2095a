// The REST API. The token goes in a header and never in a cookie, so no other site can use it.

const KEY = "chordal-token";

export const token = {
  get: () => sessionStorage.getItem(KEY) ?? localStorage.getItem(KEY),
  set: (value, lasting) => (lasting ? localStorage : sessionStorage).setItem(KEY, value),
  forget: () => [sessionStorage, localStorage].forEach((storage) => storage.removeItem(KEY)),
};

/** A number too long for JavaScript keeps its digits: an approver must see the true one. */
export const parse = (text) =>
  JSON.parse(text, (_, value, context) =>
    Number.isInteger(value) && !Number.isSafeInteger(value) && context ? JSON.rawJSON(context.source) : value);

async function send(path, options) {
  const headers = { Authorization: `Bearer ${token.get()}` };
  const response = await fetch(path, { ...options, headers }).catch((error) => {
    throw options.signal?.aborted ? error : new Error("The server can't be reached.");
  });
  if (response.ok) return response;
  if (response.status === 401) dispatchEvent(new Event("refused"));
  const { error } = await response.json().catch(() => ({}));
  throw Object.assign(new Error(error ?? `The server answered ${response.status}.`), { status: response.status });
}

export async function get(path, query = {}, signal) {
  const given = Object.entries(query).filter(([, value]) => value != null && value !== "");
  return parse(await (await send(`${path}?${new URLSearchParams(given)}`, { signal })).text());
}

export const post = async (path, body = {}) =>
  parse(await (await send(path, { method: "POST", body: JSON.stringify(body) })).text());

export const taskPath = (id) => `tasks/${encodeURIComponent(id)}`;

/** Yields a task's events in batches. `EventSource` can't send the token. */
export async function* events(id, after, follow, signal) {
  const response = await send(`${taskPath(id)}/events?after=${after}&follow=${follow}`, { signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done; ) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    yield lines.filter((line) => line.startsWith("data: ")).map((line) => parse(line.slice(6)));
  }
}

export function report(error) {
  if (error?.name === "AbortError" || error?.status === 401) return;
  Object.assign(document.getElementById("trouble"), { hidden: !error, textContent: error?.message ?? "" });
}

/** Runs `work` now, and again after each pause while the tab is seen, until it returns false. */
export async function repeat(signal, seconds, work) {
  for (let first = true; !signal.aborted; first = false) {
    try {
      if (first || !document.hidden) {
        const again = await work();
        report(null);
        if (again === false) return;
      }
    } catch (error) {
      report(error);
    }
    await new Promise((wake) => setTimeout(wake, seconds * 1000));
  }
}

/** Wraps `work(signal)` so that each run ends the one before, whose answer would be stale. */
export function latest(signal, work) {
  let run;
  return () => {
    run?.abort();
    run = new AbortController();
    return work(AbortSignal.any([signal, run.signal]));
  };
}

/** Wraps `work()` so that it runs once no further call has come for `pause` milliseconds. */
export function debounced(work) {
  let timer;
  return (pause = 0) => {
    clearTimeout(timer);
    timer = setTimeout(() => work().catch(report), pause);
  };
}
