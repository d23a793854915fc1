// Add, rename and merge classes. Where the audit finds that two overlap, their merge is offered.

import { changeClass } from "./actions.js?token={{token}}";
import { typicalStrip } from "./enlarged.js?token={{token}}";
import { $, about, api, button, className, count, element, images, plain } from "./page.js?token={{token}}";
import { askName, pickClass } from "./picker.js?token={{token}}";

const SHOWN = 200;
let found;

export function clear() {
  found = null;
  for (const part of ["#overlaps", "#class-list"]) $(part).replaceChildren();
}

export async function show() {
  found = await api("classes");
  const intro = [element("h3", {}, "Classes that overlap"), element("p", { className: "faint" }, "The audit cannot tell these apart. If they mean one thing to you, merge them.")];
  $("#overlaps").replaceChildren(...(found.overlaps.length ? intro : []), ...found.overlaps.map(overlap));
  drawList();
}

const merge = (label, into) => changeClass({ label, name: className(into), merge: true });

function overlap(pair) {
  const side = ({ label, ids }, place) => {
    const other = pair[1 - place].label;
    const title = element("b", {}, `${className(label)}, ${images(found.counts[label])}`);
    return element("div", {}, title, typicalStrip(ids.slice(0, 4)), button(`Merge both as ${className(label)}`, () => merge(other, label), "relabel"));
  };
  return element("article", { className: "pair" }, ...pair.map(side));
}

function drawList() {
  if (!found) return;
  const typed = plain($("[name=find]").value);
  const labels = [...about.classes.keys()].filter((label) => plain(className(label)).includes(typed));
  labels.sort((a, b) => found.flagged[b] / (found.counts[b] + 1) - found.flagged[a] / (found.counts[a] + 1));
  $("#class-list").replaceChildren(...labels.slice(0, SHOWN).map(row));
  $("#class-note").textContent = labels.length > SHOWN ? `${SHOWN} of ${count(labels.length)}. Type to narrow them.` : "";
}

function row(label) {
  const name = className(label);
  async function rename() {
    const typed = await askName(`Rename ${name} to`, name);
    if (typed && typed !== name) changeClass({ label: about.classes.indexOf(name), name: typed });
  }
  async function mergeInto() {
    const into = await pickClass({ title: `Merge ${name} into` });
    if (into !== null) merge(about.classes.indexOf(name), into);
  }
  const link = element("a", { href: `#screen=suspects&kind=all&order=surest&label=${label}` }, name);
  const sizes = images(found.counts[label]) + (found.flagged[label] ? `, ${count(found.flagged[label])} flagged` : "");
  const buttons = element("div", { className: "filters" }, button("Rename…", rename), button("Merge into…", mergeInto));
  return element("tr", {}, ...[link, element("small", {}, sizes), buttons].map((cell) => element("td", {}, cell)));
}

export const undone = () => true;

$("[name=find]").oninput = drawList;
$("#add-class").onclick = async () => {
  const name = await askName("Add the class");
  if (name) changeClass({ name });
};
