// The parts that several pages are made of.

import { h } from "./dom.js";
import { age, count, moment, number, words } from "./format.js";
import { href, hrefWith } from "./route.js";

/** @type {Record<string, string[]>} */
const TONES = {
  bad: [
    ...["poisoned", "abandoned", "down", "unreachable", "removed", "lost", "stalled", "stopped"],
    ...["store_behind", "node_behind", "twin", "foreign", "missing", "damaged", "outdated", "drifted"],
  ],
  warn: [
    "paused",
    "retrying",
    "retry",
    "rolling_back",
    "partial",
    "slow",
    "held_up",
    "empty",
    "behind",
    "blocked",
    "frozen",
  ],
  busy: ["running", "snapshotting", "changing", "point_of_no_return", "staged", "rolling", "undoing"],
  good: ["done", "alive", "step", "current", "applied"],
};

/**
 * The class that colours a state.
 * @param {string} state
 */
export function tone(state) {
  return Object.keys(TONES).find((name) => TONES[name]?.includes(state)) ?? "plain";
}

/** @param {string} state */
export function badge(state) {
  return h(`span.badge.${tone(state)}`, {}, words(state));
}

/**
 * @param {Child} title
 * @param {Child} [aside]
 */
export function heading(title, aside) {
  return h("div.heading", {}, h("h1", {}, title), h("p", {}, aside));
}

/**
 * @param {string} title
 * @param {Child[]} content
 */
export function card(title, ...content) {
  return h("section.card", { "data-key": title }, h("h2", {}, title), content);
}

/**
 * @param {string} title
 * @param {Child} explanation
 */
export function empty(title, explanation) {
  return h("div.empty", {}, h("strong", {}, title), h("p", {}, explanation));
}

/** @param {[string, Child][]} pairs Those without a value are left out. */
export function facts(pairs) {
  const filled = pairs.filter(([, value]) => value);
  return h(
    "dl.facts",
    {},
    filled.map(([label, value]) => h("div", { "data-key": label }, h("dt", {}, label), h("dd", {}, value))),
  );
}

/**
 * @template Row
 * @param {Row[]} rows
 * @param {(row: Row) => string} key
 * @param {[title: string, cell: (row: Row) => Child, classes?: string][]} columns
 */
export function table(rows, key, columns) {
  const titles = columns.map(([title, , classes = ""]) => h(`th.${classes}`, { scope: "col" }, title));
  const cells = (/** @type {Row} */ row) => columns.map(([, cell, classes = ""]) => h(`td.${classes}`, {}, cell(row)));
  const lines = rows.map((row) => h("tr", { "data-key": key(row) }, cells(row)));
  return h("div.scroller", {}, h("table", {}, h("thead", {}, h("tr", {}, titles)), h("tbody", {}, lines)));
}

/**
 * @param {string} label
 * @param {[text: string, target: string | false][]} steps
 */
export function pagerBar(label, steps) {
  const links = steps.map(([text, target]) =>
    h("a.button", { href: target, "aria-disabled": !target && "true" }, text),
  );
  return steps.some(([, target]) => target) && h("div.pager", {}, h("span", {}, label), links);
}

/**
 * @param {Slice<unknown>} slice
 * @param {string} parameter The one that holds the offset.
 */
export function pager({ rows, offset, size, more }, parameter) {
  const to = (/** @type {number} */ start) => hrefWith({ [parameter]: start > 0 ? String(start) : "" });
  return pagerBar(rows.length > 0 ? `${number(offset + 1)} to ${number(offset + rows.length)}` : "", [
    ["Previous", offset > 0 && to(offset - size)],
    ["Next", more && to(offset + size)],
  ]);
}

/**
 * A filter that is typed. controls.js puts its value into the address.
 * @param {string} name
 * @param {string} label
 * @param {Query} query
 */
export function searchField(name, label, query) {
  const hints = { placeholder: label, "aria-label": label, autocomplete: "off", spellcheck: "false" };
  return h("input", { type: "search", name, value: query[name] ?? "", ...hints });
}

/**
 * A filter that is chosen.
 * @param {string} name
 * @param {string} label
 * @param {Query} query
 * @param {[value: string, text: string][]} choices
 */
export function choiceField(name, label, query, choices) {
  const options = choices.map(([value, text]) => h("option", { value, selected: value === query[name] }, text));
  return h("select", { name, "aria-label": label }, options);
}

