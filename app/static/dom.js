// Builds elements. Strings become text nodes, so nothing here is ever parsed as markup.

export const byId = (id) => document.getElementById(id);

export function html(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter(Boolean));
  return element;
}

export function svg(tag, attributes = {}, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.filter(Boolean));
  return element;
}

export const span = (className, ...children) => html("span", { className }, ...children);

/** Tells the form of a change that was not typed, such as a part that came or went. */
export const edited = () => byId("request").dispatchEvent(new Event("input"));

/** A click handler that passes over the second click of a double click. */
export const once = (action) => (event) =>
  event.detail > 1 ? event.preventDefault() : action?.(event);

/** A button that removes the `.item` around it. */
export function removeButton(ariaLabel, focusNext) {
  const onclick = once(({ target }) => {
    target.closest(".item").remove();
    focusNext.focus();
    edited();
  });
  return html("button", { type: "button", className: "remove", ariaLabel, onclick }, "×");
}

/** With a true minus sign, and none before zero. */
export const decimal = (value, digits) =>
  value.toFixed(digits).replace(/^-(?=[0.]+$)/, "").replace("-", "−");
