import { Refused, ask } from "./api.js";
import { badge, card, empty, html, note, slot } from "./dom.js";
import { counted, percent, signed } from "./format.js";
import { shareBar } from "./plot.js";
import { listOf, own, titleOf, valueTitle } from "./titles.js";

export function predictPage() {
  const record = html("div");
  const result = slot(answer, { "aria-live": "polite" });
  const element = html("div", { class: "two form" }, card("A record", record), card("Prediction", result));
  let built = false;

  async function refresh() {
    if (built) return;
    const [schema, columns, typical] = await Promise.all([
      ask("v1/schema"),
      ask("v1/columns"),
      ask("v1/typical"),
    ]);
    const starts = new Map(Object.entries(typical));
    const recorded = columns
      .filter(({ name, absent }) => !absent && (listOf(schema, name) || !own(schema.derived, name)))
      .map(({ name }) => listOf(schema, name) ?? { column: name, ...schema.columns[name] });
    const fields = [...new Map(recorded.map((each) => [each.column, each])).values()].map((each) =>
      field(schema, each.column, each, starts.get(each.column)),
    );
    const ofKind = (flags) =>
      fields.filter(({ input }) => (input.type === "checkbox") === flags).map(({ label }) => label);
    const submit = async (event) => {
      event.preventDefault();
      const values = Object.fromEntries(
        fields.map(({ name, input }) => [name, input.type === "checkbox" ? input.checked : input.value]),
      );
      result.show(
        await ask("v1/predict", { records: [values], explain: 5, mapped: false }).then(
          (found) => ({ ...found, schema }),
          (error) => ({ error }),
        ),
      );
      result.scrollIntoView({ block: "nearest" });
    };
    record.replaceChildren(
      html(
        "form",
        { onsubmit: submit, onreset: () => result.show({}), autocomplete: "off" },
        html("div", { class: "fields" }, ofKind(false)),
        html("div", { class: "fields flags" }, ofKind(true)),
        html(
          "div",
          { class: "actions" },
          html("button", { type: "submit" }, "Predict"),
          html("button", { type: "reset", class: "quiet" }, "Reset"),
        ),
      ),
    );
    result.show({});
    built = true;
  }

  return { element, refresh };
}

function field(schema, name, column, typical) {
  const title = titleOf(schema, name);
  if (column.type === "flag") {
    const input = html("input", { type: "checkbox", checked: typical });
    return { name, input, label: html("label", {}, input, html("span", {}, title)) };
  }
  const input =
    column.type === "category"
      ? html(
          "select",
          {},
          html("option", { value: "" }, "not known"),
          column.values.map((value) =>
            html("option", { value, selected: value === typical }, valueTitle(schema, name, value)),
          ),
        )
      : html("input", {
          type: "text",
          inputmode: column.range ? "decimal" : "text",
          value: typical,
          placeholder: column.range?.join(" to ") ?? (column.type === "codes" ? "a list of codes" : "in words"),
        });
  return {
    name,
    input,
    label: html(
      "label",
      {},
      html("span", {}, title, column.unit && html("span", { class: "soft" }, ` ${column.unit}`)),
      input,
    ),
  };
}

function answer({ error, predictions, schema, threshold, model_version: version, pinned, synthetic }) {
  if (error)
    return html(
      "p",
      { class: "problem" },
      error instanceof Refused ? error.message : "The node does not answer.",
    );
  if (!predictions)
    return empty(
      "Change what you know",
      "The form starts from this hospital's typical values. An empty field counts as missing, and an unticked box as no. Nothing that you enter is stored.",
    );
  const [{ probabilities, decision, explained_class: explained, raised, lowered, doubtful, missing }] =
    predictions;
  const reach = Math.max(...[...raised, ...lowered].map(({ effect }) => Math.abs(effect)));
  const alert = decision === explained;
  const classTitle = (name) => valueTitle(schema, schema.label, name);
  return [
    html("p", { class: "risk" }, percent(probabilities[explained])),
    html("p", { class: "soft" }, `probability that ${titleOf(schema, schema.label)} is ${classTitle(explained)}`),
    threshold == null
      ? schema.classes.map((name) =>
          html(
            "div",
            { class: "effect" },
            html("span", {}, classTitle(name)),
            measured("mesh", probabilities[name], percent(probabilities[name])),
          ),
        )
      : [
          shareBar(alert ? "raised" : "mesh", probabilities[explained], threshold),
          html(
            "p",
            {},
            badge(alert ? "warn" : "good", alert ? "Alert" : "No alert"),
            ` The threshold is ${percent(threshold)}.`,
          ),
        ],
    doubtful.map(({ column, problem }) =>
      html(
        "p",
        { class: "problem" },
        `${titleOf(schema, column)} was ${problem === "unknown" ? "not understood" : "out of range"}, and counted as missing.`,
      ),
    ),
    effects(schema, "Raised it", "raised", raised, reach),
    effects(schema, "Lowered it", "mesh", lowered, reach),
    note(
      "Each effect is in percentage points, against this hospital's typical value. ",
      missing.length > 0 && `${counted(missing.length, "value")} missing. `,
      `Model ${version}${pinned ? ", pinned" : ""}${synthetic ? ", learned from synthetic patients" : ""}.`,
    ),
  ];
}

const measured = (kind, share, text) => html("span", { class: "measured" }, shareBar(kind, share), text);

const spelled = (schema, column, value) =>
  value === null ? "missing" : value === true ? "yes" : value === false ? "no" : valueTitle(schema, column, value);

function effects(schema, title, kind, some, reach) {
  const line = ({ column, value, typical, effect }) =>
    html(
      "div",
      { class: "effect" },
      html(
        "span",
        {},
        titleOf(schema, column),
        html("small", {}, [value, typical].map((each) => spelled(schema, column, each)).join("; typically ")),
      ),
      measured(kind, Math.abs(effect) / reach, signed(100 * effect, 1)),
    );
  return some.length > 0 && [html("h3", {}, title), some.map(line)];
}
