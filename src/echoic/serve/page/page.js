// The chat: its turns are the one record of what is shown, what is stored and what is sent.
import { call, events, post } from "./server.js";
import { load, save } from "./storage.js";
import { TurnView, add, addButton, setShare } from "./turns.js";

const byId = (id) => document.getElementById(id);
const count = (number) => Math.round(number).toLocaleString("en");

const RECORDING = /\.(wav|w64|flac|mp3|ogg|oga|opus|webm|m4a|mp4|aac|aiff?|caf|au|amr|wma|mkv|mov)$/i;
const MISSES = {
  new: (at) => (at ? `The prompt is new from token ${count(at)} on.` : "The prompt is new."),
  diverged: (at) => `The prompt differs from what is cached at token ${count(at)}.`,
  evicted: (at) => `From token ${count(at)} on it was cached, but has been evicted.`,
  no_snapshot: (at) => `The last snapshot of the model's state is at token ${count(at)}.`,
  no_room: (at) => `The pool had no room to reuse more than ${count(at)} tokens.`,
  disabled: () => "Reuse is switched off on this server.",
};

let models = [];
let views = [];
let pictures = [];
let running = null;
let chosenModel = null;

const tell = (message = "") => (byId("notice").textContent = message);
const unsaved = () => tell("This browser cannot store the chat, so a reload will lose it.");

// All tabs store one chat, so they follow each other: a stale one would overwrite it.
const otherTabs = new BroadcastChannel("turns");
otherTabs.onmessage = ({ data }) => running || showTurns(data);

function saveTurns() {
  const turns = views.map((view) => view.turn);
  if (!running && turns.at(-1)?.ending !== null) otherTabs.postMessage(turns);
  return save("turns", turns).catch(unsaved);
}

function saveDraft() {
  const draft = { text: byId("text").value, limit: byId("limit").value, model: chosenModel };
  return save("draft", draft).catch(unsaved);
}

// Runs a change of the log, and stays at its end if the user was there.
function following(change) {
  const log = byId("log");
  const wasAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  change();
  if (wasAtEnd) log.scrollTop = log.scrollHeight;
}

function addTurn(turn) {
  byId("hint").hidden = true;
  views.push(new TurnView(byId("log"), turn));
  byId("log").scrollTop = byId("log").scrollHeight;
  return views.at(-1);
}

function removeTurns(gone) {
  for (const view of gone) view.element.remove();
  views = views.filter((view) => !gone.includes(view));
  byId("hint").hidden = views.length > 0;
}

function showFooters() {
  for (const view of views) {
    const goesOn = !running && view === views.at(-1) && !view.turn.isFinal;
    view.showFooter(goesOn && (() => work((signal) => answer(view, signal))));
  }
}

// The chosen model if it takes this input, or else the first that does.
function modelFor(input) {
  if (!models.length) throw new Error(byId("pool-text").dataset.problem || "No model is served.");
  const able = models.filter((model) => model.input_modalities.includes(input));
  if (!able.length) throw new Error(`No model on this server takes ${input} input.`);
  return able.find((model) => model.id === byId("model").value) ?? able[0];
}

function factsOf(cached, total, more, miss) {
  const share = total ? cached / total : 0;
  const reuse = `${count(cached)} of ${count(total)} prompt tokens from the cache`;
  const line = [`${reuse} (${Math.floor(100 * share)}%)`, ...more].join(" · ");
  return { share, line, miss: miss && MISSES[miss.reason]?.(miss.position) };
}

// Many templates demand that the roles take turns, so a user's turns in a row become one.
function messagesOf(turns) {
  const joined = [];
  for (const { role, text, reasoning, pictures = [] } of turns) {
    if (role === "assistant" && !text && !reasoning) continue;
    if (joined.at(-1)?.role !== role) joined.push({ role, texts: [], urls: [], reasoning });
    joined.at(-1).texts.push(text);
    joined.at(-1).urls.push(...pictures);
  }
  return joined.map(({ role, texts, urls, reasoning }) => {
    const text = texts.join("\n\n");
    const parts = urls.map((url) => ({ type: "image_url", image_url: { url } }));
    const content = parts.length ? [...parts, { type: "text", text }] : text;
    return { role, content, ...(reasoning && { reasoning_content: reasoning }) };
  });
}

