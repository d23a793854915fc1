// An image with its label and its state, as every screen draws it.

import { isSaving } from "./actions.js?token={{token}}";
import { className, element, picture } from "./page.js?token={{token}}";

export function verdict(card) {
  const words = { keep: "Kept", drop: "Dropped", relabel: `Now ${className(card.decided)}`, verified: "Verified", copy: "A copy is kept" };
  return card.verdict && element("span", { className: `verdict ${card.verdict}` }, words[card.verdict]);
}

export const caption = (card) =>
  element(
    "figcaption",
    {},
    element("b", { className: "label" }, className(card.label)),
    element("span", { className: card.suggested === null ? "faint" : "suggested" }, card.reason),
    card.quality && element("small", {}, card.quality),
    element("small", { className: "key", title: card.key }, card.key),
  );

export function showState(figure, card) {
  figure.classList.toggle("settled", Boolean(card.verdict));
  figure.classList.toggle("saving", isSaving(card));
  figure.querySelector(".verdict")?.remove();
  if (card.verdict) figure.append(verdict(card));
}

export function takeStates(cards, states) {
  const byId = new Map(states.map((state) => [state.id, state]));
  for (const card of cards) Object.assign(card, byId.get(card.id));
}

// A picture that stands alone. Its `shownAt` is when it came into view.
export function largePicture(id) {
  const made = Object.assign(picture(id, "large"), { loading: "eager", shownAt: Infinity });
  made.onload = () => (made.shownAt = performance.now());
  return made;
}
