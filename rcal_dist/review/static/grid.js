// The grid of suspects. Decided cards stay in place, so that nothing moves under the hand.

import { isSaving } from "./actions.js?token={{token}}";
import { caption, showState, takeStates } from "./cards.js?token={{token}}";
import * as enlarged from "./enlarged.js?token={{token}}";
import { byLikeness, heading, showFilters, showPairs, sideBySide } from "./filters.js?token={{token}}";
import { $, api, count, element, go, inTurn, picture, say } from "./page.js?token={{token}}";

const grid = $("#grid");
const left = new Map(); // Where each list was left, for the way back.
// `at` is the cursor's place. Past the last card it is on none. `unseen` are selected, but not yet loaded.
let list = { filter: {}, cards: [], selected: new Set(), unseen: [] };

export function clear() {
  left.set(JSON.stringify(list.filter), list.cards[list.at]?.id);
  list = { filter: {}, cards: [], total: 0, next: 0, at: 0, selected: new Set(), unseen: [] };
  grid.replaceChildren();
}

export async function show({ screen, ...filter }) {
  const own = Object.assign(list, { filter });
  $("#heading").textContent = "words" in filter ? "Searching. The first search also loads the model." : "";
  showFilters(filter);
  await loadMore();
  const id = byLikeness(filter) ? undefined : left.get(JSON.stringify(filter));
  if (own === list) move(Math.max(list.cards.findIndex((card) => card.id === id), 0));
  await showPairs(filter);
}

async function loadMore() {
  const own = list;
  if (own.next === null) return;
  const page = await api("images", { query: { ...own.filter, start: own.next } });
  if (own !== list) return;
  if (!own.cards.length) own.total = page.total;
  own.next = page.next;
  for (const card of page.cards) grid.append(figure(card, own.cards.push(card) - 1));
  // Those that were selected unseen are now cards like the others.
  const unseen = new Set(own.unseen.map((card) => card.id));
  own.cards.forEach((card, place) => unseen.delete(card.id) && own.selected.add(place));
  own.unseen = own.unseen.filter((card) => unseen.has(card.id));
  $("#more").hidden = own.next === null;
  $("#heading").textContent = heading(own.filter, own.cards.length, own.total);
  if ("like" in own.filter) $("#heading").prepend(picture(Number(own.filter.like)));
  mark();
}

function figure(card, place) {
  const [made, set] = [element("figure", {}, picture(card.id), caption(card)), sideBySide(list.filter)];
  made.classList.toggle("new-group", Boolean(set) && card[set] !== list.cards[place - 1]?.[set]);
  made.append(element("button", { className: "tick", ariaLabel: "Select", tabIndex: -1 }));
  made.onclick = (event) => {
    if (event.shiftKey) selectTo(place, byLikeness(list.filter) && !list.selected.size ? 0 : list.at);
    else if (event.ctrlKey || event.metaKey || event.target.matches(".tick")) toggle(place);
    else unselect();
    move(place);
  };
  made.ondblclick = ({ target }) => target.matches(".tick") || enlarge();
  return made;
}

function mark() {
  const { cards, selected, unseen, at } = list;
  cards.forEach((card, place) => {
    showState(grid.children[place], card);
    grid.children[place].classList.toggle("here", place === at);
    grid.children[place].classList.toggle("selected", selected.has(place));
  });
  const beyond = unseen.length ? `, ${count(unseen.length)} of them not shown` : "";
  $("#chosen").textContent = selected.size ? `${count(selected.size + unseen.length)} selected${beyond}` : "";
  const further = unseen.length || !canSelectMore() ? "Unselect" : "Select all that match";
  $("[data-key=all]").textContent = selected.size && everyShownIsSelected() ? further : "Select all shown";
}

