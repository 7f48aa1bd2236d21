// Draws boxes and arrows in columns, each box to the right of its parents.

import { h, svg } from "./dom.js";

/**
 * @typedef {object} Box
 * @property {string} id
 * @property {string[]} parents
 * @property {string} tone
 * @property {string | false} link
 * @property {Child} content
 *
 * @typedef {{ width: number, height: number, gap: number, arrows: "to-parent" | "to-child" }} Layout
 * @typedef {{ column: number, row: number }} Place
 */

const ROW_GAP = 14;
const CORNER = 8;
/** Room for a focus ring. */
const MARGIN = 4;

/**
 * @param {Box[]} boxes
 * @param {Layout} layout
 */
export function graph(boxes, layout) {
  const { width, height, gap } = layout;
  const places = arrange(boxes);
  const corner = (/** @type {string} */ id) => {
    const { column, row } = places.get(id) ?? { column: 0, row: 0 };
    return { x: MARGIN + column * (width + gap), y: MARGIN + row * (height + ROW_GAP) };
  };
  const edges = boxes.flatMap(({ id, parents }) =>
    parents.filter((parent) => places.has(parent)).map((parent) => edge(corner(parent), corner(id), layout)),
  );
  const drawn = boxes.map(({ id, tone, link, content }) =>
    svg("foreignObject", { "data-key": id, ...corner(id), width, height }, h(`a.box.${tone}`, { href: link }, content)),
  );
  const reach = (/** @type {"x" | "y"} */ axis) => Math.max(...boxes.map(({ id }) => corner(id)[axis])) + MARGIN;
  const size = { width: reach("x") + width, height: reach("y") + height };
  return h("div.scroller.graph", {}, svg("svg", size, svg("g.edges", {}, edges), drawn));
}

/**
 * @param {{ x: number, y: number }} parent
 * @param {{ x: number, y: number }} child
 * @param {Layout} layout
 */
function edge(parent, child, { width, height, gap, arrows }) {
  const [x1, y1, x2, y2] = [parent.x + width + 2, parent.y + height / 2, child.x - 2, child.y + height / 2];
  const bend = x2 - gap / 2;
  const head = arrows === "to-parent" ? `M${x1 + 5},${y1 - 4} l-5,4 l5,4` : `M${x2 - 5},${y2 - 4} l5,4 l-5,4`;
  const turn = Math.sign(y2 - y1) * CORNER;
  const line = `M${x1},${y1} H${bend - CORNER} q${CORNER},0 ${CORNER},${turn} V${y2 - turn} q0,${turn} ${CORNER},${turn} H${x2}`;
  return svg("path", { d: `${line} ${head}` });
}

/**
 * Goes depth first, so that a box shares its row with its first child and families stay together.
 * @param {Box[]} boxes
 */
function arrange(boxes) {
  const known = new Set(boxes.map(({ id }) => id));
  /** @type {Map<string, Place>} */
  const places = new Map();
  let rows = 0;
  const isReady = (/** @type {Box} */ box) =>
    !places.has(box.id) && box.parents.every((parent) => places.has(parent) || !known.has(parent));
  const place = (/** @type {Box} */ box, /** @type {number} */ row) => {
    const column = Math.max(-1, ...box.parents.map((parent) => places.get(parent)?.column ?? -1)) + 1;
    places.set(box.id, { column, row });
    let isRowFree = true;
    for (const child of boxes.filter(({ parents }) => parents.includes(box.id))) {
      if (!isReady(child)) continue;
      place(child, isRowFree ? row : rows++);
      isRowFree = false;
    }
  };
  for (const box of boxes) if (isReady(box)) place(box, rows++);
  // Whatever is left is part of a cycle.
  for (const box of boxes) if (!places.has(box.id)) place(box, rows++);
  return places;
}
