// Builds elements. Strings only ever become text nodes, so no prompt or answer is parsed as HTML.

export const byId = (id) => document.getElementById(id);

const present = (children) => children.flat().filter((child) => child instanceof Node || (child && child !== true));

const listening = new WeakSet();

/** h("button.primary", {onclick}, "Text"). Attributes and children that are null or false are left out. */
export function h(name, attributes, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  for (const [key, value] of Object.entries(attributes ?? {})) {
    if (key.startsWith("on")) element.addEventListener(key.slice(2), value);
    else if (value !== null && value !== undefined && value !== false) element.setAttribute(key, value);
  }
  if (Object.keys(attributes ?? {}).some((key) => key.startsWith("on"))) listening.add(element);
  element.append(...present(children));
  return element;
}

/** Give an element these children. The focus, and which <details> are open, carry over by data-key. */
export function fill(parent, ...children) {
  const focused = parent.contains(document.activeElement) && document.activeElement.dataset.key;
  const open = new Map([...parent.querySelectorAll("details")].map((old) => [old.dataset.key, old.open]));
  const fresh = h("div", {}, ...children);
  for (const element of fresh.querySelectorAll("details")) element.open = open.get(element.dataset.key) ?? element.open;
  patch(parent, fresh);
  if (focused) parent.querySelector(`[data-key="${CSS.escape(focused)}"]`)?.focus({ preventScroll: true });
}

/** Nodes that stay the same are kept, and with them the reader's selection. A listener would be an old one. */
function patch(parent, fresh) {
  const [olds, nodes] = [[...parent.childNodes], [...fresh.childNodes]];
  nodes.forEach((node, position) => {
    const old = olds[position];
    if (!old) parent.append(node);
    else if (listening.has(node) || !old.cloneNode().isEqualNode(node.cloneNode())) old.replaceWith(node);
    else if (node instanceof Element) patch(old, node);
  });
  for (const old of olds.slice(nodes.length)) old.remove();
}

export function folded(key, label, ...children) {
  return h("details", { "data-key": key }, h("summary", { "data-key": `${key}-summary` }, label), ...children);
}
