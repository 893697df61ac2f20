// Builds elements. Strings only ever become text nodes, so no prompt or answer is parsed as HTML.

export const byId = (id) => document.getElementById(id);

const present = (children) => children.flat().filter((child) => child instanceof Node || (child && child !== true));

/** h("button.primary", {onclick}, "Text"). Attributes and children that are null or false are left out. */
export function h(name, attributes, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  for (const [key, value] of Object.entries(attributes ?? {})) {
    if (key.startsWith("on")) element.addEventListener(key.slice(2), value);
    else if (value !== null && value !== undefined && value !== false) element.setAttribute(key, value);
  }
  element.append(...present(children));
  return element;
}

/** Replace an element's children. The focus, and which <details> are open, carry over by data-key. */
export function fill(parent, ...children) {
  const focused = parent.contains(document.activeElement) && document.activeElement.dataset.key;
  const open = new Map([...parent.querySelectorAll("details")].map((old) => [old.dataset.key, old.open]));
  parent.replaceChildren(...present(children));
  for (const element of parent.querySelectorAll("[data-key]")) {
    if (open.has(element.dataset.key)) element.open = open.get(element.dataset.key);
    if (element.dataset.key === focused) element.focus({ preventScroll: true });
  }
}

export function folded(key, label, ...children) {
  return h("details", { "data-key": key }, h("summary", { "data-key": `${key}-summary` }, label), ...children);
}
