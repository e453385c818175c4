// Small helpers. A string always becomes a text node, so no prompt or reply can become markup.

// Control characters, line separators, and the marks that reorder or hide the text around them.
const UNSEEN = /([\p{Cc}\p{Zl}\p{Zp}\p{Bidi_Control}\u200b\ufeff])/u;
const ESCAPES = { "\n": "\\n", "\r": "\\r", "\t": "\\t" };
const BROKEN = /\ufffd+/g; // what a tokenizer writes for bytes that are not a whole character

function byId(id) {
  return document.getElementById(id);
}

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

function fill(parent, children) {
  parent.replaceChildren();
  for (const child of children) parent.append(child); // there may be too many for one call
  return parent;
}

function clamp(value, lowest, highest) {
  return Math.min(Math.max(value, lowest), highest);
}

// Scrolls the box alone. scrollIntoView would also scroll a page that has this one in an iframe.
function reveal(box, child, margin = 0) {
  if (!child) return;
  const { top, height } = child.getBoundingClientRect();
  revealSpan(box, top - box.getBoundingClientRect().top + box.scrollTop, height, margin);
}

function revealSpan(box, top, height, margin) {
  box.scrollTop = clamp(box.scrollTop, top + height + margin - box.clientHeight, top - margin);
}

function escapeOf(character) {
  const hex = character.codePointAt(0).toString(16).padStart(4, "0");
  return ESCAPES[character] ?? `\\u${hex}`;
}

// The text's pieces, with each unseen character spelt out.
function visible(text) {
  // Splitting at a group puts the matches at the odd places.
  return text.split(UNSEEN).map((piece, place) => {
    return place % 2 ? element("span", "escape", escapeOf(piece)) : piece;
  });
}

// A user's text. It has its own direction, so right-to-left text moves nothing around it.
function quoted(text, className = "") {
  return fill(element("bdi", className), visible(text));
}

// A character may be split between tokens. A part of one is drawn as three raised dots.
function mended(text) {
  return text.replaceAll(BROKEN, "⋯");
}

// A token's text, as it reads at that position of that request, if it stands there.
function tokenText(run, token, request, position) {
  const isThere = request?.token_ids[position] === token;
  const inPlace = isThere ? request.split_texts[position] : undefined;
  return inPlace ?? run.token_texts[token] ?? "?";
}

function tokenChip(text, className = "") {
  return quoted(mended(text), `token ${className}`);
}

function counted(number, noun) {
  return `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
}
