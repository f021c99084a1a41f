// Number formatting. A field that the reply omits is shown as a dash.

const useMinusSign = (text) => text.replace(/^-/, "−");

export function formatShort(value) {
  if (value === undefined) return "–";
  if (value === 0) return "0";
  const magnitude = Math.abs(value);
  if (magnitude < 1e-3 || magnitude >= 1e6) return useMinusSign(value.toExponential(1));
  return useMinusSign(magnitude >= 100 ? value.toFixed(0) : value.toPrecision(3));
}

export const formatFixed = (value, decimals) => useMinusSign(value.toFixed(decimals));

export const formatInterval = (lower, upper) =>
  lower === undefined ? "–" : `${formatShort(lower)} to ${formatShort(upper)}`;

export const formatCount = (value) => value.toLocaleString("en");
