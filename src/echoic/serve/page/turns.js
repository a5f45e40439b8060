// Draws a turn. Text goes in through textContent, and HTML only as the server has sanitized it.
//
// A turn has `role` and `text`, and may have `pictures`, `recording` (a file's name), `reasoning`,
// `html`, `ending` and `facts`.
import { post } from "./server.js";

const RENDER_PAUSE_MS = 120;
const ENDINGS = { length: "Reached its limit", stopped: "Stopped", lost: "Broke off" };

export function add(parent, tag, className = "", text = "") {
  return parent.appendChild(
    Object.assign(document.createElement(tag), { className, textContent: text }),
  );
}

export function addButton(parent, label, onclick) {
  return Object.assign(add(parent, "button", "", label), { type: "button", onclick });
}

export function setShare(part, share) {
  part.style.width = share > 0 ? `max(3px, ${100 * share}%)` : "0";
}

function addCopy(parent, what, text) {
  const button = addButton(parent, "Copy", async () => {
    button.textContent = (await copy(text)) ? "Copied" : "Not copied";
    button.focus();
    setTimeout(() => (button.textContent = "Copy"), 1500);
  });
  button.ariaLabel = `Copy ${what}`;
}

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text).then(() => true, () => false);
  // A page on plain HTTP, from another machine, has no clipboard object.
  const field = Object.assign(add(document.body, "textarea"), { value: text });
  field.select();
  const worked = document.execCommand("copy");
  field.remove();
  return worked;
}

export class TurnView {
  #shown = null;
  #rendering = null;

  constructor(log, turn) {
    this.turn = turn;
    this.element = add(log, "article", turn.role);
    for (const src of turn.pictures ?? []) {
      Object.assign(add(this.element, "img"), { src, alt: "Your picture" });
    }
    this.thought = add(this.element, "details");
    add(this.thought, "summary", "", "Reasoning");
    add(this.thought, "p", "text thought");
    this.body = add(this.element, "div", "text");
    this.footer = add(this.element, "div");
    this.update();
  }

  update() {
    const { reasoning, html, text } = this.turn;
    this.thought.hidden = !reasoning;
    this.thought.lastChild.textContent = reasoning ?? "";
    this.body.classList.toggle("markdown", Boolean(html));
    if (!html) this.body.textContent = text;
    else if (html !== this.#shown) this.#showHtml(html);
    this.#shown = html;
  }

  // One call at a time, until all of the text is shown. If the server cannot, it stays plain.
  render(onChange) {
    const catchUp = async () => {
      for (let sent = null; sent !== this.turn.text; ) {
        if (sent !== null) await new Promise((resolve) => setTimeout(resolve, RENDER_PAUSE_MS));
        sent = this.turn.text;
        this.turn.html = await post("page/markdown", { text: sent })
          .then((reply) => reply.json())
          .then(({ html }) => html, () => null);
        onChange(() => this.update());
      }
      this.#rendering = null;
    };
    return (this.#rendering ??= catchUp());
  }

  // `onContinue` is given only where the reply can go on.
  showFooter(onContinue) {
    const { role, text, ending, facts } = this.turn;
    this.footer.replaceChildren();
    if (facts) {
      setShare(add(add(this.footer, "div", "bar"), "span", "cached"), facts.share);
      add(this.footer, "p", "facts", facts.line);
      if (facts.miss) add(this.footer, "p", "miss", facts.miss);
    }
    if (role === "user" && !this.turn.recording) return;
    const actions = add(this.footer, "div", "actions");
    if (text) addCopy(actions, "the text", text);
    if (ending in ENDINGS) {
      add(actions, "span", "ending", ENDINGS[ending]);
      if (onContinue) addButton(actions, "Continue", onContinue);
    }
  }

  #showHtml(html) {
    this.body.innerHTML = html;
    for (const block of this.body.querySelectorAll("pre, table")) {
      const frame = Object.assign(document.createElement("div"), { className: "copyable" });
      block.replaceWith(frame);
      frame.append(block);
      const cells = (row) => [...row.cells].map((cell) => cell.textContent).join("\t");
      if (block.rows) addCopy(frame, "the table", [...block.rows].map(cells).join("\n"));
      else addCopy(frame, "the code", block.textContent.replace(/\n$/, ""));
    }
  }
}
