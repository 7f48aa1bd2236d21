// Tables, and where their regions lie.

import { h } from "../dom.js";
import { count, number } from "../format.js";
import {
  badge,
  card,
  choiceField,
  concern,
  empty,
  facts,
  table as grid,
  heading,
  host,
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
    ["Columns", (row) => number(row.columns), "number.minor"],
    ["Version", (row) => row.version, "number.minor"],
  ]);
  const nothing = empty("No tables", page.total > 0 ? "None matches the filters." : "Create one with metasrv sql.");
  const content = [
    heading("Tables", `${count(page.total, "table")}, by name`),
    h("section.card", {}, filters, page.tables.rows.length > 0 ? list : nothing, pager(page.tables, "offset")),
  ];
  return { title: "Tables", content };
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
  ]);
  const columns = grid(page.columns.rows, (row) => row.name, [
    ["Name", (row) => row.name],
    ["Type", (row) => h("code", {}, row.type)],
    ["Nullable", (row) => (row.nullable ? "yes" : "no")],
    ["Default", (row) => h("code", {}, row.default), "minor"],
  ]);
  const details = facts([
    ["Id", page.id],
    ["Version", page.version],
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
  ];
  const content = [
    heading(page.name, page.comment ?? "Table"),
    h("div.columns", {}, h("div.stack", {}, main), card("Details", details)),
  ];
  return { title: page.name, content };
}
