// Text from users and models only ever enters the page as text nodes.
const byId = (id) => document.getElementById(id);
const [source, target, text, backdrop, translation] =
  ["source", "target", "text", "backdrop", "translation"].map(byId);
const TYPING_PAUSE_MS = 200, RETRY_MS = 1000, ALTERNATIVES = 3;

const glossaries = new Map(); // For each pair of languages.
let languages = [], links = [], timer, pending;

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function glossary() {
  const pair = `${source.value} ${target.value}`;
  if (!glossaries.has(pair)) glossaries.set(pair, new Map());
  return glossaries.get(pair);
}

function sharedFields() {
  return {
    source: source.value,
    target: target.value,
    api_key: byId("key").value,
    glossary: JSON.stringify(Object.fromEntries(glossary())),
  };
}

async function call(path, options) {
  const response = await fetch(path, options);
  const answer = await response.json();
  if (response.status === 403) byId("key-field").hidden = false;
  if (!response.ok) throw Object.assign(new Error(answer.error), { status: response.status });
  return answer;
}

function showError(error) {
  byId("error").hidden = !error;
  byId("error").textContent = error ? (error.status ? error.message : "The server cannot be reached.") : "";
}

// Translating

function translateSoon(delay = TYPING_PAUSE_MS) {
  pending?.abort();
  clearTimeout(timer);
  links = [];
  showText(backdrop, `${text.value}\n`);
  translation.ariaBusy = "true";
  timer = setTimeout(translate, delay);
}

async function translate() {
  const { signal } = (pending = new AbortController());
  const asked = { q: text.value, alternatives: ALTERNATIVES, alignment: true, warnings: true };
  const body = JSON.stringify({ ...sharedFields(), ...asked });
  try {
    const headers = { "Content-Type": "application/json" };
    showAnswer(await call("translate", { method: "POST", headers, body, signal }));
    showError();
  } catch (error) {
    if (signal.aborted) return;
    showAnswer({ translatedText: "", alignment: [], warnings: [], alternatives: [] });
    showError(error);
    if ([429, 503].includes(error.status)) timer = setTimeout(translate, RETRY_MS);
  }
}

function showAnswer({ translatedText, alignment, warnings, alternatives }) {
  const sources = showText(backdrop, `${text.value}\n`, alignment.map(([span]) => span));
  const flagged = warnings.map((warning) => warning.target);
  const targets = showText(translation, translatedText, alignment.map(([, span]) => span), flagged);
  links = alignment.map(([from, to]) => [sources.get(from[0]), targets.get(to[0])]);
  translation.ariaBusy = "false";
  const characters = [...translatedText];
  showList("flags", warnings.map(({ message, target: span }) =>
    element("li", {}, element("strong", {}, `${message[0].toUpperCase()}${message.slice(1)}: `),
      inTarget("bdi", characters.slice(...span).join("")))));
  showList("alternatives", alternatives.map((alternative) => inTarget("li", alternative)));
}

const inTarget = (tag, content) => element(tag, { dir: "auto", lang: target.value }, content);

function showList(id, items) {
  byId(id).hidden = !items.length;
  byId(id).querySelector("ul").replaceChildren(...items);
}

// Returns each word's element by where it starts. The server counts code points, as spreading does.
function showText(pane, content, words = [], flagged = []) {
  const characters = [...content], starts = new Set(words.map(([start]) => start));
  const cuts = [...new Set([0, characters.length, ...words.flat(), ...flagged.flat()])];
  const parts = new Map(), fragment = new DocumentFragment();
  cuts.sort((a, b) => a - b).slice(0, -1).forEach((start, index) => {
    const part = element("span", {}, characters.slice(start, cuts[index + 1]).join(""));
    part.classList.toggle("word", starts.has(start));
    part.classList.toggle("flagged", flagged.some(([a, b]) => a <= start && start < b));
    parts.set(start, fragment.appendChild(part));
  });
  pane.replaceChildren(fragment);
  return parts;
}

// Counterparts

let pointed;

