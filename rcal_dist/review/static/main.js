// Switch between the screens, and send each key to the one that is shown.

import * as clusters from "./clusters.js?token={{token}}";
import { progress, showProgress, undo } from "./decide.js?token={{token}}";
import * as suspects from "./grid.js?token={{token}}";
import { $, about, api, count, inTurn, route, tile } from "./page.js?token={{token}}";
import * as sample from "./sample.js?token={{token}}";

function showFinish() {
  const [changed, recent] = progress.recent;
  $("#totals").replaceChildren(
    tile(count(progress.keep), "kept"),
    tile(count(progress.relabel), "relabelled"),
    tile(count(progress.drop), "dropped"),
    tile(`about ${count(progress.left)}`, "wrong labels left", `among ${count(about.images)} images`),
  );
  $("#advice").textContent = recent
    ? `Of your last ${recent} decisions, ${changed} changed something. You can stop once few of the surest suspects do.`
    : "Nothing is decided yet.";
  $("#command").textContent = about.command;
}

const screens = { suspects, clusters, sample, finish: { show: showFinish, undone: showFinish, keys: {} } };
let screen = suspects;

async function showScreen() {
  const name = Object.hasOwn(screens, route().screen) ? route().screen : "suspects";
  screen = screens[name];
  $("#enlarged").close();
  for (const each of Object.keys(screens)) $(`#${each}`).hidden = each !== name;
  for (const link of $("nav").children) link.ariaCurrent = link.hash === `#screen=${name}` ? "page" : null;
  for (const button of document.querySelectorAll("[data-not]")) button.hidden = button.dataset.not === name;
  $("#actions").hidden = !screen.keys.k;
  $("#chosen").textContent = "";
  document.activeElement.blur();
  scrollTo(0, 0);
  showProgress(await api("progress"));
  await screen.show(route());
}

const everywhere = { z: async () => screen.undone(await undo()), "?": () => $("#keys").showModal() };

function press(key, event) {
  const handler = screen.keys[key] ?? everywhere[key];
  if (handler) inTurn(() => handler(event));
  return handler;
}

addEventListener("keydown", (event) => {
  if ($("#picker").open || $("#keys").open || event.target.matches("select, input") || event.altKey) return;
  const key = event.key.toLowerCase();
  const named = event.ctrlKey || event.metaKey ? { a: "all", z: "z" }[key] : key;
  // A key that is held down moves on, but decides only once.
  if (event.repeat && !key.startsWith("arrow")) return;
  if (named === " " && event.target.matches("button")) return;
  if (press(named, event) && key !== "escape") event.preventDefault();
});
addEventListener("click", (event) => {
  const button = event.target.closest("button");
  if (button?.dataset.key) press(button.dataset.key, event);
  if (button && event.detail) button.blur();
  const box = event.target.matches("dialog") && event.target.getBoundingClientRect();
  if (box && (event.x < box.left || event.x > box.right || event.y < box.top || event.y > box.bottom)) event.target.close();
});
addEventListener("hashchange", () => inTurn(showScreen));

document.title = `${about.name} · rcal review`;
$("#name").textContent = about.name;
inTurn(showScreen);
