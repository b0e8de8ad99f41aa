import { ask, request } from "./api.js";
import { badge, card, code, empty, facts, html, note, slot, table } from "./dom.js";
import { NONE, bytes, count, moment, percent } from "./format.js";

const STATES = {
  left: ["good", "Left"],
  scheduled: ["warn", "Not left yet"],
  "never sent": ["plain", "Never sent"],
  refused: ["plain", "Refused"],
  "awaiting approval": ["warn", "Awaits approval"],
};

export function releasesPage() {
  const [promise, kept, ledger] = [guarantee, shared, entries].map((draw) => slot(draw));
  const problem = html("p", { class: "problem", role: "alert", hidden: true });
  const save = () =>
    saveReport().then(
      () => (problem.hidden = true),
      (error) => Object.assign(problem, { hidden: false, textContent: error.message }),
    );
  const element = html(
    "div",
    { class: "stack" },
    html(
      "div",
      { class: "two" },
      card(
        "The guarantee",
        promise,
        html("button", { type: "button", onclick: save }, "Save the privacy report"),
        problem,
      ),
      card("What is shared and kept", kept),
    ),
    card("Ledger", ledger),
  );

  async function refresh(status) {
    const found = await ask("v1/releases");
    for (const part of [promise, kept, ledger]) part.show({ ...found, status });
  }

  return { element, refresh };
}

async function saveReport() {
  const href = URL.createObjectURL(await (await request("v1/report")).blob());
  html("a", { href, download: "privacy-report.html" }).click();
  URL.revokeObjectURL(href);
}

const guarantee = (found) => [
  html("p", { class: found.epsilon === null ? "problem" : "prose" }, found.guarantee),
  found.assumption && html("p", { class: "prose" }, found.assumption),
  found.epsilon > 0 && html("p", { class: "soft" }, found.unit),
];

const shared = ({ discloses, keeps, status }) => [
  html("p", { class: "prose" }, discloses, " ", keeps),
  facts(
    ["Strategy", status.strategy],
    ["Records in releases that have left", count(status.counts.released ?? 0)],
    ["Records in releases that have yet to leave", count(status.counts.not_yet_released ?? 0)],
    ["Records that taught only our own model", percent(status.local_only_share)],
  ),
];

function entries(found) {
  if (!found.entries.length)
    return empty(
      "No release yet",
      "One is made each time a window closes, and is written here before it is sent.",
    );
  return [
    table(
      "Releases",
      ["No.", "Made", "Kind", "State", "Size#", "ε#", "SHA-256", "Confirmed by"],
      found.entries.map((each) => [
        each.entry,
        moment(each.at),
        each.kind + (each.recipient && ` to ${each.recipient}`),
        [badge(...STATES[each.state]), each.told !== each.state && html("div", { class: "soft" }, each.told)],
        bytes(each.size),
        each.epsilon ?? "none",
        html("code", { title: each.sha256 }, each.sha256.slice(0, 12)),
        each.confirmed_by.join(", ") || NONE,
      ]),
    ),
    note(
      "ε is the budget for a patient's whole life here, and does not add up over releases. ",
      found.epsilon_if_more_collude &&
        `If the assumption of joint noise fails, it is ${Number(found.epsilon_if_more_collude.toPrecision(3))}. `,
      found.entries.at(-1).entry > 1 && [
        "Earlier lines are in the privacy report, and in ",
        code("wardmesh releases list"),
        ".",
      ],
    ),
  ];
}