/**
 * @param {number} then
 * @param {number} now
 */
export function ago(then, now) {
  return h("time", { title: moment(then) }, `${age(then, now)} ago`);
}

/**
 * Ids start with their time, so it is the end that tells them apart.
 * @param {string} id
 * @param {string} text
 */
export function procedureLink(id, text = `…${id.slice(-8)}`) {
  return h("a", { href: href("procedure", { id }), title: id }, text);
}

/**
 * A message, with each procedure id in it as a link.
 * @param {string} message
 */
export function withLinks(message) {
  const parts = message.split(/\b([0-9a-f]{8}-[0-9a-f]{4}-7[0-9a-f]{3}-[0-9a-f]{4}-[0-9a-f]{12})\b/);
  return parts.map((part, index) => (index % 2 === 1 ? procedureLink(part, part) : part));
}

/**
 * @param {string} page
 * @param {string} name
 */
export function nameLink(page, name) {
  return h("a", { href: href(page, { name }) }, name);
}

/** @param {Brief} procedure */
export function progress({ step, activity, rows, childrenDone, childrenTotal }) {
  if (rows) return `${number(rows.done)} of ${count(rows.total, "row")}`;
  return childrenTotal > 0 ? `${number(childrenDone)} of ${number(childrenTotal)} done` : activity || step;
}

/**
 * Its progress in words, over a bar if it works through rows.
 * @param {Brief} procedure
 */
export function progressBar(procedure) {
  const { rows } = procedure;
  const bar = rows && h("progress", { value: rows.done, max: Math.max(1, rows.total), "aria-label": "Rows done" });
  return [progress(procedure), bar];
}

/** @param {Brief} procedure */
export function sqlLine({ sql }) {
  return sql && h("p.sql", { title: sql }, h("code", {}, sql));
}

/**
 * @param {Host} node
 * @param {number} [regions]
 */
export function host({ id, state }, regions = 1) {
  const text = state === "alive" ? `node ${id}` : `node ${id}, ${state}`;
  const target = { href: href("tables", { node: id }), title: count(regions, "region") };
  return h(
    `a.chip.${state === "alive" ? "plain" : "bad"}`,
    target,
    text,
    regions > 1 && h("b", {}, `×${number(regions)}`),
  );
}

/** @param {Move[]} list */
export function moves(list) {
  const move = (/** @type {Move} */ { purpose, command }) => {
    if (command === null) return h("li.remark", { "data-key": purpose }, purpose);
    const [, program, rest] = /^(\S+ --server \S+ )?(.*)$/s.exec(command) ?? [];
    const copy = h("button", { type: "button", "data-copy": command, "aria-label": `Copy: ${command}` }, "Copy");
    const line = h("div.command", {}, h("code", {}, h("span", {}, program), unbrokenFlags(rest)), copy);
    return h("li", { "data-key": command }, h("span.purpose", {}, purpose), line);
  };
  return list.length > 0 && h("ul.moves", {}, list.map(move));
}

/**
 * A line would otherwise break after a flag's dashes.
 * @param {string} text
 */
function unbrokenFlags(text = "") {
  return text.split(/(--\w+)/).map((part, index) => (index % 2 === 1 ? h("kbd", {}, part) : part));
}

/**
 * What is wrong, why, and what to type.
 * @param {Concern} item
 * @param {number} now
 */
export function concern(item, now) {
  const subject = h(item.link ? "a" : "strong", { href: item.link && href(...item.link) }, item.subject);
  const notes = [
    item.since !== null && h("span", { title: moment(item.since) }, `for ${age(item.since, now)}`),
    item.waiters > 0 && h("a", { href: href("waits") }, `holds up ${count(item.waiters, "procedure")}`),
    item.procedure && item.link?.[0] !== "procedure" && h("span", {}, "by procedure ", procedureLink(item.procedure)),
  ];
  return h(
    `article.concern.${tone(item.label)}`,
    { "data-key": `${item.subject} ${item.procedure}` },
    h("div.gist", {}, badge(item.label), h("h2", {}, subject, ` ${item.predicate}`), h("p.notes", {}, notes)),
    item.cause && h("p.cause", {}, withLinks(item.cause)),
    moves(item.moves),
  );
}
