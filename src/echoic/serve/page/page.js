// All text goes in through textContent, so nothing that a user or a model writes becomes markup.
const byId = (id) => document.getElementById(id);
const count = (number) => Math.round(number).toLocaleString("en");

let models = [];
let messages = [];
let pictures = [];
let running = null;

function add(parent, tag, className = "", text = "") {
  return parent.appendChild(
    Object.assign(document.createElement(tag), { className, textContent: text }),
  );
}

function addTurn(role) {
  byId("hint").hidden = true;
  return add(byId("log"), "article", role);
}

function scrollDown() {
  byId("log").scrollTop = byId("log").scrollHeight;
}

function showError(turn, error) {
  add(turn, "p", "text error", error.message);
  scrollDown();
}

function setShare(part, share) {
  part.style.width = share > 0 ? `max(3px, ${100 * share}%)` : "0";
}

async function call(path, options = {}) {
  const key = byId("key").value;
  const headers = { ...options.headers, ...(key && { Authorization: `Bearer ${key}` }) };
  const reply = await fetch(path, { ...options, headers });
  if (reply.status === 401) byId("key").hidden = false;
  if (!reply.ok) throw new Error((await reply.json()).error.message);
  return reply;
}

// The chosen model if it takes this input, or else the first that does.
function modelFor(input) {
  const able = models.filter((model) => model.input_modalities.includes(input));
  if (!able.length) throw new Error(`No model on this server takes ${input} input.`);
  return able.find((model) => model.id === byId("model").value) ?? able[0];
}

function showFacts(turn, cached, total, facts) {
  setShare(add(add(turn, "div", "bar"), "span", "cached"), cached / total);
  const share = total ? Math.floor((100 * cached) / total) : 0;
  const reuse = `${count(cached)} of ${count(total)} prompt tokens from the cache (${share}%)`;
  add(turn, "p", "facts", [reuse, ...facts].join(" · "));
}

