// Stream jobs, and the fragments of one.

import { meter } from "../chart.js";
import { h } from "../dom.js";
import { bytes, count, number } from "../format.js";
import { graph } from "../graph.js";
import { badge, card, concern, empty, facts, heading, nameLink, pager, table, tone } from "../parts.js";
import { href } from "../route.js";

/**
 * @param {View<Slice<Job>>} view
 * @returns {Drawn}
 */
export function jobs({ page }) {
  const nothing = empty("No jobs", "CREATE TABLE ... FROM a source, or CREATE SINK, starts one.");
  const content = [
    heading("Stream jobs", "Lag is the log or outbox that a job has yet to read."),
    h("section.card", {}, page.rows.length > 0 ? list(page.rows) : nothing, pager(page, "offset")),
  ];
  return { title: "Jobs", content };
}

/** @param {Job[]} rows */
function list(rows) {
  return table(rows, (row) => row.name, [
    ["State", (row) => badge(row.state), "tight"],
    [
      "Name",
      (row) => [nameLink("job", row.name), h("p.note", {}, row.kind === "sink" ? `to ${row.to}` : `from ${row.from}`)],
    ],
    ["Node", (row) => row.node, "number.minor"],
    ["Lag", (row) => bytes(row.lag), "number"],
  ]);
}

/**
 * @param {View<JobPage>} view
 * @returns {Drawn}
 */
export function job({ page, now }) {
  const { name, state, node, version, from, to, lag, retainedWal, snapshot, kind } = page.job;
  const copied = snapshot && [
    `${number(snapshot.done)} of ${count(snapshot.total, "key range")}, ${count(snapshot.rows, "row")}`,
    meter(0, snapshot.done / Math.max(1, snapshot.total), "busy"),
  ];
  const details = facts([
    ["State", [badge(state), ` on node ${node}`]],
    ["Lag", bytes(lag)],
    ["Retained WAL", kind === "table" && bytes(retainedWal)],
    ["Snapshot", copied],
    ["From", from],
    ["To", kind === "table" ? nameLink("table", to) : to],
    ["Version", version],
  ]);
  const stack = [
    page.concern && concern(page.concern, now),
    card("Fragments", fragments(page)),
    h("div.columns", {}, card("Jobs in this graph", list(page.related)), card("Details", details)),
  ];
  return { title: name, content: [heading(name, "Stream job"), h("div.stack", {}, stack)] };
}

/** @param {JobPage} page */
function fragments({ fragments, related }) {
  const boxes = fragments.map(({ id, kind, upstream, job: name, detail }) => {
    // A plain table's job has no actor, and so no state.
    const owner = related.find((other) => other.name === name);
    const reads = owner && (kind === "source" || kind === "merge");
    const gauge = reads && (owner.state === "stopped" ? owner.state : `lag ${bytes(owner.lag)}`);
    const content = [
      h("p", {}, h("span.kind", {}, kind), h("span", {}, gauge)),
      h("strong", { title: name }, brief(name)),
      h("small.long", { title: detail }, brief(detail)),
    ];
    const link = href(owner ? "job" : "table", { name });
    return { id: String(id), parents: upstream.map(String), tone: tone(owner?.state ?? ""), link, content };
  });
  return graph(boxes, { width: 176, height: 104, gap: 36, arrows: "to-child" });
}

/** @param {string} text */
function brief(text) {
  return text.replace(/(^| )default\.public\./, "$1");
}
