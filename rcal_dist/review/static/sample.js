// The random check: one image at a time, with the model's opinion hidden.

import { decide } from "./decide.js?token={{token}}";
import { $, api, className, count, element, picture, say, tile } from "./page.js?token={{token}}";
import { pickClass } from "./picker.js?token={{token}}";

let [cards, asked] = [[], 0];

export async function show() {
  cards = (await api("sample")).cards;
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
  const { checked, wrong, before, estimate, narrowest, needed } = await api("estimate");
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
  const floor = `Checking every image would leave it ${narrowest?.toFixed(1)} points wide`;
  const outlook = needed
    ? `${floor}. About ${count(needed)} answers in all would take it halfway there.`
    : `${floor}, so more answers gain little, unless they show an error.`;
  $("#estimate-note").textContent = before
    ? earlier + outlook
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

async function skip() {
  if (!cards.length) return;
  await api("skip", { body: { image: cards[0].id } });
  await onward();
}

export const undone = show;
export const keys = {
  k: () => answer("keep"),
  d: () => answer("drop"),
  r: () => pickClass().then((label) => label !== null && answer("relabel", label)),
  s: skip,
};