async function* events(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection was lost.");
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

// Runs one answer at a time, which the button can stop.
async function answer(work) {
  const turn = addTurn("assistant");
  running = new AbortController();
  byId("send").textContent = "Stop";
  scrollDown();
  try {
    await work(turn, running.signal);
  } catch (error) {
    if (error.name === "AbortError") add(turn, "p", "facts", "Stopped");
    else showError(turn, error);
  }
  running = null;
  byId("send").textContent = "Send";
  scrollDown();
}

async function chat(text, turn, signal) {
  const history = messages;
  const parts = pictures.map((url) => ({ type: "image_url", image_url: { url } }));
  const content = parts.length ? [...parts, { type: "text", text }] : text;
  const asked = [...history, { role: "user", content }];
  setPictures([]);
  const model = modelFor(asked.some((m) => Array.isArray(m.content)) ? "image" : "text");
  byId("model").value = model.id;
  const [thought, said] = [add(turn, "p", "text thought"), add(turn, "p", "text")];
  const started = performance.now();
  const body = { model: model.id, stream: true, stream_options: { include_usage: true } };
  Object.assign(body, model.is_encoder_decoder ? { prompt: text } : { messages: asked });
  let first = null;
  try {
    const reply = await call(model.is_encoder_decoder ? "v1/completions" : "v1/chat/completions", {
      method: "POST",
      headers: { "Content-Type": "application/json" },
      body: JSON.stringify(body),
      signal,
    });
    for await (const { choices, usage } of events(reply)) {
      first ??= performance.now();
      const log = byId("log");
      const following = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
      thought.textContent += choices[0]?.delta?.reasoning_content ?? "";
      said.textContent += choices[0]?.delta?.content ?? choices[0]?.text ?? "";
      if (following) scrollDown();
      if (!usage) continue;
      const rate = (1000 * (usage.completion_tokens - 1)) / (performance.now() - first);
      showFacts(turn, usage.prompt_tokens_details.cached_tokens, usage.prompt_tokens, [
        `first token in ${count(first - started)} ms`,
        ...(rate > 0 && isFinite(rate) ? [`${count(rate)} tokens/s`] : []),
      ]);
    }
  } finally {
    if (first) history.push(asked.at(-1), { role: "assistant", content: said.textContent });
  }
}

async function transcribe(file, turn, signal) {
  const body = new FormData();
  body.append("model", modelFor("audio").id);
  body.append("file", file);
  const started = performance.now();
  const reply = await call("v1/audio/transcriptions", { method: "POST", body, signal });
  const { text, usage } = await reply.json();
  const elapsed = performance.now() - started;
  const tokens = (kind) => Number(reply.headers.get(`X-Echoic-${kind}-Tokens`));
  add(turn, "p", "text", text || "(no speech)");
  showFacts(turn, tokens("Cached"), tokens("Prompt"), [
    `done in ${count(elapsed)} ms`,
    `${count((1000 * usage.seconds) / elapsed)}× real time`,
  ]);
}

function setPictures(urls) {
  pictures = urls;
  byId("attached").replaceChildren();
  urls.forEach((src, place) => {
    const onclick = () => setPictures(urls.toSpliced(place, 1));
    Object.assign(add(byId("attached"), "img"), { src, alt: "Attached", title: "Remove", onclick });
  });
}

async function takeFiles(files) {
  for (const file of files) {
    if (file.type.startsWith("image/")) {
      const reader = new FileReader();
      reader.onload = () => setPictures([...pictures, reader.result]);
      reader.readAsDataURL(file);
    } else if (running) {
      showError(addTurn("assistant"), new Error(`Wait for the answer, then add ${file.name} again.`));
    } else {
      add(addTurn("user"), "p", "text", `Transcribe ${file.name}`);
      await answer((turn, signal) => transcribe(file, turn, signal));
    }
  }
}

function send() {
  const text = byId("text").value;
  if (running || (!text.trim() && !pictures.length)) return;
  byId("text").value = "";
  const turn = addTurn("user");
  for (const src of pictures) Object.assign(add(turn, "img"), { src, alt: "Your picture" });
  add(turn, "p", "text", text);
  answer((reply, signal) => chat(text, reply, signal));
}

async function watchPool() {
  try {
    if (!models.length) {
      const speaks = (model) => model.tasks.some((task) => ["generate", "transcribe"].includes(task));
      const listed = (await (await call("v1/models")).json()).data;
      models = listed.filter((model) => model.id === model.root && speaks(model));
      for (const { id } of models) add(byId("model"), "option", "", id).value = id;
    }
    const metrics = await (await call("metrics")).text();
    const pages = (state) => Number(metrics.match(`echoic_kv_blocks\\{state="${state}"\\} (.*)`)[1]);
    const [held, cached, free] = ["held", "cached", "free"].map(pages);
    setShare(document.querySelector("#pool .held"), held / (held + cached + free));
    setShare(document.querySelector("#pool .cached"), cached / (held + cached + free));
    byId("pool-text").textContent =
      `KV pool: ${count(held)} pages in use, ${count(cached)} cached, ${count(free)} free`;
  } catch (error) {
    byId("pool-text").textContent = error.message;
  }
  setTimeout(watchPool, 500);
}

byId("form").onsubmit = (event) => {
  event.preventDefault();
  running ? running.abort() : send();
};
byId("text").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
};
byId("text").onpaste = (event) => takeFiles([...event.clipboardData.files]);
byId("attach").onclick = () => byId("file").click();
byId("file").onchange = ({ target }) => {
  takeFiles([...target.files]);
  target.value = "";
};
byId("reset").onclick = () => {
  running?.abort();
  messages = [];
  byId("log").replaceChildren(Object.assign(byId("hint"), { hidden: false }));
};
for (const kind of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(kind, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.toggle("dropping", kind === "dragover");
    if (kind === "drop") takeFiles([...event.dataTransfer.files]);
  });
}
watchPool();
