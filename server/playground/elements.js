// Building the page. Text from a user or a model only ever becomes text nodes, never HTML.
"use strict";

const $ = (id) => document.getElementById(id);

function fill(parent, children) {
  parent.replaceChildren();
  for (const child of children) parent.append(child); // too many to be one call's arguments
  return parent;
}

function element(tag, properties = {}, children = []) {
  return Object.assign(fill(document.createElement(tag), children), properties);
}

const note = (text) => element("p", { className: "note", textContent: text });

// The five highest of `values`. They get bars if they are `shares` of one.
function ranking(values, labels, { shares }) {
  const best = Array.from(values.keys()).sort((a, b) => values[b] - values[a]).slice(0, 5);
  return best.map((index) => element("div", { className: "score" }, [
    element("span", {}, [labels?.[index] ?? `index ${index}`]),
    element("span", {}, [shares ? `${(100 * values[index]).toFixed(1)}%` : values[index].toPrecision(4)]),
    ...(shares ? [element("progress", { value: values[index] })] : []),
  ]));
}

function firstValues(values) {
  const shown = Array.from(values.slice(0, 8), (value) => value.toPrecision(4)).join(", ");
  return element("p", { className: "plain" }, [values.length > 8 ? `${shown}, …` : shown]);
}

function complain(message) {
  $("problem").textContent = message;
  $("problem").hidden = !message;
}