const onlyOpen = () => (list.filter.state ?? "open") === "open";
const isOpen = (card) => !isSaving(card) && !(card.verdict && onlyOpen());
const openPlaces = () => [...list.cards.keys()].filter((place) => isOpen(list.cards[place]));
const everyShownIsSelected = () => openPlaces().every((place) => list.selected.has(place));
// Only open images can be decided unseen, and a list by likeness has no natural end.
const canSelectMore = () => list.next !== null && !byLikeness(list.filter) && onlyOpen();
const columns = () => getComputedStyle(grid).gridTemplateColumns.split(" ").length;
const within = (place) => Math.max(0, Math.min(place, list.cards.length - 1));

function move(place) {
  list.at = place;
  mark();
  grid.children[place]?.scrollIntoView({ block: "nearest" });
  if (enlarged.isOpen()) list.cards[place] ? enlarge() : enlarged.close();
  const own = list;
  if (own.next !== null && !own.loading && place >= own.cards.length - 2 * columns()) {
    own.loading = true;
    inTurn(() => own === list && loadMore()).then(() => (own.loading = false));
  }
}

function movePast(place) {
  const following = openPlaces().find((each) => each > place);
  move(following ?? list.cards.length);
  if (following === undefined && list.next === null) inTurn(() => $("#message").append(" That was the last image of this list."));
}

function enlarge() {
  const place = list.at;
  if (list.cards[place]) enlarged.enlarge(list.cards[place], () => movePast(place));
}

function unselect() {
  Object.assign(list, { selected: new Set(), unseen: [] });
}

function toggle(place) {
  if (list.cards[place] && !list.selected.delete(place)) list.selected.add(place);
}

function selectTo(place, from) {
  const between = (each) => each >= Math.min(from, place) && each <= Math.max(from, place);
  openPlaces().filter(between).forEach((each) => list.selected.add(each));
}

function selectAll() {
  const [own, selected] = [list, list.selected];
  if (!everyShownIsSelected()) openPlaces().forEach((place) => selected.add(place));
  else if (own.unseen.length || !canSelectMore()) unselect();
  else {
    inTurn(async () => {
      const matching = await api("matching", { query: own.filter });
      const loaded = new Set(own.cards.map((card) => card.id));
      if (own === list && own.selected === selected) own.unseen = matching.filter((card) => !loaded.has(card.id));
      mark();
    });
  }
  mark();
}

export function target() {
  const own = list;
  const places = own.selected.size ? [...own.selected] : own.cards[own.at] ? [own.at] : [];
  const cards = [...places.map((place) => own.cards[place]), ...(own.selected.size ? own.unseen : [])];
  return { cards, onward: () => own === list && (unselect(), movePast(Math.max(...places))) };
}

let pairsDue;
export function changed(states) {
  takeStates(list.cards, states);
  mark();
  if (!states.length) return;
  clearTimeout(pairsDue);
  pairsDue = setTimeout(() => showPairs(list.filter).catch(() => {}), 300);
}

// The cursor goes to what came back. If that is not in the list, the list is read again.
export function undone(states) {
  const ids = new Set(states.map((state) => state.id));
  const place = list.cards.findIndex((card) => ids.has(card.id));
  if (place >= 0) move(place);
  return ids.size > 0 && (place < 0 || ids.size > list.cards.length);
}

const step = (by) => (event) => {
  if (event.shiftKey && !enlarged.isOpen()) selectTo(within(list.at + by()), list.at);
  move(within(list.at + by()));
};
const here = (task) => () => list.cards[list.at] && task(list.cards[list.at]);

export const keys = {
  e: enlarge,
  m: here((card) => go({ screen: "suspects", like: card.id, kind: "all" })),
  c: here((card) => (card.label >= 0 ? go({ screen: "clusters", label: card.label }) : say("It has no label."))),
  "/": () => $("[name=words]").focus(),
  all: selectAll,
  " ": () => (toggle(list.at), mark()),
  escape: () => (unselect(), mark()),
  arrowleft: step(() => -1),
  arrowright: step(() => 1),
  arrowup: step(() => -columns()),
  arrowdown: step(columns),
};

$("#more").onclick = () => inTurn(loadMore);
