// Fleets, and one fleet's shards against its migrations.

import { h } from "../dom.js";
import { number } from "../format.js";
import { ago, badge, card, concern, empty, heading, nameLink, pager, procedureLink, table, tone } from "../parts.js";

const VERSION_CHARS = 14;

/**
 * @param {View<Slice<Fleet>>} view
 * @returns {Drawn}
 */
export function fleets({ page, now }) {
  const chip = (/** @type {[string, number]} */ [state, shards]) => [
    h(`span.chip.${tone(state)}`, { "data-key": state }, `${number(shards)} ${state}`),
    " ",
  ];
  const list = table(page.rows, (row) => row.name, [
    ["Name", (row) => nameLink("fleet", row.name)],
    ["Shards", (row) => (row.seen === null ? "none seen" : row.states.map(chip))],
    ["Newest migration", (row) => row.newest, "minor"],
    ["Seen", (row) => row.seen !== null && ago(row.seen, now), "number"],
  ]);
  const nothing = empty("No fleets", "CREATE DATABASE app WITH (fleet = true) makes one.");
  const content = [
    heading("Fleets", "Databases whose shards are your own PostgreSQL databases or schemas."),
    h("section.card", {}, page.rows.length > 0 ? list : nothing, pager(page, "offset")),
  ];
  return { title: "Fleets", content };
}

/**
 * @param {View<FleetPage>} view
 * @returns {Drawn}
 */
export function fleet({ page, now }) {
  const history = table(page.migrations.rows, (row) => row.version, [
    ["State", (row) => badge(row.state), "tight"],
    ["File", (row) => procedureLink(row.procedure, row.file)],
    ["By", (row) => row.by, "minor"],
    ["When", (row) => ago(row.at, now), "number"],
  ]);
  const stack = [
    page.concerns.map((item) => concern(item, now)),
    card("Shards", shards(page), pager(page.shards, "shards")),
    page.migrations.rows.length > 0 && card("Migrations", history, pager(page.migrations, "migrations")),
  ];
  const aside = page.seen === null ? "Its shards are slow to answer" : ["Fleet, as seen ", ago(page.seen, now)];
  return { title: page.name, content: [heading(page.name, aside), h("div.stack", {}, stack)] };
}

/** @param {FleetPage} page */
function shards({ shards, charted }) {
  /** @type {[string, (row: Shard) => Child, string][]} */
  const versions = charted.map(({ version, file }, index) => [
    version.slice(0, VERSION_CHARS),
    (row) => mark(row.has[index] ?? null, file),
    "tight",
  ]);
  const list = table(shards.rows, (row) => row.name, [
    ["State", (row) => badge(row.state), "tight"],
    ["Shard", (row) => [row.name, h("p.note", {}, row.schema === null ? row.url : `${row.schema} in ${row.url}`)]],
    ...versions,
  ]);
  return shards.rows.length > 0 ? list : empty("No shards", "metasrv shard add joins one.");
}

/**
 * @param {boolean | null} has
 * @param {string} file
 */
function mark(has, file) {
  const [text, colour] = has === null ? ["unknown", "plain"] : has ? ["has", "good"] : ["lacks", "warn"];
  return h(`span.badge.${colour}`, { title: file }, text);
}
