// What every screen uses. Text reaches the page only as text nodes.

export const $ = (selector) => document.querySelector(selector);
export const count = (number) => number.toLocaleString("en");
export const images = (number) => `${count(number)} image${number === 1 ? "" : "s"}`;

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter((child) => child || child === 0));
  return made;
}

export const button = (text, onclick, className = "") => element("button", { className, onclick }, text);

export const tile = (value, name, note = "") =>
  element("div", { className: "tile" }, element("b", {}, value), element("span", {}, name), element("span", {}, note));

export const picture = (id, size = "small") =>
  element("img", { src: `pictures/${size}/${id}?token={{token}}`, alt: "", loading: "lazy", draggable: false });

export const pictures = (ids) => ids.map((id) => picture(id));

export function say(text, { failed = false, ids = [] } = {}) {
  $("#message").className = failed ? "notice" : "faint";
  $("#message").replaceChildren(...pictures(ids), text);
}

export const about = {};

export async function api(path, { query = {}, body } = {}) {
  const revision = about.revision && { revision: about.revision };
  const url = `api/${path}?${new URLSearchParams({ ...query, ...revision, token: "{{token}}" })}`;
  const post = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(url, body && post).catch(() => null);
  if (!response || response.status === 403) {
    throw new Error("That did not reach rcal. Start `rcal review` again, and open the address that it prints.");
  }
  if (response.status === 412) await followClasses();
  if (!response.ok) {
    const { detail } = await response.json().catch(() => ({}));
    throw new Error(typeof detail === "string" ? detail : "That failed, and nothing was changed.");
  }
  return response.json();
}

// After a change of classes their numbers mean something else, so all that holds one is drawn again.
export async function followClasses() {
  const named = className(route().label);
  Object.assign(about, await api("about"));
  const { label, suggested, cluster, ...rest } = route();
  const number = label === undefined ? -1 : about.classes.indexOf(named);
  history.replaceState(null, "", `#${new URLSearchParams(number < 0 ? rest : { ...rest, label: number })}`);
  dispatchEvent(new Event("classeschange"));
}

// Requests go one at a time and in order, so that a list is read after the decisions that were made before.
let queue = Promise.resolve();
export const inTurn = (task) => (queue = queue.then(task).catch((error) => say(error.message, { failed: true })));

export const className = (label) => about.classes[label] ?? "no label";
export const plain = (text) => text.normalize("NFD").replace(/\p{M}/gu, "").replace(/[\s_-]+/g, " ").trim().toLowerCase();

export const route = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
export function go(place) {
  const stated = Object.entries(place).filter(([, value]) => value !== undefined && value !== "");
  location.hash = new URLSearchParams(stated);
}

Object.assign(about, await api("about"));
