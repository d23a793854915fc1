// What every screen uses. Text reaches the page only as text nodes.

export const $ = (selector) => document.querySelector(selector);
export const count = (number) => number.toLocaleString("en");
export const images = (number) => `${count(number)} image${number === 1 ? "" : "s"}`;

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter((child) => child || child === 0));
  return made;
}

export const tile = (value, name, note = "") =>
  element("div", { className: "tile" }, element("b", {}, value), element("span", {}, name), element("span", {}, note));

export const picture = (id, size = "small") =>
  element("img", { src: `pictures/${size}/${id}?token={{token}}`, alt: "", loading: "lazy", draggable: false });

export function say(text, failed = false) {
  Object.assign($("#message"), { textContent: text, className: failed ? "notice" : "faint" });
}

export async function api(path, { query = {}, body } = {}) {
  const url = `api/${path}?${new URLSearchParams({ ...query, token: "{{token}}" })}`;
  const post = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(url, body && post).catch(() => null);
  if (!response || response.status === 403) {
    throw new Error("That did not reach rcal. Start `rcal review` again, and open the address that it prints.");
  }
  if (!response.ok) {
    const { detail } = await response.json().catch(() => ({}));
    throw new Error(typeof detail === "string" ? detail : "That failed, and nothing was changed.");
  }
  return response.json();
}

// One task at a time and in order, so that quick keys act on what the last key left.
let queue = Promise.resolve();
export function inTurn(task) {
  queue = queue.then(task).catch((error) => say(error.message, true));
}

export const about = await api("about");
export const className = (label) => about.classes[label] ?? "no label";

export const route = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
export function go(place) {
  const stated = Object.entries(place).filter(([, value]) => value !== undefined && value !== "");
  location.hash = new URLSearchParams(stated);
}
