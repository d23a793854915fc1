// One image, large, beside typical ones. While it is open, that image is the only target.

import { caption, largePicture, showState } from "./cards.js?token={{token}}";
import { $, api, className, element, pictures, say } from "./page.js?token={{token}}";

const dialog = $("#enlarged");
let shown;

export const isOpen = () => dialog.open;
export const target = () => ({ cards: [shown.card], onward: shown.onward, shownAt: shown.picture.shownAt });

export function close() {
  $("footer").prepend($("#status"));
  dialog.close();
}

export function enlarge(card, onward = close) {
  const picture = largePicture(card.id);
  shown = { card, onward, picture, figure: element("figure", {}, picture, caption(card)) };
  $("#enlarged-picture").replaceChildren(shown.figure);
  $("#typical").replaceChildren();
  $("#enlarged .bar").prepend($("#status")); // The dialog covers the footer.
  if (!dialog.open) dialog.showModal();
  dialog.focus({ preventScroll: true });
  dialog.scrollTop = 0;
  redraw();
  addDetails(shown).catch((error) => say(error.message, { failed: true }));
}

export const redraw = () => dialog.open && showState(shown.figure, shown.card);

async function addDetails({ card, figure }) {
  const { typical, history } = await api(`images/${card.id}`);
  if (figure !== shown.figure) return;
  for (const [time, label, undone] of history) {
    const what = label === null ? "dropped" : `labelled ${label}`;
    figure.append(element("small", {}, `${new Date(1000 * time).toLocaleString()}: ${what}${undone ? ", undone" : ""}`));
  }
  $("#typical").replaceChildren(...typical.flatMap((each) => [element("h3", {}, `Typical of ${className(each.label)}`), typicalStrip(each.ids)]));
}

export const typicalStrip = (ids) =>
  ids.length ? element("div", { className: "strip" }, ...pictures(ids)) : element("p", { className: "faint" }, "The audit trusts no other image of this class.");

dialog.onclose = () => dialog.open || close();
