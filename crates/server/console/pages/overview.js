// What needs attention, and the cluster in figures.

import { meter, throughput } from "../chart.js";
import { h } from "../dom.js";
import { bytes, count, number, words } from "../format.js";
import { ago, badge, card, concern, facts, heading, procedureLink, progressBar, sqlLine, table } from "../parts.js";
import { href } from "../route.js";
import { droppedLink } from "./tables.js";

/** @type {Record<string, string>} Where the concerns that do not fit are listed. */
const FULL_LISTS = {
  procedures: href("procedures", { state: "live" }),
  poisons: href("poisons"),
  jobs: href("jobs"),
};

/**
 * @param {View<OverviewPage>} view
 * @returns {Drawn}
 */
export function overview(view) {
  const { page, now } = view;
  const total = page.groups.reduce((sum, group) => sum + group.total, 0);
  const concerns = page.groups.map(({ kind, shown, total }) => [
    shown.map((item) => concern(item, now)),
    total > shown.length &&
      h("a.more", { href: FULL_LISTS[kind], "data-key": kind }, `and ${number(total - shown.length)} more ${kind}`),
  ]);
  const calm = h(
    "div.concern.good",
    {},
    h(
      "div.gist",
      {},
      badge("alive"),
      h("h2", {}, "Every datanode answers, no procedure or job is stuck, and no table is poisoned."),
    ),
    h("p.cause", {}, "This page does not read the regions. To compare them with the catalog, run metasrv verify."),
  );
  const headline = total === 0 ? "All is well" : `${count(total, "thing")} ${total === 1 ? "needs" : "need"} attention`;
  const content = [
    heading(headline, total > 1 && "Causes come before their consequences, so start at the top."),
    h(
      "div.columns",
      {},
      h("div.stack", {}, total === 0 ? calm : concerns, underWay(view)),
      h("div.stack", {}, cluster(view), card("Throughput", throughput(page, now)), servers(page), nodes(page)),
    ),
  ];
  return { title: total === 0 ? "Overview" : `(${total}) Overview`, content };
}

/** @param {View<OverviewPage>} view */
function underWay({ page, now }) {
  const states = Object.entries(page.live).map(([state, total]) =>
    h(
      "a.chip.plain",
      { href: href("procedures", { state }), "data-key": state },
      words(state),
      h("b", {}, number(total)),
    ),
  );
  if (states.length === 0) {
    const history = h("a", { href: href("procedures") }, "See those that have ended");
    return card("Under way", h("p.footnote", {}, "No procedure is live just now. ", history));
  }
  return card(
    "Under way",
    h("p.chips.inset", {}, states),
    table(page.oldest, (row) => row.id, [
      ["State", (row) => badge(row.state), "tight"],
      ["Oldest first", (row) => [procedureLink(row.id, row.summary), sqlLine(row)]],
      ["Step", progressBar, "minor"],
      ["Submitted", (row) => ago(row.submitted, now), "number.minor"],
    ]),
  );
}

/** @param {View<OverviewPage>} view */
function cluster({ page, leader, term, server }) {
  const { jobs } = page;
  const lag = jobs && jobs.worstLag !== null && `, worst lag ${bytes(jobs.worstLag)}`;
  const unknown = jobs && jobs.unmeasured > 0 && `, lag unknown for ${number(jobs.unmeasured)}`;
  const running = jobs && `${number(jobs.total - jobs.stopped)} of ${number(jobs.total)} running`;
  return card(
    "Cluster",
    facts([
      ["Leader", [h("code", {}, leader), ` in term ${term}`]],
      ["This server", server === leader ? "is the leader" : [h("code", {}, server), " follows"]],
      [
        "Tables",
        [
          h("a", { href: href("tables") }, number(page.tables)),
          page.dropped > 0 && [", and ", droppedLink(page.dropped)],
        ],
      ],
      ["Jobs", jobs && jobs.total > 0 && [h("a", { href: href("jobs") }, running), lag, unknown]],
    ]),
  );
}

/** @param {OverviewPage} page */
function servers({ servers }) {
  const rows = servers.map(({ address, alive, leader, version }) =>
    h(
      "li",
      { "data-key": address },
      h(`span.dot.${alive ? "good" : "bad"}`, {}, `${address}${alive ? "" : ", down"}`),
      h("span.regions", {}, leader && "leader"),
      h("small", {}, `version ${version}`),
    ),
  );
  return card("Servers", h("ul.nodes.servers", {}, rows));
}

/** @param {OverviewPage} page */
function nodes({ nodes }) {
  const most = Math.max(1, ...nodes.map((node) => node.regions));
  const rows = nodes.map(({ id, address, engine, alive, drained, regions, bytes: size, version }) =>
    h(
      "li",
      { "data-key": id },
      h(
        `a.dot.${alive ? "good" : "bad"}`,
        { href: href("tables", { node: id }) },
        `Node ${id}${alive ? "" : ", down"}${drained ? ", drained" : ""}`,
      ),
      h("span.regions", {}, count(regions, "region")),
      h(
        "small",
        {},
        `${address} · ${engine}`,
        h("br"),
        [size !== null && bytes(size), version && `version ${version}`].filter(Boolean).join(" · "),
      ),
      meter(0, regions / most, alive ? "busy" : "bad"),
    ),
  );
  return card("Datanodes", rows.length > 0 ? h("ul.nodes", {}, rows) : h("p.footnote", {}, "None has registered."));
}
