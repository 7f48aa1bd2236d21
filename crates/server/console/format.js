// Numbers, times and sizes for people.

/** @param {number} value */
export function number(value) {
  return value.toLocaleString("en-US", { maximumFractionDigits: value < 10 ? 1 : 0 });
}

/**
 * "1 row", "2 rows".
 * @param {number} value
 * @param {string} noun
 */
export function count(value, noun) {
  return `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
}

/** @param {number} milliseconds */
export function duration(milliseconds) {
  if (milliseconds < 1000) return `${Math.max(0, milliseconds)} ms`;
  const seconds = milliseconds / 1000;
  if (seconds < 120) return `${number(seconds)} s`;
  if (seconds < 7200) return `${Math.floor(seconds / 60)} min`;
  return seconds < 172800 ? `${Math.floor(seconds / 3600)} h` : `${Math.floor(seconds / 86400)} days`;
}

/**
 * The time from `then` to `now`, in whole seconds at the finest.
 * @param {number} then
 * @param {number} now
 */
export function age(then, now) {
  return duration(Math.max(1000, Math.round((now - then) / 1000) * 1000));
}

/**
 * The time of day in UTC, as logs and commands give it.
 * @param {number} at
 */
export function clock(at) {
  return new Date(at).toISOString().slice(11, 19);
}

/** @param {number} at */
export function moment(at) {
  return `${new Date(at).toISOString().slice(0, 10)} ${clock(at)} UTC`;
}

/** @param {number | null} value Null while unknown. */
export function bytes(value) {
  if (value === null) return "unknown";
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, value)) / 10));
  return `${number(value / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/**
 * "rolled_back" as "rolled back".
 * @param {string} name
 */
export function words(name) {
  return name.replaceAll("_", " ");
}

/** @param {string} text */
export function capitalized(text) {
  return text.charAt(0).toUpperCase() + text.slice(1);
}
