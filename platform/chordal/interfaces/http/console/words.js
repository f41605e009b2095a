// Numbers, times and values in words.

export const plural = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
export const compact = new Intl.NumberFormat("en", { notation: "compact" }).format;
export const percent = (share) => (share == null ? "–" : `${+(100 * share).toFixed(1)}%`);
export const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value, null, 2));

export function dollars(cost) {
  if (cost == null) return "–";
  if (cost > 0 && cost < 0.00005) return "<$0.0001";
  const digits = cost && cost < 0.1 ? 4 : 2;
  return `$${cost.toLocaleString("en", { minimumFractionDigits: 2, maximumFractionDigits: digits })}`;
}

export function duration(seconds) {
  if (seconds < 1) return `${Math.max(0, Math.round(seconds * 1000))} ms`;
  if (seconds < 60) return `${+seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  if (seconds < 3600) return `${Math.round(seconds / 60)} min`;
  return seconds < 172800 ? `${Math.round(seconds / 3600)} h` : `${Math.round(seconds / 86400)} days`;
}

export function ago(epoch) {
  const seconds = Date.now() / 1000 - epoch;
  return seconds < 60 ? "just now" : `${duration(seconds)} ago`;
}

export const moment = (epoch) =>
  new Date(epoch * 1000).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium" });