// Runs one job at a time, which the button can stop. Returns whether it ended without an error.
async function work(job) {
  if (running) return false;
  running = new AbortController();
  byId("send").textContent = "Stop";
  byId("text").focus();
  tell();
  showFooters();
  try {
    await job(running.signal);
    return true;
  } catch (error) {
    if (error.name !== "AbortError") tell(error.message);
    return error.name === "AbortError";
  } finally {
    running = null;
    byId("send").textContent = "Send";
    following(showFooters);
    saveTurns();
  }
}

// Writes the last turn, or goes on with what it has.
async function answer(view, signal) {
  const { turn } = view;
  const messages = messagesOf(views.map((own) => own.turn));
  const model = modelFor(messages.some((m) => Array.isArray(m.content)) ? "image" : "text");
  byId("model").value = model.id;
  turn.isFinal = model.is_encoder_decoder;
  const body = { model: model.id, stream: true, stream_options: { include_usage: true } };
  if (byId("limit").value) body.max_tokens = Number(byId("limit").value);
  if (model.is_encoder_decoder) body.prompt = messages.at(-1).content;
  else if (messages.at(-1).role === "user") body.messages = messages;
  else Object.assign(body, { messages, continue_final_message: true, add_generation_prompt: false });
  const started = performance.now();
  let [first, saved] = [null, started];
  try {
    const route = model.is_encoder_decoder ? "v1/completions" : "v1/chat/completions";
    for await (const { choices, usage, cache_miss } of events(await post(route, body, signal))) {
      if (!first) [first, turn.ending] = [performance.now(), "lost"]; // Until it ends otherwise.
      const { delta, text, finish_reason } = choices[0] ?? {};
      turn.reasoning = (turn.reasoning ?? "") + (delta?.reasoning_content ?? "");
      turn.text += delta?.content ?? text ?? "";
      turn.ending = finish_reason ?? turn.ending;
      following(() => view.update());
      view.render(following);
      if (performance.now() - saved > 1000) [saved] = [performance.now(), saveTurns()];
      if (!usage) continue;
      const rate = (1000 * (usage.completion_tokens - 1)) / (performance.now() - first);
      const times = [`first token in ${count(first - started)} ms`];
      if (rate > 0 && isFinite(rate)) times.push(`${count(rate)} tokens/s`);
      const cached = usage.prompt_tokens_details.cached_tokens;
      turn.facts = factsOf(cached, usage.prompt_tokens, times, cache_miss);
    }
    if (turn.ending === "lost") turn.ending = "stop";
  } catch (error) {
    if (error.name === "AbortError") turn.ending = "stopped";
    throw error;
  } finally {
    if (turn.text) await view.render(following);
  }
}

// If no reply comes, the message goes back to being a draft.
async function send() {
  const asked = { role: "user", text: byId("text").value, pictures };
  if (running || (!asked.text.trim() && !pictures.length)) return;
  setDraft("", []);
  const own = [addTurn(asked), addTurn({ role: "assistant", text: "", ending: null })];
  saveTurns();
  const { turn } = own[1];
  if ((await work((signal) => answer(own[1], signal))) || turn.text || turn.reasoning) return;
  removeTurns(own);
  const texts = [asked.text, byId("text").value].filter(Boolean);
  setDraft(texts.join("\n"), [...asked.pictures, ...pictures]);
  showFooters();
  saveTurns();
}

async function transcribe(file, signal) {
  const body = new FormData();
  body.append("model", modelFor("audio").id);
  body.append("file", file);
  const view = addTurn({ role: "user", text: `Transcribing ${file.name}…` });
  const started = performance.now();
  try {
    const reply = await call("v1/audio/transcriptions", { method: "POST", body, signal });
    const { text, usage } = await reply.json();
    const elapsed = performance.now() - started;
    const tokens = (kind) => Number(reply.headers.get(`X-Echoic-${kind}-Tokens`));
    const speed = `${count((1000 * usage.seconds) / elapsed)}× real time`;
    addTurn({
      role: "user",
      recording: file.name,
      text: `Transcript of ${file.name}:\n${text.trim() || "(no speech)"}`,
      facts: factsOf(tokens("Cached"), tokens("Prompt"), [`done in ${count(elapsed)} ms`, speed]),
    });
  } catch (error) {
    throw error.name === "AbortError" ? error : new Error(`${file.name}: ${error.message}`);
  } finally {
    removeTurns([view]);
  }
}

