// The random check: one image at a time, with the model's opinion hidden.

import { largePicture } from "./cards.js?token={{token}}";
import { $, api, className, count, element, inTurn, picture, say, tile } from "./page.js?token={{token}}";

let [cards, shown, asked] = [[], null, 0];

export function clear() {
  cards = [];
  $("#sample-card").replaceChildren();
}

export async function show() {
  cards = (await api("sample")).cards;
  draw();
  if (!cards.length) $("#sample-card").append("None are left.");
  changed([]);
}

function draw() {
  const [card, following] = cards;
  if (!card) return clear();
  shown = largePicture(card.id);
  $("#sample-card").replaceChildren(element("figure", {}, element("figcaption", {}, element("b", { className: "label" }, className(card.label))), shown));
  if (following) new Image().src = picture(following.id, "large").src;
}

export function target() {
  const own = cards;
  function onward() {
    if (own !== cards) return;
    cards.shift();
    draw();
    if (!cards.length) inTurn(show);
  }
  return { cards: cards.slice(0, 1), onward, shownAt: shown?.shownAt, sampled: true };
}

// Not in turn: the next answer comes first.
export const changed = () => showEstimate().catch((error) => say(error.message, { failed: true }));
export const undone = () => true;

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
    : "There is no estimated accuracy to narrow: that takes a finished run with these classes, and without a test set.";
}
