// One procedure: why it stands where it does, what to type, and all that is known of it.

import { h } from "../dom.js";
import { age, bytes, capitalized, duration, moment, number } from "../format.js";
import {
  badge,
  card,
  facts,
  heading,
  host,
  moves,
  nameLink,
  pager,
  procedureLink,
  progress,
  progressBar,
  table,
  tone,
  withLinks,
} from "../parts.js";
import { timeline } from "../timeline.js";

/**
 * @param {View<ProcedurePage>} view
 * @returns {Drawn}
 */
export function procedure({ page, now }) {
  const { summary, id } = page.procedure;
  const warnings = page.warnings.map((warning) => h("li", {}, withLinks(warning)));
  const main = [
    standing(page),
    shards(page),
    sql(page),
    card("Timeline", timeline(page, now)),
    children(page),
    warnings.length > 0 && card("Warnings", h("ul.lines", {}, warnings)),
    json("Output", page.output, page.inFull),
    json("Dump", page.dump, page.inFull),
  ];
  const side = [details(page, now), regions(page), locks(page)];
  const content = [
    heading(summary, ["Procedure ", h("code", {}, id)]),
    h("div.columns", {}, h("div.stack", {}, main), h("div.stack", {}, side)),
  ];
  return { title: summary, content };
}

/** @param {ProcedurePage} page */
function standing({ procedure: { state, error }, meaning, blockers, heldUpBy, moves: next }) {
  const others = heldUpBy ? [heldUpBy] : blockers;
  const other = (/** @type {Brief} */ { id, state, summary, error }) => [
    h(
      "p.cause",
      { "data-key": id },
      heldUpBy ? "Held up by " : "Blocked by ",
      procedureLink(id, summary),
      " ",
      badge(state),
    ),
    error && h("p.cause", {}, withLinks(error)),
  ];
  return h(
    `div.concern.${tone(state)}`,
    {},
    h("div.gist", {}, badge(state), h("h2", {}, capitalized(meaning))),
    error && h("p.cause", {}, withLinks(error)),
    others.map(other),
    moves(next),
  );
}

/**
 * @param {ProcedurePage} page
 * @param {number} now
 */
function details(page, now) {
  const { finished, submitted, attempts, requester, waitingFor } = page.procedure;
  return card(
    "Details",
    facts([
      ["Type", page.type.split("::").at(-1)],
      ["Part of", page.parent && procedureLink(page.parent)],
      ["Step", page.procedure.step],
      ["Progress", progress(page.procedure) !== page.procedure.step && progressBar(page.procedure)],
      ["Attempts", attempts > 1 && number(attempts)],
      ["Next attempt", page.nextAttempt !== null && `in ${age(now, page.nextAttempt)}`],
      ["Waiting for", waitingFor],
      ["Cancellable", finished === null && page.cancellable],
      ["Asked by", requester],
      ["Submitted", moment(submitted)],
      ["Took", finished !== null && duration(finished - submitted)],
      ["Request id", page.requestId && h("code", {}, page.requestId)],
    ]),
  );
}

/** @param {ProcedurePage} page */
function shards({ shards }) {
  /** @param {ShardActivity} row */
  const doing = (row) => [
    row.statement && h("p.sql", {}, h("code", {}, row.statement)),
    row.blocker && h("p.note", {}, `Line ${row.line} is blocked by ${row.blocker}`),
    row.blocks_reads.length > 0 && h("p.note", {}, `Blocks reads of ${row.blocks_reads.join(", ")}`),
    row.blocks_writes.length > 0 && h("p.note", {}, `Blocks writes to ${row.blocks_writes.join(", ")}`),
    row.rewrites.length > 0 && h("p.note", {}, `Rewrites ${row.rewrites.join(", ")}`),
  ];
  const list = table(shards, (row) => row.shard, [
    ["State", (row) => badge(row.state), "tight"],
    ["Shard", (row) => [row.shard, doing(row)]],
    ["Time", (row) => duration(row.millis), "number"],
  ]);
  return shards.length > 0 && card("Shards", list);
}

/** @param {ProcedurePage} page */
function children({ children, procedure }) {
  const list = table(children.rows, (row) => row.id, [
    ["State", (row) => badge(row.state ?? "not_started"), "tight"],
    [capitalized(progress(procedure)), (row) => (row.state ? procedureLink(row.id, row.summary) : row.summary)],
  ]);
  return procedure.childrenTotal > 0 && card("Children", list, pager(children, "children"));
}

/** @param {ProcedurePage} page */
function regions({ regions }) {
  const list = table(regions.rows, (row) => row.id, [
    ["Id", (row) => row.id, "tight"],
    ["Table", (row) => nameLink("table", row.table)],
    ["On", (row) => host(row.node), "number"],
  ]);
  return regions.rows.length + regions.offset > 0 && card("Regions", list, pager(regions, "regions"));
}

/** @param {ProcedurePage} page */
function locks({ locks, procedure }) {
  const lines = locks.map(({ key, exclusive }) =>
    h("li", {}, h("code", {}, key), h("small", {}, exclusive ? "exclusive" : "shared")),
  );
  return procedure.finished === null && lines.length > 0 && card("Locks", h("ul.lines", {}, lines));
}

/**
 * @param {string} title
 * @param {LongText | null} value
 * @param {string} command Prints it whole.
 */
function json(title, value, command) {
  if (!value) return null;
  return h(
    "details.card",
    { "data-key": title },
    h("summary", {}, title, h("small", {}, bytes(value.bytes))),
    longText(value, command),
  );
}

/** @param {ProcedurePage} page */
function sql({ sql, inFull }) {
  return sql && card("SQL", longText(sql, inFull));
}

/**
 * @param {LongText} value
 * @param {string} command Prints it whole.
 */
function longText({ text, cut }, command) {
  return [
    cut && h("div.inset", {}, moves([{ purpose: "See all of it", command }])),
    h("pre", { tabindex: 0 }, text, cut && "…"),
  ];
}