function setDraft(text, urls) {
  byId("text").value = text;
  saveDraft();
  setPictures(urls);
}

function setPictures(urls) {
  pictures = urls;
  save("pictures", urls).catch(unsaved);
  byId("attached").replaceChildren();
  urls.forEach((src, place) => {
    const button = addButton(byId("attached"), "×", () => {
      setPictures(urls.toSpliced(place, 1));
      byId("text").focus();
    });
    button.ariaLabel = button.title = `Remove picture ${place + 1}`;
    button.prepend(Object.assign(new Image(), { src, alt: "" }));
  });
}

async function takeFiles(files) {
  const problems = [];
  for (const file of files) {
    if (file.type.startsWith("image/")) {
      const reader = new FileReader();
      reader.onload = () => setPictures([...pictures, reader.result]);
      reader.onerror = () => tell(`${file.name} cannot be read.`);
      reader.readAsDataURL(file);
    } else if (!/^(audio|video)\//.test(file.type) && !RECORDING.test(file.name)) {
      problems.push(`${file.name} is neither a picture nor a recording.`);
    } else if (running) {
      problems.push(`Wait for the answer, then add ${file.name} again.`);
    } else if (!(await work((signal) => transcribe(file, signal)))) {
      problems.push(byId("notice").textContent);
    }
  }
  if (files.length) tell(problems.join(" "));
}

async function followModels() {
  const speaks = (model) => model.tasks.some((task) => ["generate", "transcribe"].includes(task));
  const listed = (await (await call("v1/models")).json()).data;
  const before = models.map((model) => model.id).join();
  models = listed.filter((model) => model.id === model.root && speaks(model));
  if (models.map((model) => model.id).join() === before) return;
  byId("model").replaceChildren(...models.map(({ id }) => new Option(id, id)));
  const chatting = models.find((model) => model.tasks.includes("generate"));
  byId("model").value = (models.find(({ id }) => id === chosenModel) ?? chatting ?? models[0])?.id;
}

async function watchServer(round = 0) {
  const status = byId("pool-text");
  try {
    if (round % 4 === 0) await followModels();
    const metrics = await (await call("metrics")).text();
    const pages = (state) => Number(metrics.match(`echoic_kv_blocks\\{state="${state}"\\} (.*)`)[1]);
    const [held, cached, free] = ["held", "cached", "free"].map(pages);
    setShare(document.querySelector("#pool .held"), held / (held + cached + free));
    setShare(document.querySelector("#pool .cached"), cached / (held + cached + free));
    status.textContent =
      `KV pool: ${count(held)} pages in use, ${count(cached)} cached, ${count(free)} free`;
    status.dataset.problem = "";
    setTimeout(watchServer, 500, round + 1);
  } catch (error) {
    status.textContent = status.dataset.problem = error.message;
    setTimeout(watchServer, 500);
  }
}

function showTurns(turns) {
  removeTurns(views);
  for (const turn of turns) addTurn(turn.ending === null ? { ...turn, ending: "lost" } : turn);
  for (const view of views) if (view.turn.ending === "lost") view.render(following);
  following(showFooters);
}

async function restore() {
  const [turns = [], draft = {}, urls = []] = await Promise.all(
    ["turns", "draft", "pictures"].map(load),
  );
  showTurns(turns);
  byId("text").value ||= draft.text ?? "";
  byId("limit").value = draft.limit ?? "";
  chosenModel = draft.model;
  setPictures(urls);
}

byId("form").onsubmit = (event) => {
  event.preventDefault();
  running ? running.abort() : send();
};
byId("text").onkeydown = (event) => {
  if (event.key === "Escape") running?.abort();
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
};
byId("text").oninput = byId("limit").oninput = saveDraft;
byId("model").onchange = ({ target }) => {
  chosenModel = target.value;
  saveDraft();
};
byId("text").onpaste = (event) => takeFiles([...event.clipboardData.files]);
byId("attach").onclick = () => byId("file").click();
byId("file").onchange = ({ target }) => {
  takeFiles([...target.files]);
  target.value = "";
};
byId("reset").onclick = () => {
  running?.abort();
  removeTurns(views);
  tell();
  saveTurns();
  byId("text").focus();
};
for (const kind of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(kind, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.toggle("dropping", kind === "dragover");
    if (kind === "drop") takeFiles([...event.dataTransfer.files]);
  });
}
await restore().catch(unsaved);
watchServer();
