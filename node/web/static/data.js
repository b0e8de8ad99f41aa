import { ask } from "./api.js";
import { badge, card, empty, html, note, slot, table } from "./dom.js";
import { NONE, count, fixed, percent } from "./format.js";
import { shareBar } from "./plot.js";
import { titleOf, valueTitle } from "./titles.js";

const MOST_CELLS = 25;
const NOTICEABLE = 0.1;

export function dataPage() {
  const chooser = html("select", { onchange: () => compare().catch(() => {}) });
  const spread = slot(distribution);
  const columns = slot((found) => quality(found, choose, schema));
  const comparison = card(
    "Our records beside each member's synthetic ones",
    html("label", { class: "inline" }, "Column", chooser),
    spread,
  );
  let status, schema;

  function choose(name) {
    chooser.value = name;
    chooser.dispatchEvent(new Event("change"));
    chooser.focus();
  }

  async function compare() {
    const found = await ask(`v1/distribution?${new URLSearchParams({ column: chooser.value })}`);
    const cells = found.cells.map((cell) => valueTitle(schema, found.column, cell));
    if (found.column === chooser.value) spread.show({ ...found, cells, ours: status.name });
  }

  async function refresh(latest) {
    status = latest;
    schema = await ask("v1/schema");
    const found = await ask("v1/columns");
    columns.show(found);
    const offered = new Set([...chooser.options].map((option) => option.value));
    chooser.append(
      ...found
        .filter(({ name }) => !offered.has(name))
        .map(({ name }) => html("option", { value: name }, titleOf(schema, name))),
    );
    await compare();
  }

  return {
    element: html("div", { class: "stack" }, comparison, card("Quality and drift", columns)),
    refresh,
  };
}

function distribution({ cells, lately, before, synthetic, ours }) {
  const members = Object.entries(synthetic).sort(([a], [b]) => (b === ours) - (a === ours));
  const shown = [
    ["Ours, earlier", "real earlier", before],
    ["Ours, lately", "real", lately],
    ...members.map(([name, shares]) => [`${name === ours ? "Ours" : name}, synthetic`, "synthetic", shares]),
  ].filter(([, , shares]) => shares);
  if (!shown.length)
    return empty(
      "Nothing to draw yet",
      "Our own records appear once learned, and each member's once its first release has come.",
    );
  const highest = cells.map((_, place) => Math.max(...shown.map(([, , shares]) => shares[place])));
  const used = [...cells.keys()].filter((place) => highest[place] > 0);
  const places = used
    .toSorted((a, b) => highest[b] - highest[a])
    .slice(0, MOST_CELLS)
    .sort((a, b) => a - b);
  const top = Math.max(...highest);
  const bar = ([, kind, shares], place) =>
    html(
      "span",
      { class: "measured" },
      shareBar(kind, shares[place] / top, kind === "synthetic" && lately ? lately[place] / top : null),
      percent(shares[place], 0),
    );
  return [
    table(
      "Shares of records",
      ["Value", ...shown.map(([title]) => title)],
      places.map((place) => [cells[place], ...shown.map((each) => bar(each, place))]),
    ),
    note(
      members.length
        ? "Synthetic records are drawn from a member's generator, and are no real patients. "
        : "No generator has come yet, or this strategy shares none. ",
      members.length > 0 && lately && "The upright mark is our own share lately. ",
      used.length > places.length &&
        `These are the ${places.length} commonest of ${count(used.length)} values.`,
    ),
  ];
}

function quality(columns, choose, schema) {
  if (columns.every((each) => each.missing == null && !each.received)) {
    return empty(
      "No records yet",
      "Missing, out-of-range and unknown values are counted here as records come.",
    );
  }
  const misfits = (each, key) =>
    !each.received ? NONE : each[key] ? `${count(each[key])} (${percent(each[key] / each.received)})` : "0";
  const concern = (each) =>
    10 * each.drifted +
    (each.shift >= NOTICEABLE) +
    (each.out_of_range + each.unknown) / (each.received || 1);
  const rows = columns
    .toSorted((a, b) => concern(b) - concern(a))
    .map((each) => [
      html(
        "button",
        { class: "link", type: "button", title: each.name, onclick: () => choose(each.name) },
        titleOf(schema, each.name),
      ),
      percent(each.missing),
      misfits(each, "out_of_range"),
      misfits(each, "unknown"),
      fixed(each.shift, 2),
      badge(...stateOf(each)),
    ]);
  return [
    html(
      "div",
      { class: "long" },
      table("Columns", ["Column", "Missing lately#", "Out of range#", "Unknown#", "Shift#", "State"], rows),
    ),
    note(
      "Shift is the population stability index of the latest 500 or more records against earlier ones; 0.25 raises an alarm.",
    ),
  ];
}

function stateOf({ absent, drifted, shift }) {
  if (absent) return ["plain", "Not recorded"];
  if (shift == null) return ["plain", "Too few records"];
  return drifted ? ["bad", "Drifted"] : shift >= NOTICEABLE ? ["warn", "Shifting"] : ["good", "Steady"];
}
