// Prompts and episodes as conversations. records.py makes the records that these functions take.

const MOST_MARKS = 200; // in one text
const EXCERPT_LENGTH = 200;

/** The prompt that a group's episodes share, under its facts. */
function openingPanel(group, title, pattern) {
  const { source, data_source: dataSource, label, file, line } = group.about;
  const facts = [
    source && fact("source", source),
    dataSource && dataSource !== source ? fact("data_source", dataSource) : null,
    label && fact("label", label),
    file && fact("from", `${file.split("/").at(-1)}:${line}`),
  ];
  const head = element("div.facts", element("b", title), facts);
  return element("div.panel.opening", head, messageList(group.opening, pattern));
}

/** An episode under its scores. The bar of an advantage is full at `largestAdvantage`. */
function answerView(episode, pattern, largestAdvantage = 0) {
  const { title, reward, advantage, tokens } = episode;
  const scores = [
    title && element("b", title),
    reward === undefined ? null : fact("reward", formatted(reward)),
    advantage === undefined ? null : fact("advantage", signed(advantage), toneOf(advantage)),
    tokens === undefined ? null : fact("tokens", formatted(tokens)),
  ];
  const facts = Object.entries(episode.facts).map(([name, value]) => fact(name, value));
  if (episode.truncated) facts.unshift(element("b.bad", "cut off"));
  return element(
    "div.answer",
    element("div.facts", scores),
    largestAdvantage ? advantageBar(advantage ?? 0, largestAdvantage) : null,
    messageList(episode.messages, pattern),
    facts.length ? element("div.facts", facts) : null,
  );
}

function cardGrid(cards) {
  return element(cards.length <= 3 ? "div.cards.few" : "div.cards", cards);
}

function fact(name, value, tone = "") {
  return element("span", `${name} `, element(`b${tone}`, value));
}

/** The class, with its dot, that colours a number by its sign. */
function toneOf(number) {
  if (!number) return "";
  return number > 0 ? ".good" : ".bad";
}

function advantageBar(advantage, largest) {
  const bar = element(`div${toneOf(advantage)}`);
  bar.style.width = `${(50 * Math.abs(advantage)) / largest}%`;
  return element("div.advantage", bar);
}

function messageList(messages, pattern) {
  return element("div.messages", messages.map((message) => messageView(message, pattern)));
}

function messageView({ role, name, parts }, pattern) {
  const style = ["assistant", "tool"].includes(role) ? `.${role}` : "";
  const views = parts.map(([kind, text]) => partView(kind, text, pattern));
  return element(
    `div.message${style}`,
    element("div.role", name ? `${role} · ${name}` : role),
    views.length ? views : element("div.faint", "(empty)"),
  );
}

function partView(kind, text, pattern) {
  if (kind === "image") return pictureView(text);
  const body = element("div.text", marked(text.replace(/^\n+|\n+$/g, ""), pattern));
  body.dir = "auto";
  if (kind === "call") return element("div.call", element("div.role", "tool call"), body);
  if (kind !== "reasoning") return body;
  const folded = element("details.reasoning", element("summary", "reasoning"), body);
  folded.open = true;
  return folded;
}

function pictureView(digest) {
  if (!pictures.has(digest)) return element("div.faint", "(an image that is not in this report)");
  const picture = element("img.picture");
  picture.src = `data:image/webp;base64,${pictures.get(digest)}`;
  picture.alt = `image ${digest}`;
  return picture;
}

/** The text in pieces, with what the search found marked. */
function marked(text, pattern) {
  if (!pattern) return [text];
  const pieces = text.split(pattern); // the pattern has one group, so every second piece is a match
  const start = pieces.slice(0, 2 * MOST_MARKS);
  const rest = pieces.slice(2 * MOST_MARKS).join("");
  return [...start.map((piece, at) => (at % 2 ? element("mark", piece) : piece)), rest];
}

function mentions(messages, pattern) {
  const matches = ([kind, text]) => kind !== "image" && pattern.test(text);
  return messages.some((message) => message.parts.some(matches));
}

function promptMentions(group, pattern) {
  return mentions(group.opening, pattern) || pattern.test(group.about.label ?? "");
}

function episodeMentions(episode, pattern) {
  const facts = Object.values(episode.facts);
  return mentions(episode.messages, pattern) || facts.some((value) => pattern.test(value));
}

/** The start of the last part of the last message, for a row of a list. */
function excerpt(messages) {
  const text = messages.at(-1)?.parts.findLast(([kind]) => kind !== "image")?.[1] ?? "";
  return text.trim().slice(0, EXCERPT_LENGTH).replace(/\s+/g, " ");
}
