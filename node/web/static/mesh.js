import { badge, code, empty, html, svg, table } from "./dom.js";
import { NONE, ago, percent, shortened } from "./format.js";

const MOST_NAMED = 10;
const HEIGHT = 236;

export const isUp = (peer) => peer.alive && !peer.problem;

const stateOf = (peer) => (isUp(peer) ? ["good", "Up"] : peer.alive ? ["warn", "Unusable"] : ["bad", "Down"]);

export function mesh({ name, peers }, width) {
  if (!peers.length) {
    return empty(
      "No peers yet",
      "Swap cards with another hospital, and trust theirs with ",
      code("wardmesh roster add"),
      ".",
    );
  }
  const remarks = (peer) =>
    [peer.problem, ...peer.differences].filter(Boolean).map((text) => html("small", {}, text));
  return [
    picture(name, peers, width),
    table(
      "Peers",
      ["Peer", "Link", "Release#", "Received#", "Weight#"],
      peers.map((peer) => [
        [peer.name, remarks(peer)],
        badge(...stateOf(peer)),
        peer.version || NONE,
        ago(peer.age_s),
        percent(peer.weight, 0),
      ]),
    ),
  ];
}

function picture(name, peers, width) {
  const named = peers.length <= MOST_NAMED;
  const [cx, cy] = [width / 2, HEIGHT / 2];
  const heaviest = Math.max(0.01, ...peers.map((peer) => peer.weight ?? 0));
  const placed = peers.map((peer, place) => {
    const angle =
      (2 * Math.PI * (place + 0.5)) / peers.length - (peers.length > 2 ? Math.PI / 2 : 1.5 * Math.PI);
    const [x, y] = [
      cx + Math.min(cx - 52, 190) * Math.cos(angle),
      cy + (cy - (named ? 44 : 12)) * Math.sin(angle),
    ];
    return { peer, x: Math.round(x), y: Math.round(y), tone: stateOf(peer)[0] };
  });
  const letters = Math.floor(width / (peers.length > 4 ? 38 : 24));
  const label = ({ peer, x, y }) => {
    const top = y < cy ? y - 31 : y + 27;
    return [
      svg("text", { class: "name", x, y: top }, shortened(peer.name, letters)),
      svg(
        "text",
        { x, y: top + 14 },
        isUp(peer)
          ? peer.age_s == null
            ? "no release yet"
            : ago(peer.age_s)
          : stateOf(peer)[1].toLowerCase(),
      ),
    ];
  };
  const ours = shortened(name, 14);
  const half = 16 + 4 * ours.length;
  return svg(
    "svg",
    {
      class: "chart web",
      width,
      height: HEIGHT,
      role: "img",
      "aria-label": `${name} and its peers; a thicker link is a greater weight`,
    },
    placed.map(({ peer, x, y, tone }) =>
      svg("line", {
        class: `link ${tone}`,
        x1: cx,
        y1: cy,
        x2: x,
        y2: y,
        "stroke-width": (1.5 + ((named ? 5 : 1) * (peer.weight ?? 0)) / heaviest).toFixed(1),
      }),
    ),
    placed.map((each) =>
      svg(
        "g",
        { class: each.tone },
        svg(
          "title",
          {},
          `${each.peer.name}: ${stateOf(each.peer)[1].toLowerCase()}, weight ${percent(each.peer.weight, 0)}`,
        ),
        svg("circle", { class: "peer", cx: each.x, cy: each.y, r: named ? 10 : 4 }),
        named && label(each),
      ),
    ),
    svg("rect", { class: "ours", x: cx - half, y: cy - 17, width: 2 * half, height: 34, rx: 17 }),
    svg("text", { class: "ours", x: cx, y: cy + 5 }, ours),
  );
}
