// The three questions: is it working, is it helping, and what has left?

import { ask } from "./api.js";
import { card, code, facts, html, note, sentence, slot, spelled } from "./dom.js";
import { ago, bytes, count, counted, fixed, percent, signed, span } from "./format.js";
import { isUp, mesh } from "./mesh.js";
import { timeline } from "./timeline.js";

export function overviewPage() {
  const [working, helping, left, alarms, peers, overTime] = [
    isWorking,
    isHelping,
    hasLeft,
    alarmList,
    mesh,
    timeline,
  ].map((draw) => slot(draw));
  const element = html(
    "div",
    { class: "stack" },
    html(
      "div",
      { class: "three" },
      card("Is it working?", working),
      card("Is the mesh helping our patients?", helping),
      card("What has left this hospital?", left),
    ),
    alarms,
    html("div", { class: "two uneven" }, card("The mesh", peers), card("Alone against mesh", overTime)),
  );

  async function refresh(status) {
    for (const part of [working, helping, alarms, peers]) part.show(status);
    const [performance, releases] = await Promise.all([ask("v1/performance"), ask("v1/releases")]);
    overTime.show(performance);
    left.show(releases);
  }

  return { element, refresh };
}

const verdict = (tone, text) => html("p", { class: `verdict ${tone}` }, text);

function isWorking(status) {
  const { alarms, peers, model, pinned, reading } = status;
  const up = peers.filter(isUp).length;
  const waiting = status.records_to_learn + status.records_awaiting_label;
  const [tone, answer, reason] = alarms.length
    ? ["warn", "It needs attention", `${counted(alarms.length, "alarm")}, listed below.`]
    : !model
      ? [
          "plain",
          "Waiting for records",
          ["Put a file in the node's ", code("inbox"), " folder, or send records over HTTP."],
        ]
      : !up
        ? ["plain", "Learning alone", "No peer has been heard from yet."]
        : [
            "good",
            "Yes",
            status.last_arrival_s == null
              ? "No alarms, and no record of our own yet."
              : `No alarms. The last record came ${ago(status.last_arrival_s)}.`,
          ];
  return [
    verdict(tone, answer),
    note(reason),
    facts(
      ["Peers up", `${up} of ${peers.length}`],
      ["Records learned", count(status.records_learned) + (waiting ? ` (${count(waiting)} waiting)` : "")],
      [
        "Model served",
        !model ? "none yet" : pinned ? `${pinned}, pinned (latest ${model})` : `version ${model}`,
      ],
      reading && ["Reading", `${reading[0]}, ${percent(reading[1], 0)}`],
    ),
  ];
}

function isHelping({ mesh_against_alone: { auroc, records, same, why }, peers, pinned }) {
  const heard = peers.some((peer) => peer.version);
  if (same) {
    return [
      verdict("plain", heard ? "No difference" : "No peer has shared yet"),
      note(`The ${pinned ? "pinned" : "served"} mesh model is this hospital's own: it takes nothing from peers.`),
      auroc && facts(["AUROC", fixed(auroc.other.value)], ["95% interval", span(auroc.other)]),
    ];
  }
  if (!auroc) return [verdict("plain", "Too early to tell"), note(sentence(why))];
  const gain = signed(auroc.gain.value);
  const [tone, answer] = {
    better: ["good", `Yes, ${gain} AUROC`],
    worse: ["bad", `No, ${gain} AUROC`],
    unclear: ["plain", "No clear difference"],
  }[auroc.verdict];
  return [
    verdict(tone, answer),
    note(
      `For the ${pinned ? "pinned" : "served"} models, from ${count(records)} recent records `,
      "that they, or models close to them, scored before learning them.",
    ),
    facts(
      ["AUROC, mesh and alone", `${fixed(auroc.model.value)} and ${fixed(auroc.other.value)}`],
      ["Gain", gain],
      ["95% interval", span(auroc.gain, signed)],
    ),
  ];
}

function hasLeft(found) {
  const { messages, size, epsilon, delta, colluders, discloses, entries } = found;
  const latest = entries.find((entry) => entry.state === "left");
  const tone = epsilon === null ? "bad" : messages ? "good" : "plain";
  const answer =
    epsilon === null
      ? "Shared with no guarantee"
      : messages
        ? `${counted(messages, found.assumption ? "message" : "release")}, no records`
        : "Nothing yet";
  return [
    verdict(tone, answer),
    note(discloses),
    facts(
      [
        "Guarantee per patient",
        epsilon === null ? "none" : epsilon ? guaranteeOf(epsilon, delta) : "nothing spent",
      ],
      found.epsilon_if_more_collude && ["It assumes", `at most ${counted(colluders, "member")} colluding`],
      found.epsilon_if_more_collude && ["If more collude", guaranteeOf(found.epsilon_if_more_collude, delta)],
      ["Sent in all", epsilon === null ? `${counted(messages, "message")}, ${bytes(size)}` : bytes(size)],
      latest && [
        "Latest confirmed by",
        html("a", { href: "#releases" }, counted(latest.confirmed_by.length, "peer")),
      ],
    ),
  ];
}

const guaranteeOf = (epsilon, delta) =>
  `ε = ${Number(epsilon.toPrecision(3))}, δ = ${Number(delta.toPrecision(2)).toExponential()}`;

function alarmList({ alarms }) {
  return (
    alarms.length > 0 &&
    html(
      "ul",
      { class: "alarms", "aria-label": "Alarms" },
      alarms.map(({ message }) => html("li", {}, spelled(message))),
    )
  );
}
