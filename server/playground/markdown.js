// The Markdown that chat models write, as DOM nodes. HTML in it stays text, and an image becomes a
// link, so a reply can neither run nor load anything. A reply may be cut anywhere, as it streams.

const DEEPEST = 16;
const FENCE = /^([ \t]*)(`{3,}(?!.*`)|~{3,})/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^([ \t]*)(?:[-*+]|(\d{1,9})[.)])(?: |$)/;
const ALIGNMENT = /^(:?)-+(:?)$/;

// Spans are bounded, or each mark that is never closed would search the rest of a long paragraph.
const INLINE = new RegExp([
  /\\(?<escaped>[!-/:-@[-`{-~])/,
  /(?<!`)(?<ticks>`+)(?!`)(?<code>.{1,2000}?)(?<!`)\k<ticks>(?!`)/,
  /!?\[(?<label>[^[\]]{0,500})\]\((?<target>(?:[^\s()]|\([^\s()]{0,200}\)){1,2000})(?: "[^"]{0,200}")?\)/,
  /<(?<bracketed>https?:\/\/[^\s<>]{1,2000})>/,
  /(?<url>\bhttps?:\/\/[^\s<>()]{0,2000}[^\s<>().,;:!?'"*_])/,
  /\*\*\*(?=[^\s*])(?<both>[^*]{1,2000})(?<=\S)\*\*\*/,
  /\*\*(?=\S)(?<strong>.{1,2000}?)(?<=\S)\*\*(?!\*)/,
  /(?<![\p{L}\p{N}_])__(?=\S)(?<underscoredStrong>.{1,2000}?)(?<=\S)__(?![\p{L}\p{N}_])/,
  /\*(?=[^\s*])(?<em>(?:[^*]|\*\*[^*]{1,200}\*\*){1,1000}?)(?<=\S)\*(?!\*)/,
  /(?<![\p{L}\p{N}_])_(?=[^\s_])(?<underscoredEm>.{1,1000}?)(?<=\S)_(?![\p{L}\p{N}_])/,
  /~~(?=\S)(?<struck>.{1,2000}?)(?<=\S)~~/,
  /(?<newline>\n)/,
].map((part) => part.source).join("|"), "gsu");

function markdown(text) {
  return blocks(text.split(/\r?\n/), 0);
}

function blocks(lines, depth) {
  if (depth > DEEPEST) return [element("p", {}, [lines.join("\n")])];
  const nodes = [];
  for (let at = 0; at < lines.length; ) {
    if (isBlank(lines[at])) {
      at++;
    } else {
      const [node, end] = (readerFor(lines, at) ?? readParagraph)(lines, at, depth);
      nodes.push(node);
      at = end;
    }
  }
  return nodes;
}

// A reader takes the block that starts at a line, and returns its node and the line after it.
function readerFor(lines, at) {
  const line = lines[at];
  if (FENCE.test(line)) return readCode;
  if (HEADING.test(line)) return readHeading;
  if (line.length < 200 && RULE.test(line)) return () => [element("hr"), at + 1];
  if (QUOTE.test(line)) return readQuote;
  if (ITEM.test(line)) return readList;
  const under = lines[at + 1] ?? "";
  if (line.includes("|") && under.includes("|") && cells(under).every((cell) => ALIGNMENT.test(cell))) return readTable;
  return null;
}

const isBlank = (line) => !/\S/.test(line);
const indentOf = (line) => line.search(/[^ \t]|$/);
const unindent = (line, most) => line.slice(Math.min(indentOf(line), most));

function runEnd(lines, from, continues) {
  let end = from;
  while (end < lines.length && continues(lines[end], end)) end++;
  return end;
}

function readParagraph(lines, at) {
  const end = runEnd(lines, at + 1, (line, index) => !isBlank(line) && !readerFor(lines, index));
  return [element("p", {}, inline(lines.slice(at, end).map((line) => line.trim()).join("\n"))), end];
}

function readCode(lines, at) {
  const [, indent, fence] = lines[at].match(FENCE);
  const closes = (line) => line.startsWith(fence) && /^(`+|~+)$/.test(line);
  const end = runEnd(lines, at + 1, (line) => !closes(line.trim()));
  const code = lines.slice(at + 1, end).map((line) => `${unindent(line, indent.length)}\n`).join("");
  return [element("pre", {}, [element("code", {}, [code])]), end + 1];
}

function readHeading(lines, at) {
  const [, marks, text] = lines[at].match(HEADING);
  return [element(`h${marks.length}`, {}, inline(text.trim())), at + 1];
}

function readQuote(lines, at, depth) {
  const end = runEnd(lines, at, (line) => QUOTE.test(line));
  const inner = lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  return [element("blockquote", {}, blocks(inner, depth + 1)), end];
}

function readList(lines, at, depth) {
  const number = lines[at].match(ITEM)[2];
  const list = element(number ? "ol" : "ul", Number(number ?? 1) === 1 ? {} : { start: number });
  for (let item; (item = lines[at]?.match(ITEM)) && !item[2] === !number; ) {
    const [marker, indent] = item;
    const isInside = (line) => indentOf(line) >= indent.length + 2 || line[indent.length] === "\t";
    const runsOn = (index) => !isBlank(lines[index - 1]) && !readerFor(lines, index);
    const end = runEnd(lines, at + 1, (line, index) => isBlank(line) || isInside(line) || runsOn(index));
    const rest = lines.slice(at + 1, end).map((line) => unindent(line, marker.length));
    list.append(element("li", {}, blocks([lines[at].slice(marker.length), ...rest], depth + 1)));
    at = end;
  }
  return [list, at];
}

function cells(line) {
  const inner = line.trim().replace(/^\||(?<!\\)\|$/g, "");
  return inner.split(/(?<!\\)\|/).map((cell) => cell.trim().replaceAll("\\|", "|"));
}

function readTable(lines, at) {
  const sides = cells(lines[at + 1]).map((cell) => {
    const [, left, right] = cell.match(ALIGNMENT);
    return left && right ? "center" : left ? "left" : right ? "right" : "";
  });
  const row = (tag) => (line) => element("tr", {}, cells(line).map((text, column) => {
    const cell = element(tag, {}, inline(text));
    if (sides[column]) cell.style.textAlign = sides[column];
    return cell;
  }));
  const end = runEnd(lines, at + 2, (line) => line.includes("|"));
  const body = element("tbody", {}, lines.slice(at + 2, end).map(row("td")));
  return [element("table", {}, [element("thead", {}, [row("th")(lines[at])]), body]), end];
}

function inline(text, depth = 0) {
  if (depth > DEEPEST) return [text];
  const nodes = [];
  let at = 0;
  for (const match of text.matchAll(INLINE)) {
    nodes.push(text.slice(at, match.index), span(match, depth + 1));
    at = match.index + match[0].length;
  }
  return [...nodes, text.slice(at)];
}

function span({ 0: whole, groups: found }, depth) {
  const wrap = (tag, text) => element(tag, {}, inline(text, depth));
  if (found.escaped) return found.escaped;
  if (found.newline) return element("br");
  if (found.code) return element("code", {}, [found.code.replace(/^ (.+) $/s, "$1")]);
  if (found.both) return element("em", {}, [wrap("strong", found.both)]);
  if (found.struck) return wrap("s", found.struck);
  if (found.strong ?? found.underscoredStrong) return wrap("strong", found.strong ?? found.underscoredStrong);
  if (found.em ?? found.underscoredEm) return wrap("em", found.em ?? found.underscoredEm);
  const href = found.target ?? found.bracketed ?? found.url;
  if (!/^(https?:\/\/|mailto:)/i.test(href)) return whole;
  const label = found.label && found.label !== href ? inline(found.label, depth) : [href];
  return element("a", { href, target: "_blank", rel: "noopener noreferrer" }, label);
}
