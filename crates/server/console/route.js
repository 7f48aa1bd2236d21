// The address after `#` names the page and holds its filters, so that any view can be sent to a colleague.

/** @returns {{ name: string, query: Query }} */
export function currentRoute() {
  const [, name, query] = /^#?\/?([^?]*)\??(.*)$/s.exec(location.hash) ?? [];
  return { name: name || "overview", query: Object.fromEntries(new URLSearchParams(query)) };
}

/**
 * @param {string} name
 * @param {Query} query Empty values are left out.
 */
export function href(name, query = {}) {
  const search = new URLSearchParams(Object.entries(query).filter(([, value]) => value)).toString();
  return `#/${name}${search && `?${search}`}`;
}

/**
 * The current page with some of its parameters changed.
 * @param {Query} changes
 */
export function hrefWith(changes) {
  const { name, query } = currentRoute();
  return href(name, { ...query, ...changes });
}
