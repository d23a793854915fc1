// The grid of suspects. Decided cards stay in place, so that nothing moves under the hand.

import { decide } from "./decide.js?token={{token}}";
import { $, about, api, className, count, element, go, images, inTurn, picture, route, say } from "./page.js?token={{token}}";
import { pickClass } from "./picker.js?token={{token}}";

const [grid, enlarged] = [$("#grid"), $("#enlarged")];
const selected = new Set();
const left = new Map(); // Where each list was left, for the way back.
let [filter, cards, total, next, at, wholeList] = [{}, [], 0, null, 0, false];

export async function show({ screen, ...wanted }) {
  left.set(JSON.stringify(filter), cards[at]?.id);
  filter = wanted;
  [cards, next, at] = [[], 0, 0];
  unselect();
  grid.replaceChildren();
  $("#heading").textContent = "words" in filter ? "Searching. The first search also loads the model." : "";
  showFilters();
  await loadMore();
  const id = left.get(JSON.stringify(filter));
  move(Math.max(cards.findIndex((card) => card.id === id), 0));
}

function showFilters() {
  const special = "like" in filter || "cluster" in filter || "words" in filter;
  Object.assign($("[name=words]"), { value: filter.words ?? "", hidden: !about.searchable });
  Object.assign($("[name=reach]"), { value: filter.reach ?? "matches", hidden: !("words" in filter) });
  $("[name=kind]").value = filter.kind ?? "suspect";
  $("[name=state]").value = filter.state ?? "open";
  $("[name=pair]").value = "suggested" in filter ? `${filter.label},${filter.suggested}` : "";
  $("[name=pair]").hidden = special || !about.pairs.length;
  $("[name=order]").value = filter.order ?? "priority";
  $("[name=order]").hidden = special || Boolean(sideBySide());
  $("#back").hidden = !special;
  $("#suspects .choose-class").textContent = "label" in filter ? `Label: ${className(filter.label)}` : "Any label";
}

async function loadMore() {
  if (next === null) return;
  const page = await api("images", { query: { ...filter, start: next } });
  if (!cards.length) total = page.total;
  next = page.next;
  for (const card of page.cards) grid.append(figure(card, cards.push(card) - 1));
  $("#more").hidden = next === null;
  const order =
    byLikeness() ? "The most alike come first. Shift-click the last one that belongs, and decide them together."
    : "words" in filter ? `They look more like “${filter.words}” than like any class. Select all, to decide them together.`
    : "cluster" in filter ? "The cluster's centre comes first."
    : filter.kind === "duplicate" ? "Copies stand side by side. Of exact copies that you keep, training uses one."
    : filter.kind === "group" ? "Shots of one thing stand side by side. In training, they share a weight."
    : filter.order === "surest" ? "The likeliest wrong labels come first."
    : "Rare classes and close calls come first, because training already ignores the plain cases.";
  const none = "words" in filter && !byLikeness() ? "No image matches clearly. Try “all, the closest first”." : "No image matches.";
  $("#heading").textContent = total ? `${count(cards.length)} of ${images(total)}. ${order}` : none;
  if ("like" in filter) $("#heading").prepend(picture(Number(filter.like)));
  mark();
}

function caption(card) {
  const words = { keep: "Kept", drop: "Dropped", relabel: `Now ${className(card.decided)}`, verified: "Verified" };
  return element(
    "figcaption",
    {},
    element("b", { className: "label" }, className(card.label)),
    element("span", { className: card.suggested === null ? "faint" : "suggested" }, card.reason),
    card.quality && element("small", {}, card.quality),
    element("small", { className: "key" }, card.key),
    card.verdict && element("span", { className: `verdict ${card.verdict}` }, words[card.verdict]),
  );
}

function figure(card, place) {
  const made = element("figure", {}, picture(card.id), caption(card));
  made.classList.toggle("new-group", Boolean(sideBySide()) && card[sideBySide()] !== cards[place - 1]?.[sideBySide()]);
  made.append(element("button", { className: "tick", ariaLabel: "Select", tabIndex: -1 }));
  made.onclick = (event) =>
    inTurn(() => {
      if (event.shiftKey) selectTo(place);
      else if (event.ctrlKey || event.metaKey || event.target.matches(".tick")) toggle(place);
      else unselect();
      return move(place);
    });
  made.ondblclick = () => inTurn(enlarge);
  return made;
}

export function update(changed) {
  const places = new Map(cards.map((card, place) => [card.id, place]));
  for (const card of changed.filter((each) => places.has(each.id))) {
    cards[places.get(card.id)] = card;
    grid.children[places.get(card.id)].querySelector("figcaption").replaceWith(caption(card));
  }
  return changed.map((card) => places.get(card.id)).filter((place) => place !== undefined);
}

function mark() {
  cards.forEach((card, place) => {
    const { classList } = grid.children[place];
    classList.toggle("here", place === at);
    classList.toggle("selected", wholeList || selected.has(place));
    classList.toggle("settled", Boolean(card.verdict));
  });
  $("#chosen").textContent = wholeList ? "All that match" : selected.size ? `${selected.size} selected` : "";
  const everyShown = selected.size && selected.size === openPlaces().length;
  const further = wholeList || !canSelectMore() ? "Unselect" : "Select all that match";
  $("[data-key=all]").textContent = everyShown ? further : "Select all shown";
}

