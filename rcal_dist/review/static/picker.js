// Dialogs that take typing: choose one of thousands of classes by part of its name, or type a new name.

import { $, about, count, element, pictures, plain, say } from "./page.js?token={{token}}";

const SHOWN = 50;
const [dialog, input, list] = [$("#picker"), $("#picker input"), $("[role=listbox]")];

export function askName(title, value = "") {
  const [namer, box] = [$("#namer"), $("#namer input")];
  $("#namer h3").textContent = title;
  box.value = value;
  namer.showModal();
  box.select();
  return new Promise((resolve) => {
    $("#namer form").onsubmit = () => resolve(box.value.trim());
    namer.onclose = () => namer.open || resolve(null);
  });
}

// Resolves to a class's number, "" for the choice `any`, the name of a class to `add`, or null.
// The classes `first` lead until a key is typed. `ids` are the images that the choice is for.
export function pickClass({ title, ids = [], first = [], any, add = false }) {
  const classes = about.classes.map((name, label) => ({ label, name, plain: plain(name) }));
  let [options, active, settle] = [[], 0, null];

  function draw() {
    const [text, typed] = [input.value.trim(), plain(input.value)];
    const rank = (each) =>
      typed ? -(each.name === text) - (each.plain === typed) - each.plain.startsWith(typed) : -first.includes(each.label);
    const words = typed.split(" ");
    const matching = classes.filter((each) => words.every((word) => each.plain.includes(word))).sort((a, b) => rank(a) - rank(b));
    options = [...(any && !typed ? [{ label: "", name: any }] : []), ...matching.slice(0, SHOWN)];
    if (add && typed && !matching.some((each) => each.plain === typed)) options.push({ label: text, name: `Add the class “${text}”` });
    active ??= matching.length || !typed ? 0 : -1; // Enter after a typing mistake adds no class.
    const rows = options.map(({ label, name }, place) =>
      element(
        "div",
        { role: "option", ariaSelected: String(place === active), onclick: () => choose(place) },
        name,
        typeof label === "number" && element("small", {}, count(about.counts[label])),
      ),
    );
    const note = matching.length > SHOWN ? `${SHOWN} of ${count(matching.length)}. Type to narrow them.` : "";
    list.replaceChildren(...rows, element("small", {}, matching.length ? note : "No class has that name."));
    rows[active]?.scrollIntoView({ block: "nearest" });
  }

  function choose(place) {
    if (!options[place]) return;
    dialog.close();
    const { label, name } = options[place];
    const now = typeof label === "number" ? about.classes.indexOf(name) : label; // They may have changed meanwhile.
    if (now === -1) say(`There is no class ${name} any more.`, { failed: true });
    settle(now === -1 ? null : now);
  }

  input.oninput = () => ((active = null), draw());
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
  $("#picker h3").textContent = title;
  $("#picker .strip").replaceChildren(...pictures(ids));
  dialog.showModal();
  draw();
  dialog.onclose = () => dialog.open || settle(null);
  return new Promise((resolve) => (settle = resolve));
}
