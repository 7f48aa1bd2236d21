// Live and finished procedures, newest first.

import { h } from "../dom.js";
import { duration, number, words } from "../format.js";
import {
  ago,
  badge,
  choiceField,
  empty,
  heading,
  pagerBar,
  procedureLink,
  progressBar,
  searchField,
  sqlLine,
  table,
  withLinks,
} from "../parts.js";
import { hrefWith } from "../route.js";

const LIVE_STATES = ["queued", "running", "retrying", "rolling_back", "paused"];
const FINAL_STATES = ["done", "failed", "rolled_back", "partial", "poisoned", "abandoned"];
/** How many pages the address remembers the way back through. */
const MAX_TRAIL = 50;

/**
 * @param {View<ProceduresPage>} view
 * @returns {Drawn}
 */
export function procedures({ page, now, query }) {
  /** @type {[string, string][]} */
  const states = [...LIVE_STATES, ...FINAL_STATES].map((state) => [state, words(state)]);
  const filters = h(
    "div.filters",
    {},
    searchField("table", "Part of a table's name, or a procedure id", query),
    choiceField("state", "State", query, [
      ["", "any state"],
      ["live", "any live state"],
      ["unsuccessful", "did not succeed"],
      ...states,
    ]),
  );
  const list = table(page.rows, (row) => row.id, [
    ["State", (row) => badge(row.state), "tight"],
    ["What", (row) => [procedureLink(row.id, row.summary), sqlLine(row), note(row)]],
    ["Step", (row) => row.state !== "done" && progressBar(row), "minor"],
    ["Asked by", (row) => row.requester, "minor"],
    ["Took", (row) => row.finished !== null && duration(row.finished - row.submitted), "number.minor"],
    ["Submitted", (row) => ago(row.submitted, now), "number.minor"],
  ]);
  const nothing = empty(
    "No procedures",
    query.table || query.state ? "None matches the filters." : "Every change runs as one.",
  );
  const content = [
    heading("Procedures", `${number(page.live)} live, and ${number(page.kept)} finished in history`),
    h("section.card", {}, filters, page.rows.length > 0 ? list : nothing, pager(page, query)),
  ];
  return { title: "Procedures", content };
}

/** @param {Brief} row */
function note({ blockedBy: [blocker], error }) {
  return blocker
    ? h("p.note", {}, "blocked by ", procedureLink(blocker))
    : error && h("p.note", { title: error }, withLinks(error));
}

/**
 * A page starts before a given procedure, not at an offset, so it holds still while new ones arrive.
 * @param {ProceduresPage} page
 * @param {Query} query
 */
function pager({ next }, { before = "", trail = "" }) {
  const earlier = trail.split("-").filter(Boolean);
  const onward = [...earlier, before].filter(Boolean).slice(-MAX_TRAIL);
  return pagerBar("", [
    ["Newest", before !== "" && hrefWith({ before: "", trail: "" })],
    ["Newer", before !== "" && hrefWith({ before: earlier.at(-1) ?? "", trail: earlier.slice(0, -1).join("-") })],
    ["Older", next !== null && hrefWith({ before: String(next), trail: onward.join("-") })],
  ]);
}
