// Saves a section as it is on the screen, with the chosen target, in plain SVG shapes and text.
const pictureOf = async (section) => {
  const namespace = "http://www.w3.org/2000/svg";
  const root = document.createElementNS(namespace, "svg");
  section.querySelectorAll(".scroll").forEach((area) => (area.scrollLeft = 0));
  const frame = section.getBoundingClientRect();
  let right = frame.width;

  const add = (tag, attributes) => {
    const element = root.appendChild(document.createElementNS(namespace, tag));
    Object.entries(attributes).forEach(([name, value]) => element.setAttribute(name, value));
    return element;
  };
  const place = ({ left, top, width, height }) => {
    right = Math.max(right, left + width - frame.left);
    return { x: left - frame.left, y: top - frame.top, width, height };
  };
  const paint = (name, css) => {
    const [r, g, b, alpha = 1] = css.match(/[\d.]+/g);
    return { [name]: `rgb(${r},${g},${b})`, [`${name}-opacity`]: alpha };
  };

  const words = (node) => {
    const style = getComputedStyle(node.parentElement);
    const range = new Range();
    const write = (start, text) => {
      range.setStart(node, start);
      range.setEnd(node, start + text.length);
      const boxes = [...range.getClientRects()].filter((box) => box.width);
      if (boxes.length > 1 && [...text].length > 1) {
        return [...text.matchAll(/./gu)].forEach((one) => write(start + one.index, one[0]));
      }
      if (!boxes.length) return;
      const { x, y, width, height } = place(boxes[0]);
      add("text", {
        x,
        y: y + 0.8 * height,
        textLength: width,
        lengthAdjust: "spacingAndGlyphs",
        "font-size": style.fontSize,
        "font-weight": style.fontWeight,
        "font-style": style.fontStyle,
        "text-decoration": style.textDecorationLine,
        ...paint("fill", style.color),
      }).textContent = text.replace(/[\p{Cc}\p{Cs}]/gu, "�");
    };
    for (const word of node.data.matchAll(/\S+/g)) write(word.index, word[0]);
  };

  const nest = (svg, source) => {
    const copy = root.appendChild(svg);
    const box = place(source.getBoundingClientRect());
    Object.entries(box).forEach(([name, value]) => copy.setAttribute(name, value));
    copy.setAttribute("overflow", "visible");
  };
  const drawing = (svg) => {
    const copy = svg.cloneNode(true);
    const paths = svg.querySelectorAll("path");
    copy.querySelectorAll("path[style]").forEach((path, i) => {
      const { stroke, strokeWidth } = getComputedStyle(paths[i]);
      const look = { ...paint("stroke", stroke), "stroke-width": strokeWidth, fill: "none" };
      path.removeAttribute("style");
      Object.entries(look).forEach(([name, value]) => path.setAttribute(name, value));
    });
    nest(copy, svg);
  };
  const chart = async (element) => {
    const { width, height } = element._fullLayout;
    const text = await Plotly.toImage(element, { format: "svg", width, height, imageDataOnly: true });
    nest(new DOMParser().parseFromString(text, "image/svg+xml").documentElement, element);
  };

  const walk = async (node) => {
    if (node.nodeType === Node.TEXT_NODE) return words(node);
    if (!node.matches || node.matches(".controls, script")) return;
    if (node.matches(".js-plotly-plot")) return chart(node);
    if (node.matches("svg")) return drawing(node);
    const style = getComputedStyle(node);
    for (const box of [...node.getClientRects()].map(place)) {
      const ground = paint("fill", style.backgroundColor);
      if (ground["fill-opacity"] > 0) add("rect", { ...box, ...ground });
      if (parseFloat(style.borderBottomWidth)) {
        const line = { ...box, y: box.y + box.height - 1, height: 1 };
        add("rect", { ...line, ...paint("fill", style.borderBottomColor) });
      }
    }
    for (const child of node.childNodes) await walk(child);
  };

  const ground = add("rect", { x: -12, y: -12, fill: "white" });
  await walk(section);
  const size = { width: Math.ceil(right) + 24, height: Math.ceil(frame.height) + 24 };
  for (const [name, value] of Object.entries(size)) {
    [root, ground].forEach((element) => element.setAttribute(name, value));
  }
  root.setAttribute("viewBox", `-12 -12 ${size.width} ${size.height}`);
  root.setAttribute("font-family", "Helvetica, Arial, sans-serif");
  return new XMLSerializer().serializeToString(root);
};

for (const button of document.querySelectorAll(".save")) {
  button.addEventListener("click", async () => {
    const section = button.closest("section");
    const facts = section.querySelectorAll(".facts [hidden]");
    facts.forEach((fact) => (fact.hidden = false));
    const picture = new Blob([await pictureOf(section)], { type: "image/svg+xml" });
    facts.forEach((fact) => (fact.hidden = true));
    const link = Object.assign(document.createElement("a"), { download: "mechattr.svg" });
    link.href = URL.createObjectURL(picture);
    link.click();
  });
}