function point(word) {
  pointed = word;
  document.querySelectorAll(".linked").forEach((part) => part.classList.remove("linked"));
  links.filter((link) => word && link.includes(word)).flat()
    .forEach((part) => part?.classList.add("linked"));
}

for (const pane of [text, translation]) {
  for (const type of ["pointermove", "pointerdown"]) {
    pane.addEventListener(type, ({ x, y }) =>
      point(document.elementsFromPoint(x, y).find((part) => part.matches(".word"))));
  }
  pane.addEventListener("pointerleave", ({ pointerType }) => pointerType === "mouse" && point());
  pane.addEventListener("blur", () => point());
}

translation.addEventListener("keydown", (event) => {
  const step = { ArrowRight: 1, ArrowLeft: -1 }[event.key];
  if (!step || event.shiftKey) return;
  event.preventDefault();
  const words = [...translation.querySelectorAll(".word")], place = words.indexOf(pointed);
  const forwards = translation.matches(":dir(rtl)") ? -step : step;
  point(words.at(place < 0 ? 0 : (place + forwards) % words.length));
});

// Languages

function offer(select, codes, preferred) {
  const named = languages.filter(({ code }) => codes.includes(code))
    .sort((a, b) => a.name.localeCompare(b.name));
  select.replaceChildren(...named.map(({ code, name }) => new Option(name, code)));
  if (codes.includes(preferred)) select.value = preferred;
}

const targetsOf = (code) => languages.find((language) => language.code === code).targets;

function choose(from, to) {
  offer(source, languages.filter(({ targets }) => targets.length).map(({ code }) => code), from);
  offer(target, targetsOf(source.value), to);
  byId("swap").disabled = !targetsOf(target.value).includes(source.value);
  // Browsers choose between Chinese and Japanese forms of a character by the language.
  text.lang = backdrop.lang = source.value;
  translation.lang = target.value;
  showGlossary();
}

for (const select of [source, target]) {
  select.addEventListener("change", () => choose(source.value, target.value));
}

byId("swap").addEventListener("click", () => {
  text.value = translation.textContent || text.value;
  choose(target.value, source.value);
});

// The glossary

function showGlossary() {
  byId("terms").replaceChildren(...[...glossary()].map(([term, wanted]) => {
    const remove = element("button", { ariaLabel: `Remove ${term}` }, "Remove");
    remove.addEventListener("click", () => {
      glossary().delete(term);
      showGlossary();
      byId("term").focus();
    });
    const pair = element("span", {}, element("bdi", { lang: source.value }, term), " → ", inTarget("bdi", wanted));
    return element("li", {}, pair, remove);
  }));
  translateSoon(0);
}

byId("new-term").addEventListener("submit", (event) => {
  event.preventDefault();
  glossary().set(byId("term").value.trim(), byId("term-translation").value.trim());
  event.target.reset();
  byId("term").focus();
  showGlossary();
});

// Files

async function translateFile(file) {
  const status = byId("file-status"), body = new FormData();
  Object.entries({ ...sharedFields(), file }).forEach(([name, value]) => body.append(name, value));
  status.textContent = `Translating ${file.name}…`;
  try {
    const { translatedFileUrl } = await call("translate_file", { method: "POST", body });
    // Behind a proxy, the server does not know the address that the browser uses.
    const href = translatedFileUrl.slice(translatedFileUrl.indexOf("download_file/"));
    status.replaceChildren(element("a", { href }, `Download the translation of ${file.name}`));
  } catch (error) {
    status.textContent = error.status ? error.message : "The file could not be sent. It may be too large.";
  }
}

byId("file").addEventListener("change", ({ target: input }) => {
  if (input.files.length) translateFile(input.files[0]);
  input.value = "";
});

for (const type of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.toggle("dragging", type === "dragover");
    if (type === "drop") translateFile(event.dataTransfer.files[0]);
  });
}

text.addEventListener("input", () => translateSoon());
byId("key").addEventListener("change", () => translateSoon(0));

try {
  languages = await call("languages");
  choose("en");
} catch (error) {
  showError(error);
}
