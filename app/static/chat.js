// The messages of a chat.

import { byId, edited, html, removeButton } from "./dom.js";

const ROLES = ["system", "user", "assistant"];
const [list, addButton] = ["messages", "add-message"].map(byId);

addButton.onclick = () => {
  const role = list.lastChild?.read().role === "user" ? "assistant" : "user";
  list.append(message({ role, content: "" }));
  list.lastChild.querySelector("textarea").focus();
  edited();
};

export const readMessages = () => [...list.children].map((element) => element.read());

export const writeMessages = (messages) => list.replaceChildren(...messages.map(message));

function message({ role, content }) {
  const roles = ROLES.map((each) => new Option(each, each, false, each === role));
  const menu = html("select", { ariaLabel: "Role" }, ...roles);
  const text = html("textarea", { ariaLabel: "Message", value: content });
  const read = () => ({ role: menu.value, content: text.value });
  const remove = removeButton("Remove message", addButton);
  const heading = html("div", { className: "heading" }, menu, remove);
  return html("div", { className: "item stack", read }, heading, text);
}
