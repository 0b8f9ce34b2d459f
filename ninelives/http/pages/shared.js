// Call a route of this server. The path is relative, so that a page also works under a proxy's prefix.
// The key leaves Authorization to a proxy that has a password of its own.
function call(path, key, { headers, ...options }) {
  const bytes = String.fromCharCode(...new TextEncoder().encode(key)); // a header holds bytes, not text
  return fetch(`.${path}`, { ...options, cache: "no-store", headers: { ...headers, ...(key && { "x-api-key": bytes }) } });
}
