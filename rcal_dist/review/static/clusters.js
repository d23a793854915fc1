// A class as its clusters, so that a group of junk goes in one action.

import { decide } from "./decide.js?token={{token}}";
import { $, about, api, className, count, element, go, images, inTurn, picture } from "./page.js?token={{token}}";
import { pickClass } from "./picker.js?token={{token}}";

let label;

export async function show(place) {
  label = place.label ?? label ?? about.counts.indexOf(Math.max(...about.counts));
  $("#clusters .choose-class").textContent = `Label: ${className(label)}`;
  $("#cluster-list").replaceChildren(element("p", { className: "faint" }, "Grouping…"));
  await draw();
}

async function draw() {
  const rows = (await api(`clusters/${label}`)).map(row).filter(Boolean);
  $("#cluster-list").replaceChildren(...(rows.length ? rows : ["Every image under this label is settled."]));
}

function row({ open, flagged, ids }, cluster) {
  const matching = { label, cluster, kind: "all" };
  const button = (text, className, task) => element("button", { className, onclick: () => inTurn(task) }, text);
  const settle = (verdict, label) => decide({ matching }, verdict, { label }).then(draw);
  const relabel = () => pickClass().then((chosen) => chosen !== null && settle("relabel", chosen));
  return open && element(
    "article",
    {},
    element(
      "div",
      { className: "filters" },
      element("b", {}, images(open)),
      element("small", {}, `${count(flagged)} flagged${open > ids.length ? `, ${ids.length} shown` : ""}`),
      button("Look at all", "", () => go({ screen: "suspects", ...matching })),
      button("Keep all", "keep", () => settle("keep")),
      button("Relabel all…", "relabel", relabel),
      button("Drop all", "drop", () => settle("drop")),
    ),
    element("div", { className: "strip" }, ...ids.map((id) => picture(id))),
  );
}

export const undone = draw;
export const keys = {};

$("#clusters .choose-class").onclick = async () => {
  const chosen = await pickClass();
  if (chosen !== null) go({ screen: "clusters", label: chosen });
};
