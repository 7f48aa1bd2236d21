// Throughput as bars.

import { h, svg } from "./dom.js";
import { clock, count, duration, number } from "./format.js";

const HEIGHT = 100;
/** The headline rate is the mean of this many whole periods. */
const RATE_PERIODS = 2;

/**
 * @param {OverviewPage} page
 * @param {number} now
 */
export function throughput({ periods, periodMs }, now) {
  const totals = periods.map(([done, other]) => done + other);
  const sum = (/** @type {number[]} */ values) => values.reduce((total, value) => total + value, 0);
  const perSecond = (/** @type {number} */ ended) => number((ended * 1000) / periodMs);
  const peak = Math.max(...totals);
  const scale = (/** @type {number} */ ended) => ended && Math.max(3, (ended / peak) * HEIGHT);
  const bars = periods.map(([done, other], x) => {
    const start = (Math.floor(now / periodMs) - periods.length + 1 + x) * periodMs;
    const bar = (/** @type {string} */ tone, /** @type {number} */ height) =>
      svg(`rect.${tone}`, { x, y: HEIGHT - height, width: 0.8, height });
    const title = svg("title", {}, `${clock(start)} UTC: ${number(done)} done, ${number(other)} not done`);
    return done + other > 0 && svg("g", {}, title, bar("busy", scale(done + other)), bar("warn", scale(other)));
  });
  const span = duration(periods.length * periodMs);
  const label = `${count(sum(totals), "procedure")} ended in the last ${span}`;
  const frame = { viewBox: `0 0 ${periods.length} ${HEIGHT}`, preserveAspectRatio: "none" };
  const rate = perSecond(sum(totals.slice(-RATE_PERIODS - 1, -1)) / RATE_PERIODS);
  const notDone = sum(periods.map(([, other]) => other));
  return h(
    "div.throughput",
    {},
    h("p.figure", {}, h("b", {}, rate), " procedures a second", h("span", {}, `peak ${perSecond(peak)}`)),
    svg("svg", { ...frame, role: "img", "aria-label": label }, bars),
    h(
      "p.legend",
      {},
      h("span.dot.busy", {}, `${number(sum(totals) - notDone)} done`),
      h("span.dot.warn", {}, `${number(notDone)} not done`),
      h("span", {}, `last ${span}`),
    ),
  );
}

/**
 * A bar that covers a part of its track. Both ends are from 0 to 1.
 * @param {number} from
 * @param {number} to
 * @param {string} tone
 */
export function meter(from, to, tone) {
  const width = Math.max(1.5, (to - from) * 100);
  const bar = svg(`rect.${tone}`, {
    x: `${Math.min(from * 100, 100 - width)}%`,
    width: `${width}%`,
    height: "100%",
    rx: 2,
  });
  return svg("svg.meter", { "aria-hidden": "true" }, bar);
}
