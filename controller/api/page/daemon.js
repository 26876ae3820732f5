// Asks the daemon, with the key that was typed into the page, or else the one that the browser has.

const TIMEOUT_MS = 4000;
const CAUSES = {
  TimeoutError: "It timed out.",
  TypeError: "The connection failed.",
  SyntaxError: "The reply is not JSON.",
};
let key = ""; // kept nowhere else, so it goes with the page

export function useKey(typed) {
  // A header takes only bytes.
  key = String.fromCharCode(...new TextEncoder().encode(typed.trim()));
}

// Rejects with an error whose message is a sentence, and whose `code` is the daemon's, if it answered.
export async function ask(path) {
  const headers = { "X-Requested-With": "fetch", ...(key && { Authorization: `Bearer ${key}` }) };
  let response, body;
  try {
    // Built from its parts, since fetch refuses the user and password that the page's own address may hold.
    const url = location.origin + location.pathname + path;
    response = await fetch(url, { headers, signal: AbortSignal.timeout(TIMEOUT_MS) });
    body = response.ok ? await response.json() : await response.json().catch(() => null);
  } catch (error) {
    throw new Error(CAUSES[error.name] ?? error.message);
  }
  if (response.ok) return body;
  const { message = `The reply was HTTP ${response.status}.`, code } = body?.error ?? {};
  throw Object.assign(new Error(message), { code });
}
