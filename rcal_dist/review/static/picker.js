// Choose one of thousands of classes by typing part of its name.

import { $, about, count, element } from "./page.js?token={{token}}";

const SHOWN = 50;
const [dialog, input, list] = [$("#picker"), $("#picker input"), $("#picker div")];
const plain = (text) => text.normalize("NFD").replace(/\p{M}/gu, "").toLowerCase();
const classes = about.classes.map((name, label) => ({ label, name, plain: plain(name) }));

// Resolves to a class's number, "" for the choice `any`, or null. The classes `first` lead until a key is typed.
export function pickClass({ first = [], any } = {}) {
  let [options, active, choice] = [[], 0, null];

  function draw() {
    const typed = plain(input.value.trim());
    const rank = (each) =>
      typed ? -(each.plain === typed) - each.plain.startsWith(typed) : -first.includes(each.label);
    const matching = classes.filter((each) => each.plain.includes(typed)).sort((a, b) => rank(a) - rank(b));
    options = [...(any && !typed ? [{ label: "", name: any }] : []), ...matching.slice(0, SHOWN)];
    const rows = options.map(({ label, name }, place) =>
      element(
        "div",
        { role: "option", ariaSelected: String(place === active), onclick: () => choose(place) },
        name,
        label !== "" && element("small", {}, count(about.counts[label])),
      ),
    );
    const note = matching.length > SHOWN ? `${SHOWN} of ${count(matching.length)}. Type to narrow them.` : "";
    list.replaceChildren(...rows, element("small", {}, matching.length ? note : "No class has that name."));
    rows[active]?.scrollIntoView({ block: "nearest" });
  }

  function choose(place) {
    if (!options[place]) return;
    choice = options[place].label;
    dialog.close();
  }

  input.oninput = () => ((active = 0), draw());
  input.onkeydown = (event) => {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (!step && event.key !== "Enter") return;
    event.preventDefault();
    event.stopPropagation();
    if (!step) return choose(active);
    active = Math.max(0, Math.min(options.length - 1, active + step));
    draw();
  };
  input.value = "";
  dialog.showModal();
  draw();
  return new Promise((resolve) => (dialog.onclose = () => resolve(choice)));
}
