// The tables whose regions may differ from the catalog.

import { h } from "../dom.js";
import { concern, empty, heading, pager } from "../parts.js";

/**
 * @param {View<Slice<Concern>>} view
 * @returns {Drawn}
 */
export function poisons({ page, now }) {
  const nothing = h("section.card", {}, empty("Nothing is poisoned", "No table needs a repair."));
  const list = page.rows.map((item) => concern(item, now));
  const content = [
    heading("Poisons", "A poison marks a table whose regions may differ from the catalog."),
    h("div.stack", {}, list.length > 0 ? list : nothing, pager(page, "offset")),
  ];
  return { title: "Poisons", content };
}
