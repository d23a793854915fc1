// The controls above the grid, which only change the address.

import { $, about, api, className, count, element, go, images, route } from "./page.js?token={{token}}";
import { pickClass } from "./picker.js?token={{token}}";

export const sideBySide = (filter) => ({ duplicate: "group", group: "thing" })[filter.kind];
export const byLikeness = (filter) => "like" in filter || ("words" in filter && filter.reach === "closest");
const isSpecial = (filter) => "like" in filter || "cluster" in filter || "words" in filter;

export function showFilters(filter) {
  const box = $("[name=words]");
  if (box !== document.activeElement) box.value = filter.words ?? "";
  box.hidden = !about.searchable;
  Object.assign($("[name=reach]"), { value: filter.reach ?? "matches", hidden: !("words" in filter) });
  $("[name=kind] [value=new]").hidden = !about.new;
  $("[name=kind]").value = filter.kind ?? "suspect";
  $("[name=state]").value = filter.state ?? "open";
  Object.assign($("[name=order]"), { value: filter.order ?? "priority", hidden: isSpecial(filter) || Boolean(sideBySide(filter)) });
  $("#back").hidden = !isSpecial(filter);
  $("#suspects .choose-class").textContent = "label" in filter ? `Label: ${className(filter.label)}` : "Any label";
}

export async function showPairs(filter) {
  const [menu, pairs] = [$("[name=pair]"), await api("pairs")];
  const chosen = "suggested" in filter ? `${filter.label},${filter.suggested}` : "";
  const texts = new Map(pairs.map((pair) => [`${pair.label},${pair.suggested}`, ` (${count(pair.count)})`]));
  if (chosen && !texts.has(chosen)) texts.set(chosen, "");
  const options = [...texts].map(([value, text]) => element("option", { value }, value.split(",").map(className).join(" → ") + text));
  menu.replaceChildren(menu.firstElementChild, ...options);
  Object.assign(menu, { value: chosen, hidden: isSpecial(filter) || !options.length });
}

export function heading(filter, shown, total) {
  const searched = "words" in filter && !byLikeness(filter);
  if (!total) return searched ? "No image matches clearly. Try “all, the closest first”." : "No image matches.";
  const order =
    byLikeness(filter) ? "The most alike come first. Shift-click the last one that belongs, and decide them together."
    : searched ? `They look more like “${filter.words}” than like any class. Select all, to decide them together.`
    : "cluster" in filter ? "The cluster's centre comes first."
    : filter.kind === "duplicate" ? "Copies stand side by side. Of exact copies, one is used: the last that you keep."
    : filter.kind === "unflagged" ? "The clean copy keeps these, unless you decide on them."
    : filter.kind === "group" ? "Shots of one thing stand side by side. In training, they share a weight."
    : filter.order === "surest" ? "The likeliest wrong labels come first."
    : "Rare classes and close calls come first, because training already ignores the plain cases.";
  return `${count(shown)} of ${images(total)}${filter.kind === "new" ? " that are new" : ""}. ${order}`;
}

for (const select of document.querySelectorAll("#suspects select")) {
  select.onchange = () => {
    const [label, suggested] = select.value.split(",");
    // A pair's count is of its open suspects, so it sets the other filters back.
    go(select.name === "pair" ? { screen: "suspects", label, suggested, order: route().order } : { ...route(), screen: "suspects", [select.name]: select.value });
  };
}
$("#suspects .choose-class").onclick = async () => {
  const label = await pickClass({ title: "Show the label", any: "Any label" });
  if (label !== null) go({ ...route(), screen: "suspects", label, suggested: "", cluster: "" });
};
$("[name=words]").onkeydown = ({ key, target }) => {
  const words = target.value.trim();
  if (key === "Enter") go({ screen: "suspects", label: route().label, words, kind: route().kind === "unflagged" ? "unflagged" : words && "all" });
};
$("#back").onclick = () => history.back();
