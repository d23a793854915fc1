// The random check: one image at a time, with the model's opinion hidden.

import { decide } from "./decide.js?token={{token}}";
import { $, api, className, count, element, picture, say, tile } from "./page.js?token={{token}}";
import { pickClass } from "./picker.js?token={{token}}";

const skipped = new Set();
let [cards, asked] = [[], 0];

export async function show() {
  cards = (await api("sample", { query: { skipped: skipped.size } })).cards.filter((card) => !skipped.has(card.id));
  draw();
}

function draw() {
  const [card, following] = cards;
  const caption = card && element("figcaption", {}, element("b", { className: "label" }, className(card.label)));
  $("#sample-card").replaceChildren(card ? element("figure", {}, caption, picture(card.id, "large")) : "None are left.");
  if (following) new Image().src = picture(following.id, "large").src;
  showEstimate().catch((error) => say(error.message, true)); // Not awaited: the next image comes first.
}

async function showEstimate() {
  const turn = ++asked;
  const { checked, wrong, before, estimate } = await api("estimate");
  if (turn !== asked) return;
  const range = ([, low, high]) => `${low.toFixed(1)} to ${high.toFixed(1)}%`;
  const shown = (values, name) => values && tile(`${values[0].toFixed(1)}%`, name, `90% interval ${range(values)}`);
  const tiles = [
    shown(estimate, "accuracy, with all classes counting equally"),
    shown(wrong, "of the labels are wrong"),
    tile(count(checked), "checked at random"),
  ];
  $("#estimate").replaceChildren(...tiles.filter(Boolean));
  const earlier = before && checked ? `Without your decisions, the interval is ${range(before)}. ` : "";
  $("#estimate-note").textContent = before
    ? `${earlier}It takes a few hundred answers to narrow the interval much.`
    : "There is no estimated accuracy to narrow: that takes a finished run without a test set.";
}

async function onward() {
  cards.shift();
  await (cards.length > 1 ? draw() : show());
}

async function answer(verdict, label) {
  if (!cards.length) return;
  await decide({ cards: cards.slice(0, 1) }, verdict, { label, sampled: true });
  await onward();
}

export const undone = show;
export const keys = {
  k: () => answer("keep"),
  d: () => answer("drop"),
  r: () => pickClass().then((label) => label !== null && answer("relabel", label)),
  s: () => cards.length && skipped.add(cards[0].id) && onward(),
};