const openPlaces = () => [...cards.keys()].filter((place) => !cards[place].verdict || (filter.state ?? "open") !== "open");
const sideBySide = () => ({ duplicate: "group", group: "thing" })[filter.kind];
const byLikeness = () => "like" in filter || ("words" in filter && filter.reach === "closest");
// Only open images can be decided unseen, and a list by likeness has no natural end.
const canSelectMore = () => next !== null && !byLikeness() && (filter.state ?? "open") === "open";
const columns = () => getComputedStyle(grid).gridTemplateColumns.split(" ").length;

async function move(place) {
  if (place >= cards.length - columns()) await loadMore();
  at = Math.max(0, Math.min(place, cards.length - 1));
  mark();
  grid.children[at]?.scrollIntoView({ block: "nearest" });
  if (enlarged.open) await enlarge();
}

function unselect() {
  selected.clear();
  wholeList = false;
}

function toggle(place) {
  wholeList = false;
  if (!selected.delete(place)) selected.add(place);
}

function selectTo(place) {
  const between = (each) => each >= Math.min(at, place) && each <= Math.max(at, place);
  openPlaces().filter(between).forEach((each) => selected.add(each));
}

function selectAll() {
  const everyShown = selected.size === openPlaces().length;
  if (wholeList || (everyShown && !canSelectMore())) unselect();
  else if (everyShown) wholeList = true;
  else openPlaces().forEach((place) => selected.add(place));
  mark();
}

async function act(verdict, label) {
  const places = selected.size ? [...selected] : [at];
  if (!cards.length) return;
  if (wholeList) {
    await decide({ matching: filter }, verdict, { label });
    return show(filter);
  }
  const result = await decide({ cards: places.map((place) => cards[place]) }, verdict, { label });
  update(result.cards);
  unselect();
  const last = Math.max(...places);
  const following = cards.findIndex((card, place) => place > last && !card.verdict);
  await move(result.count ? (following < 0 ? last + 1 : following) : at);
}

async function enlarge() {
  const card = cards[at];
  if (!card) return;
  const { typical, history } = await api(`images/${card.id}`);
  const past = history.map(([time, label, undone]) => {
    const what = label === null ? "dropped" : `labelled ${label}`;
    return element("small", {}, `${new Date(1000 * time).toLocaleString()}: ${what}${undone ? ", undone" : ""}`);
  });
  const buttons = [...$("#actions").querySelectorAll(".keep, .relabel, .drop")].map((each) => each.cloneNode(true));
  enlarged.replaceChildren(
    element("figure", {}, picture(card.id, "large"), caption(card), ...past),
    element(
      "div",
      {},
      ...typical.flatMap(({ label, ids }) => [
        element("h3", {}, `Typical of ${className(label)}`),
        element("div", { className: "strip" }, ...ids.map((id) => picture(id))),
      ]),
    ),
    element("div", { className: "filters" }, ...buttons, element("button", { onclick: () => enlarged.close() }, "Close")),
  );
  if (!enlarged.open) enlarged.showModal();
  enlarged.focus();
}

export async function undone(changed) {
  const places = update(changed);
  await (places.length ? move(Math.min(...places)) : show(filter));
}

const step = (by) => (event) => {
  if (event.shiftKey) selectTo(at + by());
  return move(at + by());
};

export const keys = {
  k: () => act("keep"),
  a: () => act("accept"),
  d: () => act("drop"),
  async r() {
    const label = cards.length ? await pickClass({ first: [cards[at].suggested] }) : null;
    if (label !== null) await act("relabel", label);
  },
  e: () => (enlarged.open ? enlarged.close() : enlarge()),
  m: () => cards.length && go({ screen: "suspects", like: cards[at].id, kind: "all" }),
  c: () => (cards[at]?.label >= 0 ? go({ screen: "clusters", label: cards[at].label }) : say("It has no label.")),
  "/": () => $("[name=words]").focus(),
  all: selectAll,
  " ": () => (toggle(at), mark()),
  escape: () => (unselect(), mark()),
  arrowleft: step(() => -1),
  arrowright: step(() => 1),
  arrowup: step(() => -columns()),
  arrowdown: step(columns),
};

for (const { label, suggested, count: times } of about.pairs) {
  const text = `${className(label)} → ${className(suggested)} (${count(times)})`;
  $("[name=pair]").append(element("option", { value: `${label},${suggested}` }, text));
}
for (const select of document.querySelectorAll("#suspects select")) {
  select.onchange = () => {
    const [label, suggested] = select.value.split(",");
    go({ ...route(), ...(select.name === "pair" ? { label, suggested } : { [select.name]: select.value }) });
    select.blur();
  };
}
$("#suspects .choose-class").onclick = async () => {
  const label = await pickClass({ any: "Any label", first: [cards[at]?.label] });
  if (label !== null) go({ ...route(), label, suggested: "", cluster: "" });
};
$("[name=words]").onkeydown = ({ key, target }) => {
  if (key !== "Enter" && key !== "Escape") return;
  const words = target.value.trim();
  if (key === "Enter") go({ screen: "suspects", label: filter.label, words, kind: words && "all" });
  target.blur();
};
$("#back").onclick = () => history.back();
$("#more").onclick = () => inTurn(loadMore);
