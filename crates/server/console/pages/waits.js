// Who waits for whom.

import { h } from "../dom.js";
import { age, count } from "../format.js";
import { graph } from "../graph.js";
import { badge, empty, heading, progress, tone } from "../parts.js";
import { href } from "../route.js";

/** @typedef {import("../graph.js").Box} Box */

/**
 * @param {View<WaitsPage>} view
 * @returns {Drawn}
 */
export function waits({ page, now }) {
  const awaited = new Set(page.rows.flatMap(({ procedure }) => procedure.waitingFor ?? []));
  const boxes = [...[...awaited].map(resource), ...page.rows.flatMap((row) => waiter(row, now))];
  const drawing =
    boxes.length > 0
      ? graph(boxes, { width: 360, height: 88, gap: 56, arrows: "to-parent" })
      : empty("Nobody waits", "A procedure shows here while it waits for a lock or a datanode.");
  const guide = boxes.length > 0 && ". Each arrow points to what is waited for, so start on the left.";
  const content = [
    heading("Who waits for whom", [`${count(page.queued, "procedure")} queued`, guide]),
    h("section.card", {}, drawing),
  ];
  return { title: "Waits", content };
}

/**
 * @param {string} name
 * @returns {Box}
 */
function resource(name) {
  const content = [h("p", {}, badge("down")), h("strong", {}, name), h("small", {}, "does not answer")];
  return { id: name, parents: [], tone: "bad", link: href("overview"), content };
}

/**
 * @param {WaitsPage["rows"][number]} row
 * @param {number} now
 * @returns {Box[]}
 */
function waiter({ procedure, edges, undrawn }, now) {
  const { id, state, summary, since, waitingFor } = procedure;
  const reasons = [...new Set(edges.map(({ over }) => over))].join(", ");
  const detail = reasons ? `waits for ${reasons}` : `at ${progress(procedure)}`;
  const content = [
    h("p", {}, badge(state), h("span", {}, `for ${age(since, now)}`)),
    h("strong", { title: summary }, summary),
    h("small", { title: detail }, detail),
  ];
  const parents = [...edges.map(({ blocker }) => blocker), ...(waitingFor ? [waitingFor] : [])];
  const box = { id, parents, tone: tone(state), link: href("procedure", { id }), content };
  const rest = { id: `behind ${id}`, parents: [id], tone: "plain", link: href("procedures", { state: "queued" }) };
  return undrawn > 0 ? [box, { ...rest, content: h("strong", {}, `and ${count(undrawn, "more waiter")}`) }] : [box];
}
