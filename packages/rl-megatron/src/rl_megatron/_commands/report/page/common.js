// What the other scripts share. They are joined into one, in the order that document.py gives.
"use strict";

const byId = (id) => document.getElementById(id);

/**
 * Make an element, such as element("td.number", "3"). A string among its children becomes a text
 * node. All data reaches the page this way, so none of it is ever read as HTML.
 */
function element(description, ...children) {
  const [tag, ...classes] = description.split(".");
  const made = document.createElement(tag);
  made.classList.add(...classes);
  made.append(...children.flat().filter((child) => child !== null && child !== undefined));
  return made;
}

/** Put off some work until this element comes into view, so that the page opens sooner. */
function whenInView(target, work) {
  const observer = new IntersectionObserver((entries) => {
    if (!entries.some((entry) => entry.isIntersecting)) return;
    observer.disconnect();
    work();
  });
  observer.observe(target);
}

const unpacked = new Map();
const pictures = new Map(); // from a digest to a WebP file in base64

/** The records that packing.py stored under this name, and its note on how they were chosen. */
function loadData(name) {
  if (!unpacked.has(name)) unpacked.set(name, unpack(byId(`data-${name}`)));
  return unpacked.get(name);
}

async function unpack(holder) {
  const binary = atob(holder.textContent);
  const bytes = new Uint8Array(binary.length);
  for (let at = 0; at < binary.length; at++) bytes[at] = binary.charCodeAt(at);
  const stream = new Response(bytes).body.pipeThrough(new DecompressionStream("deflate-raw"));
  const lines = (await new Response(stream).text()).split("\n").filter(Boolean);
  const records = lines.map((line) => JSON.parse(line));
  for (const record of records) {
    for (const [digest, file] of Object.entries(record.images ?? {})) pictures.set(digest, file);
  }
  return { records, note: holder.dataset.note };
}

/** Four digits at most, or nothing for a number that is missing. */
function formatted(number) {
  if (number === null || number === undefined) return "";
  return String(Number.isInteger(number) ? number : Number(number.toPrecision(4)));
}

function counted(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

function signed(number) {
  return (number > 0 ? "+" : "") + formatted(number);
}

/** One of the theme's colours, such as "line". */
function themed(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
}

/** The colour of the run or the source with this number. `kind` is "run" or "source". */
function colourOf(kind, number) {
  const colours = themed(`${kind}-colours`).split(/\s+/);
  return colours[number % colours.length];
}

function swatch(colour) {
  const dot = element("span.swatch");
  dot.style.background = colour;
  return dot;
}

/** Fill a menu from [value, text] pairs, and keep its choice if it is still there. */
function setOptions(select, options) {
  const before = select.value;
  select.replaceChildren(...options.map(([value, text]) => new Option(text, value)));
  if (options.some(([value]) => String(value) === before)) select.value = before;
}

function offerRuns(select, runs) {
  setOptions(select, runs.map((run, number) => [number, run.name]));
  select.parentElement.hidden = runs.length < 2;
}

/** A pattern that finds what was typed, letter for letter and in either case; or null. */
function searchPattern(typed) {
  return typed ? new RegExp(`(${typed.replace(/[.*+?^${}()|[\]\\]/g, "\\$&")})`, "i") : null;
}
