// Describes elements, and patches the page to match, so that focus and scrolling outlast an update.
// A string only ever becomes a text node.

const SVG = "http://www.w3.org/2000/svg";
const DESCRIPTIONS = new WeakMap();

/**
 * @typedef {{tag: string, props: Record<string, any>, children: Child[]}} Description
 * @typedef {Description | string} Child
 */

/**
 * `tag` may have classes, as in `td.number`. An element whose `key` changes is replaced. One with
 * `mount` fills itself: that is called with it, once.
 * @param {string} tag
 * @param {...any} rest Its attributes, if any, and then its children. Null and false are left out.
 * @returns {Description}
 */
export function h(tag, ...rest) {
  const [name, ...classes] = tag.split(".");
  const hasProps = rest[0]?.constructor === Object && !("tag" in rest[0]);
  const props = hasProps ? { ...rest.shift() } : {};
  if (classes.length) props.class = [...classes, props.class ?? ""].join(" ").trim();
  return { tag: name, props, children: flatten(rest) };
}

/** @param {any[]} children @returns {Child[]} */
function flatten(children) {
  const shown = children.flat(Infinity).filter((child) => child != null && child !== false);
  return shown.map((child) => (typeof child === "object" ? child : String(child)));
}

/** @param {Element} parent @param {...any} children */
export function render(parent, ...children) {
  const [focused, target] = [document.activeElement, document.activeElement?.getAttribute("href")];
  patchChildren(parent, flatten(children));
  // In a list that has shifted, the focus stays with the link's target, and not with its place.
  if (target && focused.getAttribute("href") !== target) {
    [...parent.querySelectorAll("a")].find((link) => link.getAttribute("href") === target)?.focus({ preventScroll: true });
  }
}

/** @param {Element} parent @param {Child[]} children */
function patchChildren(parent, children) {
  let node = parent.firstChild;
  for (const child of children) {
    let current = node;
    if (!current || !isAlike(current, child)) {
      current = create(parent, child);
      if (node) node.replaceWith(current);
      else parent.append(current);
    }
    if (typeof child !== "string") patch(current, child);
    else if (current.data !== child) current.data = child;
    node = current.nextSibling;
  }
  while (node) {
    const surplus = node;
    node = node.nextSibling;
    surplus.remove();
  }
}

/** @param {Node} node @param {Child} child @returns {boolean} */
function isAlike(node, child) {
  if (typeof child === "string") return node.nodeType === Node.TEXT_NODE;
  const before = DESCRIPTIONS.get(node);
  return before?.tag === child.tag && before.props.key === child.props.key;
}

/** @param {Element} parent @param {Child} child @returns {Node} */
function create(parent, child) {
  if (typeof child === "string") return document.createTextNode(child);
  const isSvg = child.tag === "svg" || parent.namespaceURI === SVG;
  return isSvg ? document.createElementNS(SVG, child.tag) : document.createElement(child.tag);
}

/** @param {Element} element @param {Description} description */
function patch(element, description) {
  const [before, { props }] = [DESCRIPTIONS.get(element)?.props, description];
  DESCRIPTIONS.set(element, description);
  if (!props.mount) patchChildren(element, description.children);
  for (const name in { ...before, ...props }) {
    if (props[name] !== before?.[name] || name === "value") set(element, name, props[name]);
  }
  if (!before) props.mount?.(element);
}

/** @param {Element} element @param {string} name @param {any} value */
function set(element, name, value) {
  if (name === "key" || name === "mount") return;
  if (name.startsWith("on")) element[name] = value ?? null;
  else if (name === "style") element.style.cssText = value ?? "";
  // What the user is typing is newer than what was loaded.
  else if (name === "value") element.value = element === document.activeElement ? element.value : value;
  else if (value == null || value === false) element.removeAttribute(name);
  else element.setAttribute(name, value === true ? "" : value);
}
