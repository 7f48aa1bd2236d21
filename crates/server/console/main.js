// Asks the server for the current page again and again, draws it, and says so when what is drawn is out of date.

import { installControls } from "./controls.js";
import { byId, h, isField, update } from "./dom.js";
import { capitalized, clock } from "./format.js";
import { fleet, fleets } from "./pages/fleets.js";
import { job, jobs } from "./pages/jobs.js";
import { overview } from "./pages/overview.js";
import { poisons } from "./pages/poisons.js";
import { procedure } from "./pages/procedure.js";
import { procedures } from "./pages/procedures.js";
import { dropped, table, tables } from "./pages/tables.js";
import { waits } from "./pages/waits.js";
import { empty } from "./parts.js";
import { currentRoute } from "./route.js";

const POLL_MS = 1000;
/** A page that is slow to make is asked for less often: the pause is this many times the wait, up to a limit. */
const PAUSE_FACTOR = 10;
const MAX_PAUSE_MS = 5000;
const TYPING_MS = 200;
/** An answer that takes this long is late. One that takes `GIVE_UP_MS` is asked for again. */
const LATE_MS = 3000;
const GIVE_UP_MS = 8000;

/** @type {Map<string, (view: View<never>) => Drawn>} */
const PAGES = new Map(
  Object.entries({ overview, procedures, procedure, waits, poisons, fleets, fleet, tables, table, dropped, jobs, job }),
);

/** @type {{ name: string, at: number } | null} The page on the screen, and when its data was made. */
let shown = null;
let request = new AbortController();
let timer = 0;
/** @type {number | null} Where to scroll to, once the page is there. */
let wantedScroll = null;

/** @param {number} delay */
function refreshIn(delay) {
  request.abort();
  clearTimeout(timer);
  timer = setTimeout(refresh, delay);
}

async function refresh() {
  request = new AbortController();
  const [{ signal }, { name, query }, started] = [request, currentRoute(), performance.now()];
  timer = setTimeout(() => showTrouble(name, "The server is slow to answer"), LATE_MS);
  const { status, body } = await ask(name, query, signal);
  if (signal.aborted) return;
  const pause = Math.min(MAX_PAUSE_MS, (performance.now() - started) * PAUSE_FACTOR);
  // A hidden tab asks for nothing until it is looked at again.
  if (document.hidden) clearTimeout(timer);
  else refreshIn(status === 200 ? Math.max(POLL_MS, pause) : POLL_MS);

  const draw = PAGES.get(name);
  const error = capitalized(body.error ?? `the server answered with status ${status}`);
  if (status === 200 && body.answer && draw) {
    show(name, draw({ ...body.answer, server: body.server ?? "", query }));
    shown = { name, at: body.answer.now };
    if (wantedScroll !== null) scrollTo(0, wantedScroll);
    wantedScroll = null;
    showStatus("good", "Live");
  } else if (status === 400 && shown?.name === name) {
    showStatus("warn", "Not filtered", error);
  } else if (status === 400 || status === 404) {
    show(name, { title: "Not found", content: empty("There is nothing here", error) });
    shown = null;
    showStatus("good", "Live");
  } else {
    showTrouble(name, status === 401 || status === 403 ? "The server refuses your token. Reload to log in" : error);
  }
}

/**
 * @param {string} name
 * @param {Query} query
 * @param {AbortSignal} signal
 * @returns {Promise<{ status: number, body: { answer?: View<never>, server?: string, error?: string } }>}
 */
async function ask(name, query, signal) {
  // The document's own address may hold a password, which fetch refuses.
  const url = new URL(
    `api/${encodeURIComponent(name)}?${new URLSearchParams(query)}`,
    location.origin + location.pathname,
  );
  try {
    const response = await fetch(url, { signal: AbortSignal.any([signal, AbortSignal.timeout(GIVE_UP_MS)]) });
    return { status: response.status, body: await response.json().catch(() => ({})) };
  } catch {
    return { status: 0, body: { error: "this server does not answer. Every other server has a console too" } };
  }
}

/**
 * @param {string} name
 * @param {Drawn} drawn
 */
function show(name, { title, content }) {
  document.title = `${title} · metasrv`;
  update(byId("page"), h("div.page", { "data-key": name }, content));
}

/**
 * @param {string} name
 * @param {string} cause
 */
function showTrouble(name, cause) {
  if (shown?.name === name) {
    showStatus("bad", "Stale", [h("strong", {}, `This is how things stood at ${clock(shown.at)} UTC.`), ` ${cause}.`]);
    document.title = "Stale · metasrv";
  } else {
    shown = null;
    show(name, { title: "No data", content: empty("No data yet", "The console keeps asking.") });
    showStatus("bad", "No data", `${cause}.`);
  }
}

/**
 * @param {string} tone
 * @param {string} label
 * @param {Child} [notice]
 */
function showStatus(tone, label, notice) {
  document.body.dataset.status = tone;
  update(byId("pulse"), h(`span.dot.${tone}`, {}, label));
  update(byId("notice"), notice && h(`p.${tone}`, {}, notice));
}

function navigate() {
  const { name } = currentRoute();
  for (const link of document.querySelectorAll("nav a")) {
    const sections = name === "dropped" ? ["tables"] : [name, `${name}s`];
    const isCurrent = sections.includes(link.getAttribute("data-section") ?? "");
    link.ariaCurrent = isCurrent ? "page" : null;
  }
  wantedScroll = history.state?.scroll ?? null;
  refreshIn(0);
}

function rememberScroll() {
  if (shown && wantedScroll === null) history.replaceState({ scroll: scrollY }, "");
}

// The browser would restore the position while the page is still empty.
history.scrollRestoration = "manual";
for (const type of ["scrollend", "click"]) addEventListener(type, rememberScroll);
addEventListener("hashchange", ({ oldURL }) => {
  // A field that has the focus keeps its text, which belongs to the address that was left.
  if (isField(document.activeElement)) document.activeElement.blur();
  const [before, after] = [new URLSearchParams(oldURL.split("?").at(-1)), currentRoute()];
  // Only paging within a page keeps the reader's place.
  const isSameSubject = ["id", "name"].every((key) => (before.get(key) ?? undefined) === after.query[key]);
  if (shown?.name !== after.name || !isSameSubject) {
    shown = null;
    update(byId("page"), null);
    byId("page").focus({ preventScroll: true });
  }
  if (!after.query.id && !after.query.name) scrollTo(0, 0);
  navigate();
});
document.addEventListener("visibilitychange", () => refreshIn(0));
installControls(() => refreshIn(TYPING_MS));
navigate();
