// A class as its clusters, so that a group of junk goes in one action. A decided row stays in place.

import { act } from "./actions.js?token={{token}}";
import { showState, takeStates } from "./cards.js?token={{token}}";
import { enlarge } from "./enlarged.js?token={{token}}";
import { $, about, api, button, className, count, element, go, images, picture } from "./page.js?token={{token}}";
import { pickClass } from "./picker.js?token={{token}}";

let rows = [];

export function clear() {
  rows = [];
  $("#cluster-list").replaceChildren(element("p", { className: "faint" }, "Grouping…"));
}

export async function show({ label = about.counts.indexOf(Math.max(...about.counts)) }) {
  $("#clusters .choose-class").textContent = `Label: ${className(label)}`;
  rows = (await api(`clusters/${label}`)).map((cluster, number) => row(cluster, { label, cluster: number })).filter(Boolean);
  $("#cluster-list").replaceChildren(...(rows.length ? rows.map((each) => each.article) : ["Every image under this label is settled."]));
  changed([]);
}

function row({ members, flagged, cards }, filter) {
  const open = () => members.filter((member) => !member.verdict);
  const decide = (text, verdict) => button(text, () => act(verdict, { cards: open() }), verdict);
  const buttons = [decide("Keep all", "keep"), decide("Relabel all…", "relabel"), decide("Drop all", "drop")];
  const figures = cards.map((card) => element("figure", { className: card.flagged ? "flagged" : "", onclick: () => enlarge(card) }, picture(card.id)));
  const [size, unseen] = [element("b"), members.length > cards.length ? `, ${cards.length} shown` : ""];
  const look = button("Look at all", () => go({ screen: "suspects", kind: "all", ...filter }));
  const head = element("div", { className: "filters" }, size, element("small", {}, `${count(flagged)} flagged${unseen}`), look, ...buttons);

  function update(states) {
    takeStates([...members, ...cards], states);
    cards.forEach((card, place) => showState(figures[place], card));
    size.textContent = open().length ? images(open().length) : "Settled";
    for (const each of buttons) each.disabled = !open().length;
  }
  return members.length && { update, members, article: element("article", {}, head, element("div", { className: "strip" }, ...figures)) };
}

export const changed = (states) => rows.forEach((each) => each.update(states));

export function undone(states) {
  const known = new Set(rows.flatMap((each) => each.members.map((member) => member.id)));
  return states.some((state) => !known.has(state.id));
}

$("#clusters .choose-class").onclick = async () => {
  const label = await pickClass({ title: "Show the clusters of" });
  if (label !== null) go({ screen: "clusters", label });
};
