// The one place where input becomes a change.
//
// A screen names its target at the moment of the key or click: { cards, onward, shownAt, sampled }. The request
// lists those cards, so nothing that happens while it waits can turn it on another image.

import { $, about, api, button, className, count, element, followClasses, images, inTurn, pictures, say } from "./page.js?token={{token}}";
import { pickClass } from "./picker.js?token={{token}}";

const GLANCE = 300; // Milliseconds for which a picture that takes another's place must be seen.
const SLOW = 250;
const STEPS = "steps {{token}}";
const steps = JSON.parse(sessionStorage.getItem(STEPS)) ?? []; // This tab's.
const unsaved = new Set(); // Each is { command, cards }.

export let progress;
export const isSaving = (card) => [...unsaved].some(({ cards }) => cards.has(card.id));
// Screens hear of changes by these events: "saving", "cards" with their new states, "undone", and "failed".
const tell = (name, detail) => dispatchEvent(new CustomEvent(name, { detail }));

export function showProgress(latest) {
  progress = latest;
  const decided = progress.keep + progress.relabel + progress.drop;
  $("#progress").textContent = `${count(decided)} decided · about ${count(progress.left)} wrong labels left`;
  $("#undo").disabled = !steps.length;
}

// `verdict` is keep, accept, relabel, drop or skip.
export async function act(verdict, target) {
  let label;
  if (verdict === "relabel") {
    // It opens at once and shows the images, so that the letters that follow are only typing.
    const cards = target?.cards ?? [];
    const title = cards.length ? `Relabel ${images(cards.length)} as` : "No image is chosen";
    const chosen = await pickClass({ title, ids: cards.slice(0, 4).map((card) => card.id), first: [cards[0]?.suggested], add: true });
    if (chosen === null || !cards.length) return;
    if (typeof chosen === "string") return relabelAsNew(chosen, target);
    label = chosen;
  }
  const objection = objectionTo(verdict, target);
  if (objection) return say(objection, { failed: true });
  send(verdict, target, label);
  target.onward?.();
}

function objectionTo(verdict, target) {
  if (!target?.cards.length) return "No image is chosen, so nothing was changed.";
  const repeats = verdict !== "relabel" && [...unsaved].some(({ command }) => [verdict, "undo"].includes(command));
  if (repeats || target.cards.some(isSaving)) return "The last step is still being saved, so this one was not taken.";
  if (verdict !== "relabel" && performance.now() - target.shownAt < GLANCE) return "That came before the picture could be seen, so it was not taken.";
  if (verdict === "keep" && target.cards.every((card) => card.label < 0)) return "There is no label to keep.";
  if (verdict === "accept" && target.cards.every((card) => card.suggested === null)) return "There is no suggestion to accept.";
}

function send(verdict, { cards, sampled }, label) {
  const seen = cards.map((card) => [card.id, card.action]);
  const body = verdict === "skip" ? { image: cards[0].id } : { verdict, label, sampled, images: seen };
  return save(verdict, cards, verdict === "skip" ? "skip" : "decide", body, (result) => {
    const lacking = verdict === "keep" ? "no label to keep" : "no suggestion";
    const notes = [
      result.impossible && `${images(result.impossible)} had ${lacking}.`,
      result.stale?.length && `Another tab had decided ${images(result.stale.length)}.`,
    ].filter(Boolean);
    say([result.step?.text, ...notes].filter(Boolean).join(" "), { ids: result.step?.ids, failed: result.impossible || result.stale?.length });
    const among = (ids) => {
      const wanted = new Set(ids);
      return result.cards.filter((card) => wanted.has(card.id));
    };
    if (result.stale?.length) offerToOverrule(verdict, { cards: among(result.stale), sampled }, label);
    if (verdict === "drop" && result.open_copies.length) {
      offer("Exact copies of what you dropped are still open.", `Drop ${images(result.open_copies.length)} too`, "drop", { cards: among(result.open_copies) });
    }
  });
}

function offerToOverrule(verdict, target, label) {
  const what = { keep: "keep", accept: "accept the suggestion for", drop: "drop", relabel: `relabel as ${className(label)}` };
  const theirs = new Set(target.cards.map((card) => (card.decided === null ? card.verdict ? "dropped" : "reopened" : `labelled ${className(card.decided)}`)));
  offer(`In the other tab: ${[...theirs].slice(0, 3).join(", ")}.`, `Overrule: ${what[verdict]} ${images(target.cards.length)}`, verdict, target, label);
}

// A further step on other images, which are shown beside its button. It waits for an answer.
function offer(text, answer, verdict, target, label) {
  const row = element(
    "div",
    { className: "filters notice" },
    ...pictures(target.cards.slice(0, 12).map((card) => card.id)),
    text,
    button(answer, () => (row.remove(), send(verdict, target, label))),
    button("Leave it", () => row.remove()),
  );
  $("#offers").prepend(row);
}

async function relabelAsNew(name, target) {
  await save("class", [], "classes", { name }, (result) => say(result.step.text));
  if (about.classes.includes(name)) send("relabel", target, about.classes.indexOf(name));
}

export const changeClass = (body) => save("class", [], "classes", body, (result) => say(result.step.text));

// This tab's last step, or the `action` that a person has picked from the list of steps.
export function undo(action) {
  if ([...unsaved].some(({ command }) => command === "undo")) return say("The last undo is still being saved.", { failed: true });
  if (!(action || steps.length || unsaved.size)) return say("This tab has no step to undo. Finish lists the earlier ones.");
  const body = () => ({ action: (action ??= steps.at(-1) ?? 0) });
  return save("undo", [], "undo", body, (result) => {
    if (steps.includes(action)) steps.splice(steps.indexOf(action), 1);
    say(result.step ? `Undone: ${result.step.text}` : "There was nothing to undo.", { ids: result.step?.ids });
    $("#offers").replaceChildren();
    tell("undone", result.cards);
  });
}

function save(command, cards, path, body, report) {
  const [entry, revision] = [{ command, cards: new Set(cards.map((card) => card.id)) }, about.revision];
  const slow = setTimeout(() => say("Saving…", { failed: true, ids: cards.slice(0, 6).map((card) => card.id) }), SLOW);
  unsaved.add(entry);
  tell("saving");
  return inTurn(async () => {
    let result;
    try {
      if (command !== "undo" && revision !== about.revision) throw new Error("The classes have changed, so that was not done.");
      result = await api(path, { body: typeof body === "function" ? body() : body });
    } catch (error) {
      say(`Not saved. ${error.message}`, { failed: true, ids: cards.slice(0, 6).map((card) => card.id) });
    }
    clearTimeout(slow);
    unsaved.delete(entry);
    tell("cards", result?.cards ?? []);
    if (!result) return tell("failed");
    if (result.step && command !== "undo") steps.push(result.step.action);
    report(result);
    sessionStorage.setItem(STEPS, JSON.stringify(steps));
    showProgress(result.progress);
    if (result.revision !== about.revision) await followClasses();
  });
}

addEventListener("classeschange", () => $("#offers").replaceChildren());
addEventListener("beforeunload", (event) => unsaved.size && event.preventDefault());
