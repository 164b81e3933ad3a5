// Builds the page's elements. A string only ever becomes a text node or an attribute's value, never markup.

const SVG_TAGS = new Set(["svg", "path"]);

export const byId = (id) => document.getElementById(id);

/** element("td.number", {title: "..."}, "text", child). Children that are false or empty are left out. */
export function element(selector, ...parts) {
  const [tag, ...classes] = selector.split(".");
  const node = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  if (classes.length) node.setAttribute("class", classes.join(" "));
  for (const part of parts.flat().filter(Boolean)) {
    if (typeof part === "string" || part instanceof Node) node.append(part);
    else for (const [name, value] of Object.entries(part)) node.setAttribute(name, value);
  }
  return node;
}

/** `segments` are [class, amount] pairs, drawn against `whole`. Text nearby always has the same figures. */
export function bar(segments, whole) {
  const drawn = segments.filter(([, amount]) => amount > 0);
  return element("span.bar", { "aria-hidden": "true" }, drawn.map(([kind, amount]) => {
    const segment = element(`span.${kind}`);
    segment.style.width = `${(100 * Math.min(amount / whole, 1)).toFixed(2)}%`; // the CSP allows no style attribute
    return segment;
  }));
}

/** Replaces only what differs, so that selected text and the keyboard's focus survive a refresh. */
export function update(parent, ...children) {
  const wanted = element("div", ...children).childNodes;
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
  [...wanted].forEach((fresh, position) => {
    const old = parent.childNodes[position];
    if (!old) parent.append(fresh);
    else if (old instanceof Element && old.cloneNode().isEqualNode(fresh.cloneNode())) update(old, ...fresh.childNodes);
    else if (!old.isEqualNode(fresh)) old.replaceWith(fresh);
  });
}

/** A paragraph that is there only while it has something to say. */
export function say(node, text) {
  update(node, text);
  node.hidden = !text;
}

/** `columns` are [heading, cell of a row, class]. On a phone each row is a card, and each cell has its heading. */
export function listing(columns, rows) {
  const selector = (tag, kind) => (kind ? `${tag}.${kind}` : tag);
  const cells = (row) => columns.map(([heading, cell, kind], position) =>
    element(selector(position ? "td" : "th", kind), position ? { "data-label": heading } : { scope: "row" }, cell(row)));
  return element("table.listing",
    element("thead", element("tr", columns.map(([heading, , kind]) => element(selector(heading ? "th" : "td", kind), heading)))),
    element("tbody", rows.map((row) => element("tr", cells(row)))));
}

/** Terms and their meanings in small print, where a finger or a keyboard needs no hover to find them. */
export const glossary = (terms) => element("small.glossary",
  terms.map(([name, meaning]) => element("span", element("dfn", `${name}:`), ` ${meaning}. `)));
