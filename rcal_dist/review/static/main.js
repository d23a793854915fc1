// Switch between the screens, and send each key or click to the one that is shown.
//
// A screen has `clear` and `show`. It may have `keys`, a `target` for decisions, `changed` for the cards' new
// states, and `undone`, which returns whether it has to be shown anew.

import { act, showProgress, undo } from "./actions.js?token={{token}}";
import * as classes from "./classes.js?token={{token}}";
import * as clusters from "./clusters.js?token={{token}}";
import * as enlarged from "./enlarged.js?token={{token}}";
import * as finish from "./finish.js?token={{token}}";
import * as suspects from "./grid.js?token={{token}}";
import { $, about, api, inTurn, route } from "./page.js?token={{token}}";
import * as sample from "./sample.js?token={{token}}";

const VERDICTS = { k: "keep", a: "accept", r: "relabel", d: "drop", s: "skip" };
const screens = { suspects, clusters, classes, sample, finish };
let [screen, turn] = [suspects, 0];

function showScreen() {
  const [place, own] = [route(), ++turn];
  const name = Object.hasOwn(screens, place.screen) ? place.screen : "suspects";
  screen = screens[name];
  screen.clear();
  enlarged.close();
  for (const each of Object.keys(screens)) $(`#${each}`).hidden = each !== name;
  for (const link of $("nav").children) link.ariaCurrent = link.hash === `#screen=${name}` ? "page" : null;
  for (const button of document.querySelectorAll("[data-not]")) button.hidden = button.dataset.not === name;
  $("#actions").hidden = !screen.target;
  $("#chosen").textContent = "";
  scrollTo(0, 0);
  inTurn(async () => {
    showProgress(await api("progress"));
    if (own !== turn) return;
    screen.clear(); // An earlier list may have arrived meanwhile.
    await screen.show(place);
  });
}

function handler(key) {
  const view = enlarged.isOpen() ? enlarged : screen;
  const verdict = key !== (screen === sample ? "a" : "s") && VERDICTS[key];
  if (verdict) return view.target && (() => act(verdict, view.target()));
  if (key === "z") return () => undo();
  if (view === screen) return key === "?" ? () => $("#keys").showModal() : screen.keys?.[key];
  return key === "e" ? enlarged.close : /^(arrow.*|m|c)$/.test(key) && screen.keys?.[key];
}

function press(key, event) {
  const found = handler(key);
  if (found) found(event);
  return found;
}

let typing = false; // In a menu, which then keeps the keys until Enter or Escape.
addEventListener("keydown", (event) => {
  const key = event.key.toLowerCase();
  // A key that is held down moves on, but acts only once.
  const held = event.repeat && !key.startsWith("arrow");
  if (event.target.matches("select, input")) {
    typing = !["enter", "escape"].includes(key);
    if (!typing && !event.target.closest("dialog")) event.target.blur();
    return;
  }
  if (held && event.target.matches("button")) event.preventDefault();
  if (held || event.altKey || $("dialog[open]:not(#enlarged)") || (key === " " && event.target.matches("button"))) return;
  const named = event.ctrlKey || event.metaKey ? { a: "all", z: "z" }[key] : key;
  if (named && press(named, event) && key !== "escape") event.preventDefault();
});
addEventListener("pointerdown", () => (typing = false));
addEventListener("change", ({ target }) => target.matches("select") && !typing && target.blur());

// The second click of a double click presses nothing, whatever has come under the pointer.
addEventListener("click", (event) => event.detail > 1 && event.target.closest("button:not(.tick), [role=option]") && event.stopPropagation(), true);
addEventListener("click", (event) => {
  const button = event.target.closest("button");
  if (button && event.detail) button.blur();
  if (button?.dataset.key) press(button.dataset.key, event);
  const box = event.detail === 1 && event.target.matches("dialog") && event.target.getBoundingClientRect();
  if (box && (event.x < box.left || event.x > box.right || event.y < box.top || event.y > box.bottom)) event.target.close();
});

addEventListener("cards", ({ detail }) => (screen.changed?.(detail), enlarged.redraw()));
addEventListener("saving", () => screen !== sample && screen.changed?.([]));
addEventListener("undone", ({ detail }) => screen.undone(detail) && showScreen());
addEventListener("failed", () => screen === sample && showScreen());
addEventListener("classeschange", showScreen);
addEventListener("hashchange", showScreen);

document.title = `${about.name} · rcal review`;
$("#name").textContent = about.name;
if (!location.hash && about.start_with_new) history.replaceState(null, "", "#screen=suspects&kind=new&order=surest");
showScreen();
