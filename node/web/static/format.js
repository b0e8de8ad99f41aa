export const NONE = "–";

const unless =
  (spell) =>
  (value, ...more) =>
    value == null ? NONE : spell(value, ...more);

export const count = unless((value) => Math.round(value).toLocaleString("en"));

export const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

export const fixed = unless((value, digits = 3) => value.toFixed(digits));

export const signed = unless(
  (value, digits = 3) => (value < 0 ? "−" : value > 0 ? "+" : "") + Math.abs(value).toFixed(digits),
);

export const percent = unless((share, digits = 1) => `${(100 * share).toFixed(digits)}%`);

export const span = (interval, spell = fixed) => `${spell(interval.low)} to ${spell(interval.high)}`;

export function ago(seconds) {
  if (seconds == null) return "never";
  for (const [length, unit] of [
    [86400, "days"],
    [3600, "hours"],
    [60, "min"],
  ]) {
    if (seconds >= 2 * length) return `${Math.round(seconds / length)} ${unit} ago`;
  }
  return `${Math.round(seconds)} s ago`;
}

export function bytes(size) {
  const step = Math.min(3, Math.floor(Math.log10(Math.max(size, 1)) / 3));
  return `${Number((size / 1000 ** step).toPrecision(3))} ${["bytes", "kB", "MB", "GB"][step]}`;
}

export const moment = (at) =>
  new Date(1000 * at).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "medium" });

export const day = (at) =>
  new Date(1000 * at).toLocaleDateString("en-GB", { day: "numeric", month: "short", year: "2-digit" });

/** Cut in the middle, since members' names often differ only at one end. */
export function shortened(text, length) {
  const kept = Math.floor((length - 1) / 2);
  return text.length > length ? `${text.slice(0, length - 1 - kept)}…${text.slice(-kept)}` : text;
}
