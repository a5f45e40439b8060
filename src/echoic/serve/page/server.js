// Calls to the server. Whatever fails is an Error with a message for the user.
const keyField = document.getElementById("key");
const UNREACHABLE = "The server cannot be reached.";

export async function call(path, options = {}) {
  const key = keyField.value.trim();
  // A header takes only bytes.
  const bytes = String.fromCharCode(...new TextEncoder().encode(key));
  const headers = { ...options.headers, ...(key && { Authorization: `Bearer ${bytes}` }) };
  const reply = await fetch(path, { ...options, headers }).catch(failWith(UNREACHABLE));
  if (reply.status === 401) {
    keyField.hidden = false;
    throw new Error(key ? "The API key was refused." : "This server needs an API key.");
  }
  if (reply.ok) return reply;
  const body = await reply.json().catch(() => null); // A proxy's error is no JSON.
  throw new Error(body?.error?.message ?? `The server answered with status ${reply.status}.`);
}

export function post(path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  return call(path, { method: "POST", headers, body: JSON.stringify(body), signal });
}

export async function* events(reply) {
  const lost = "The connection was lost.";
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read().catch(failWith(lost));
    if (done) throw new Error(lost);
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice(6));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

function failWith(message) {
  return (error) => {
    throw error.name === "AbortError" ? error : new Error(message);
  };
}
