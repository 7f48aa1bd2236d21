// A procedure's events, with a bar for the time that each took.

import { meter } from "./chart.js";
import { h } from "./dom.js";
import { capitalized, clock, count, duration, moment, words } from "./format.js";
import { progress, tone, withLinks } from "./parts.js";

/** @typedef {ProcedureEvent & { from: number, times: number }} Entry It lasts from `from` to `at`. */

/**
 * @param {ProcedurePage} page
 * @param {number} now
 */
export function timeline({ procedure, events, droppedEvents }, now) {
  const { submitted, finished, state, since } = procedure;
  const share = (/** @type {number} */ at) => (at - submitted) / Math.max(1, (finished ?? now) - submitted);
  /** @type {(entry: Entry, text: string, when: string) => Element} */
  const row = ({ kind, from, at, detail }, text, when) =>
    h(
      `li.${tone(kind)}`,
      { "data-key": `${kind} ${from}` },
      h("time", { title: moment(from) }, when),
      h("div.what", {}, h("strong", {}, text), detail && h("p", {}, withLinks(detail))),
      meter(share(from), share(at), tone(kind)),
      h("span.took", {}, (at > from || kind === "step") && duration(at - from)),
    );
  const rows = gather(events, submitted).map((entry) => row(entry, describe(entry), clock(entry.from)));
  if (finished === null) {
    const from = state === "paused" ? (events.findLast(({ kind }) => kind === "paused")?.at ?? since) : since;
    const current = { kind: state, from, at: now, step: "", detail: "", times: 1 };
    rows.push(row(current, `${capitalized(words(state))}: ${progress(procedure)}`, "now"));
  }
  const dropped =
    droppedEvents > 0 && h("p.footnote", {}, `${count(droppedEvents, "routine event")} made way for these.`);
  return [h("ol.timeline", {}, rows), dropped];
}

/**
 * Gives each step its start, and folds the retries that failed alike.
 * @param {ProcedureEvent[]} events
 * @param {number} submitted
 */
function gather(events, submitted) {
  /** @type {Entry[]} */
  const entries = [];
  let stepStart = submitted;
  for (const event of events) {
    const last = entries.at(-1);
    if (event.kind === "retry" && last?.kind === "retry" && last.step === event.step && last.detail === event.detail) {
      Object.assign(last, { at: event.at, times: last.times + 1 });
    } else {
      // The last step has no event but the end.
      const endsStep = event.kind === "step" || event.kind === "done";
      entries.push({ ...event, from: endsStep ? stepStart : event.at, times: 1 });
      if (endsStep) stepStart = event.at;
    }
  }
  return entries;
}

/** @param {Entry} entry */
function describe({ kind, step, times }) {
  if (kind === "step") return step;
  if (kind === "done" && step) return `${step}, and done`;
  if (kind === "retry") return `${step} failed ${times === 1 ? "once" : count(times, "time")}`;
  return capitalized(words(kind));
}
