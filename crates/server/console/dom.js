// Builds elements, and brings the page in line with them. No string is ever parsed as markup.

/** @typedef {Record<string, string | number | boolean | null | undefined>} Attributes */

/**
 * An HTML element. `name` may carry classes, as in `div.card.wide`.
 * @param {string} name
 * @param {Attributes} attributes
 * @param {Child[]} children
 */
export function h(name, attributes = {}, ...children) {
  return build("http://www.w3.org/1999/xhtml", name, attributes, children);
}

/**
 * An SVG element.
 * @param {string} name
 * @param {Attributes} attributes
 * @param {Child[]} children
 */
export function svg(name, attributes = {}, ...children) {
  return build("http://www.w3.org/2000/svg", name, attributes, children);
}

/**
 * @param {string} namespace
 * @param {string} name
 * @param {Attributes} attributes
 * @param {Child[]} children
 * @returns {Element}
 */
function build(namespace, name, attributes, children) {
  const [tag = "", ...classes] = name.split(".");
  const element = document.createElementNS(namespace, tag);
  element.classList.add(...classes.filter(Boolean));
  for (const [attribute, value] of Object.entries(attributes)) {
    if (value !== false && value !== null && value !== undefined) {
      element.setAttribute(attribute, value === true ? "" : String(value));
    }
  }
  element.append(...nodes(children));
  return element;
}

/**
 * @param {Child} child
 * @returns {Node[]}
 */
function nodes(child) {
  if (Array.isArray(child)) return child.flatMap(nodes);
  if (child instanceof Node) return [child];
  return child === null || child === undefined || child === false || child === "" ? [] : [new Text(String(child))];
}

/**
 * Makes `parent` hold `content`, and touches only what differs. So scrolling, selection and focus outlast an update.
 * Siblings are matched by `data-key`, or else by tag, class and order.
 * @param {Element} parent
 * @param {Child} content
 */
export function update(parent, content) {
  const [present, wanted] = [identify([...parent.childNodes]), identify(nodes(content))];
  for (const [identity, node] of present) {
    if (!wanted.has(identity)) parent.removeChild(node);
  }
  let next = parent.firstChild;
  for (const [identity, model] of wanted) {
    const node = present.get(identity) ?? model;
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
    if (node instanceof Element && model instanceof Element) {
      if (node !== model) conform(node, model);
    } else if (node.nodeValue !== model.nodeValue) {
      node.nodeValue = model.nodeValue;
    }
  }
}

/** @param {Node[]} siblings */
function identify(siblings) {
  /** @type {Map<string, number>} */
  const counts = new Map();
  return new Map(
    siblings.map((node) => {
      const key = node instanceof Element ? (node.getAttribute("data-key") ?? node.classList[0]) : "";
      const kind = `${node.nodeName} ${key}`;
      counts.set(kind, (counts.get(kind) ?? 0) + 1);
      return [`${counts.get(kind)} ${kind}`, node];
    }),
  );
}

/**
 * @param {Element} element
 * @param {Element} model
 */
function conform(element, model) {
  for (const name of element.getAttributeNames()) {
    // Whether a <details> is open is the reader's choice.
    if (!model.hasAttribute(name) && name !== "open") element.removeAttribute(name);
  }
  for (const { name, value } of model.attributes) {
    if (element.getAttribute(name) !== value) element.setAttribute(name, value);
  }
  const value = isField(model) ? model.value : "";
  update(element, [...model.childNodes]);
  if (isField(element) && element !== document.activeElement) element.value = value;
}

/**
 * @param {unknown} element
 * @returns {element is HTMLInputElement | HTMLSelectElement}
 */
export function isField(element) {
  return element instanceof HTMLInputElement || element instanceof HTMLSelectElement;
}

/** @param {string} id One of those in index.html. */
export function byId(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}
