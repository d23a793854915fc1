// The totals, the commands that take the decisions further, and the latest steps.

import { progress, undo } from "./actions.js?token={{token}}";
import { $, about, api, button, count, element, images, inTurn, pictures, tile } from "./page.js?token={{token}}";

export const clear = () => $("#steps").replaceChildren();

export async function show() {
  const [changed, recent] = progress.recent;
  $("#totals").replaceChildren(
    tile(count(progress.keep), "kept"),
    tile(count(progress.relabel), "relabelled"),
    tile(count(progress.drop), "dropped"),
    tile(`about ${count(progress.left)}`, "wrong labels left", `among ${count(about.images)} images`),
  );
  $("#advice").textContent = recent
    ? `Of your last ${recent} decisions, ${changed} changed something. You can stop once few of the surest suspects do.`
    : "Nothing is decided yet.";
  $("#command").textContent = about.command;
  showCleanCommand();
  await addSteps();
}

function showCleanCommand() {
  $("#clean").textContent = about.clean + [...$("#clean-options").children].map((menu) => menu.value).join("");
  const flagged = `${images(progress.flagged)} that nobody has decided on ${progress.flagged === 1 ? "is" : "are"} flagged.`;
  const others = element("a", { href: "#screen=suspects&kind=unflagged&order=surest" }, "Those that are not flagged");
  $("#clean-note").replaceChildren(`${flagged} `, others, " stay. The command writes a new folder, and never changes your own.");
}

async function addSteps() {
  const { steps, lapsed } = await api("steps", { query: { start: $("#steps").children.length } });
  for (const { action, text, ids, time } of steps) {
    const when = element("small", {}, new Date(1000 * time).toLocaleString());
    $("#steps").append(element("div", { className: "step filters" }, ...pictures(ids), element("span", {}, text), when, button("Undo", () => undo(action))));
  }
  $("#older").hidden = steps.length < 20;
  $("#lapsed").hidden = !lapsed.count;
  const rows = lapsed.rows.map(([key, verdict, , reason]) => element("div", {}, `${key} (${verdict}): ${reason}`));
  $("#lapsed").replaceChildren(element("details", {}, element("summary", {}, `Decisions that do not apply: ${count(lapsed.count)}`), ...rows));
}

export const undone = () => true;

$("#clean-options").onchange = showCleanCommand;
$("#older").onclick = () => inTurn(addSteps);
