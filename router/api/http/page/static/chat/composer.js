// The box in which a question is written, with its attachments and its Send and Stop buttons.

import { byId, h, patch } from "../lib/dom.js";
import { attachmentView } from "./attachments.js";
import { inEncoding, readFile } from "./files.js";

const question = byId("question");

export class Composer {
  #attachments = [];
  #reading = Promise.resolve(); // of the files that were added last
  #isBusy = false;

  /** `onSend` takes a draft, {question, attachments}, and resolves when its answer has ended. */
  constructor({ onSend, onStop }) {
    byId("composer").addEventListener("submit", (event) => {
      event.preventDefault();
      this.#send(onSend);
    });
    question.addEventListener("keydown", (event) => {
      const hasKeyboard = !matchMedia("(pointer: coarse)").matches; // a phone has no Shift+Enter
      if (event.key !== "Enter" || event.shiftKey || event.isComposing || !hasKeyboard) return;
      event.preventDefault();
      this.#send(onSend);
    });
    byId("stop").addEventListener("click", onStop);
    byId("chat").addEventListener("keydown", (event) => event.key === "Escape" && onStop());
    this.#listenForFiles();
  }

  focus() {
    question.focus();
  }

  /** Takes back a draft that got no answer, ahead of whatever has been written since. */
  restore(draft, problem) {
    question.value = [draft.question, question.value].filter(Boolean).join("\n\n");
    this.#setAttachments([...draft.attachments, ...this.#attachments]);
    showProblems(problem ? [problem] : []);
  }

  async #send(onSend) {
    await this.#reading;
    const draft = { question: question.value.trim(), attachments: this.#attachments };
    if (this.#isBusy || !(draft.question || draft.attachments.length)) return;
    question.value = "";
    this.#setAttachments([]);
    showProblems([]);
    this.#setBusy(true);
    await onSend(draft).finally(() => this.#setBusy(false));
  }

  #setBusy(isBusy) {
    this.#isBusy = isBusy;
    const [shown, hidden] = isBusy ? [byId("stop"), byId("send")] : [byId("send"), byId("stop")];
    if (document.activeElement === hidden) this.focus();
    shown.hidden = false;
    hidden.hidden = true;
  }

  #listenForFiles() {
    const input = byId("files");
    byId("attach").addEventListener("click", () => input.click());
    input.addEventListener("change", () => {
      this.#add([...input.files]);
      input.value = ""; // so that the same file can be chosen again
    });
    const take = (event, files) => {
      if (!files.length) return;
      event.preventDefault();
      this.#add([...files]);
    };
    // An office program puts a picture of copied text beside the text.
    question.addEventListener("paste", (event) => {
      if (!event.clipboardData.types.includes("text/html") || !event.clipboardData.getData("text/plain")) {
        take(event, event.clipboardData.files);
      }
    });
    document.addEventListener("drop", (event) => take(event, event.dataTransfer.files));
    document.addEventListener("dragover", (event) => event.preventDefault());
  }

  /** Adds the files that can be read, in their order, and says what is wrong with the others. */
  #add(files) {
    this.#reading = this.#reading.then(async () => {
      const results = await Promise.allSettled(files.map(readFile));
      this.#setAttachments([...this.#attachments, ...results.flatMap(({ value }) => value ?? [])]);
      showProblems(results.flatMap(({ reason }) => reason?.message ?? []));
    });
  }

  #setAttachments(attachments) {
    this.#attachments = attachments;
    // `patch` keeps an element's first listeners, so they go by its place in the list.
    const editOf = (index) => ({
      remove: () => {
        this.#setAttachments(this.#attachments.toSpliced(index, 1));
        this.focus();
      },
      setEncoding: (encoding) => {
        this.#setAttachments(this.#attachments.with(index, inEncoding(this.#attachments[index], encoding)));
      },
    });
    patch(byId("attachments"), attachments.map((each, index) => attachmentView(each, editOf(index))));
  }
}

function showProblems(messages) {
  patch(byId("problems"), messages.map((message) => h("p", { class: "notice bad" }, message)));
}
