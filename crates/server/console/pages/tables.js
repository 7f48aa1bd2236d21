// Tables, and where their regions lie.

import { h } from "../dom.js";
import { age, bytes, count, moment, number } from "../format.js";
import {
  ago,
  badge,
  card,
  choiceField,
  concern,
  empty,
  facts,
  table as grid,
  heading,
  host,
  moves,
  nameLink,
  pager,
  searchField,
} from "../parts.js";
import { href } from "../route.js";

/**
 * @param {View<TablesPage>} view
 * @returns {Drawn}
 */
export function tables({ page, query }) {
  /** @type {[string, string][]} */
  const nodes = [...new Set([...page.nodes, query.node ?? ""])].filter(Boolean).map((id) => [id, `on node ${id}`]);
  const filters = h(
    "div.filters",
    {},
    searchField("search", "Any part of a name", query),
    choiceField("node", "Node", query, [["", "on any node"], ...nodes]),
  );
  const list = grid(page.tables.rows, (row) => row.name, [
    ["Name", (row) => [nameLink("table", row.name), row.poisoned && [" ", badge("poisoned")]]],
    ["Regions", (row) => spread(row.spread)],
    ["Size", (row) => bytes(row.bytes), "number"],
    ["Columns", (row) => number(row.columns), "number.minor"],
    ["Version", (row) => row.version, "number.minor"],
  ]);
  const nothing = empty("No tables", page.total > 0 ? "None matches the filters." : "Create one with metasrv sql.");
  const content = [
    heading("Tables", [
      `${count(page.total, "table")}, by name`,
      page.dropped > 0 && [", and ", droppedLink(page.dropped)],
    ]),
    h("section.card", {}, filters, page.tables.rows.length > 0 ? list : nothing, pager(page.tables, "offset")),
  ];
  return { title: "Tables", content };
}

/** @param {number} total */
export function droppedLink(total) {
  return h("a", { href: href("dropped") }, `${number(total)} dropped`);
}

/**
 * @param {View<DroppedPage>} view
 * @returns {Drawn}
 */
export function dropped({ page, now }) {
  const list = page.rows.map((row) =>
    h(
      "article.concern.plain",
      { "data-key": row.keptAs },
      h(
        "div.gist",
        {},
        h("h2", {}, h("a", { href: href("table", { name: row.keptAs }) }, row.name)),
        h(
          "p.notes",
          {},
          h("span", {}, "dropped ", ago(row.at, now)),
          h("span", { title: moment(row.until) }, `kept for ${age(now, row.until)} more`),
          h("span", {}, bytes(row.bytes)),
          spread(row.spread),
        ),
      ),
      moves(row.moves),
    ),
  );
  const nothing = h("section.card", {}, empty("No dropped table is kept", "They are purged after --keep-dropped."));
  const content = [
    heading("Dropped tables", "Each keeps its rows until it is purged. The oldest comes first."),
    h("div.stack", {}, list.length > 0 ? list : nothing, pager(page, "offset")),
  ];
  return { title: "Dropped tables", content };
}

/**
 * @param {string} title
 * @param {Slice<Definition>} slice
 */
function definitions(title, slice) {
  const list = grid(slice.rows, (row) => row.name, [
    ["Name", (row) => row.name, "tight"],
    ["Definition", (row) => [h("code", {}, row.definition), row.comment && h("p.comment", {}, row.comment)]],
  ]);
  return slice.rows.length > 0 && card(title, list, pager(slice, title.toLowerCase()));
}

/** @param {Spread} shares */
function spread(shares) {
  return h(
    "span.chips",
    {},
    shares.map(({ node, regions }) => host(node, regions)),
  );
}

/**
 * @param {View<TablePage>} view
 * @returns {Drawn}
 */
export function table({ page, now }) {
  const regions = grid(page.regions.rows, (row) => row.id, [
    ["Id", (row) => row.id, "tight"],
    ["On", (row) => host(row.node), "tight"],
    ["Address", (row) => row.address, "minor.tight"],
    ["Location", (row) => h("code", {}, row.location)],
    ["Size", (row) => bytes(row.bytes), "number"],
  ]);
  const columns = grid(page.columns.rows, (row) => row.name, [
    ["Name", (row) => row.name, "tight"],
    ["Type", (row) => h("code", {}, row.type), "tight"],
    ["Nullable", (row) => (row.nullable ? "yes" : "no"), "tight"],
    [
      "Default and comment",
      ({ identity, default: value, comment }) => [
        h("code", {}, identity ? `generated ${identity} as identity` : value),
        comment && h("p.comment", {}, comment),
      ],
    ],
  ]);
  const details = facts([
    ["Id", page.id],
    ["Version", page.version],
    ["Size", bytes(page.bytes)],
    ["Lives in", page.physical && nameLink("table", page.physical)],
    ["Primary key", page.primaryKey],
    ["Partitions", page.partition && h("code", {}, page.partition)],
    ["Regions", spread(page.spread)],
    ["Jobs", page.jobs.length > 0 && page.jobs.map((name) => h("p", {}, nameLink("job", name)))],
    ["History", h("a", { href: href("procedures", { table: page.name }) }, "its procedures")],
  ]);
  const main = [
    page.concerns.map((item) => concern(item, now)),
    card("Regions", regions, pager(page.regions, "regions")),
    card("Columns", columns, pager(page.columns, "columns")),
    definitions("Constraints", page.constraints),
    definitions("Indexes", page.indexes),
  ];
  const content = [
    heading(page.name, page.isDropped ? h("a", { href: href("dropped") }, "Dropped table") : (page.comment ?? "Table")),
    h("div.columns", {}, h("div.stack", {}, main), card("Details", details)),
  ];
  return { title: page.name, content };
}
