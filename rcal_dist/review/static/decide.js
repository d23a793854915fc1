// Send decisions, undo them, and show the progress. A card changes only once its decision is on disk.

import { $, api, className, count, images, say } from "./page.js?token={{token}}";

const mine = []; // This tab's actions. Another tab's are undone only when these have run out.
export let progress;

export function showProgress(latest) {
  progress = latest;
  const decided = progress.keep + progress.relabel + progress.drop;
  $("#progress").textContent = `${count(decided)} decided · about ${count(progress.left)} wrong labels left`;
  $("#undo").disabled = !progress.undo;
}

// `target` is { cards } or { matching }. Returns the cards that changed.
export async function decide({ cards = [], matching }, verdict, { label, sampled } = {}) {
  const seen = cards.map((card) => [card.id, card.action]);
  const result = await api("decide", { body: { verdict, label, sampled, matching, images: seen } });
  if (result.action) mine.push(result.action);
  const some = images(result.count);
  const done = {
    keep: `Kept the label of ${some}.`,
    accept: `Gave ${some} the suggested label.`,
    relabel: `Relabelled ${some} as ${className(label)}.`,
    drop: `Dropped ${some}.`,
  };
  const lacking = verdict === "keep" ? "no label to keep" : "no suggestion";
  const sentences = [
    result.count && done[verdict],
    result.impossible && `${images(result.impossible)} had ${lacking}.`,
    result.stale && `Another tab had decided ${images(result.stale)}. Decide again to overrule it.`,
  ];
  say(sentences.filter(Boolean).join(" "), result.stale + result.impossible > 0);
  showProgress(result.progress);
  return result;
}

export async function undo() {
  const action = mine.at(-1) ?? progress.undo;
  if (!action) return [];
  const result = await api("undo", { body: { action } });
  mine.pop();
  say(`Undid the decision on ${images(result.count)}.`);
  showProgress(result.progress);
  return result.cards;
}
