// Builds and updates elements. A string always becomes a text node, and is never read as HTML.

export const byId = (id) => document.getElementById(id);

/** Makes an HTML element. Attributes and children that are false, null or undefined are left out. */
export function h(tag, attributes, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

/** Makes an SVG element in the same way. */
export function svg(tag, attributes, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/**
 * Makes an element's children look like these, and changes only what differs.
 *
 * So focus, selections, animations and open <details> outlast a redraw. An element that is kept
 * keeps its first listeners. A `data-key` keeps one element from being turned into another's.
 * The children of one with `data-drawn-apart` are left alone.
 */
export function patch(parent, ...children) {
  const wanted = nodesOf(children);
  const keyed = new Map([...parent.children].map((child) => [keyOf(child), child]));
  let current = parent.firstChild;
  for (const node of wanted) {
    const old = keyOf(node) ? keyed.get(keyOf(node)) : current;
    keyed.delete(keyOf(node));
    const kept = old?.nodeName === node.nodeName && keyOf(old) === keyOf(node) ? update(old, node) : node;
    if (kept === current) current = current.nextSibling;
    else parent.insertBefore(kept, current);
  }
  while (current) {
    const unwanted = current;
    current = current.nextSibling;
    unwanted.remove();
  }
}

const isPresent = (value) => value !== false && value !== null && value !== undefined;
const keyOf = (node) => node.dataset?.key;

function nodesOf(children) {
  const present = children.flat(Infinity).filter((child) => isPresent(child) && child !== "");
  return present.map((child) => (child instanceof Node ? child : new Text(child)));
}

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.replace(/^on/, ""), value);
    else if (isPresent(value)) setAttribute(element, name, value === true ? "" : value);
  }
  for (const node of nodesOf(children)) element.append(node);
  return element;
}

function setAttribute(element, name, value) {
  if (name === "style") element.style.cssText = value; // the security policy refuses the attribute
  else element.setAttribute(name, value);
}

function update(old, fresh) {
  if (old instanceof Text) {
    if (fresh.data.startsWith(old.data)) old.appendData(fresh.data.slice(old.length));
    else old.data = fresh.data;
    return old;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else setAttribute(old, name, value);
  }
  if (!old.hasAttribute("data-drawn-apart")) patch(old, [...fresh.childNodes]);
  return old;
}
