// Saves a section's drawing as it is on the screen, without its caption, in SVG shapes and text.
const LEFT_OUT = "section > :first-child, .finding, .warning, .facts, .note, .aside, .controls, script";
const pictureOf = async (section) => {
  const namespace = "http://www.w3.org/2000/svg";
  const root = document.createElementNS(namespace, "svg");
  section.querySelectorAll(".scroll").forEach((area) => (area.scrollLeft = 0));
  section.querySelectorAll(".inspected").forEach((one) => one.classList.remove("inspected"));
  const frame = section.getBoundingClientRect();
  const bounds = { left: Infinity, top: Infinity, right: 0, bottom: 0 };

  const add = (tag, attributes) => {
    const element = root.appendChild(document.createElementNS(namespace, tag));
    Object.entries(attributes).forEach(([name, value]) => element.setAttribute(name, value));
    return element;
  };
  const place = ({ left, top, width, height }) => {
    return { x: left - frame.left, y: top - frame.top, width, height };
  };
  const include = (box) => {
    bounds.left = Math.min(bounds.left, box.x);
    bounds.top = Math.min(bounds.top, box.y);
    bounds.right = Math.max(bounds.right, box.x + box.width);
    bounds.bottom = Math.max(bounds.bottom, box.y + box.height);
    return box;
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
      const { x, y, height } = include(place(boxes[0]));
      add("text", {
        x,
        y: y + 0.8 * height,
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
    const box = include(place(source.getBoundingClientRect()));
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
    copy.querySelectorAll(".pruned").forEach((shape) => shape.remove());
    nest(copy, svg);
  };
  const chart = async (element) => {
    const { width, height } = element._fullLayout;
    const bare = { data: element.data, layout: { ...element.layout, title: { text: "" } } };
    const text = await Plotly.toImage(bare, { format: "svg", width, height, imageDataOnly: true });
    nest(new DOMParser().parseFromString(text, "image/svg+xml").documentElement, element);
  };

  const walk = async (node) => {
    if (node.nodeType === Node.TEXT_NODE) return words(node);
    if (!node.matches || node.matches(LEFT_OUT)) return;
    if (node.matches(".js-plotly-plot")) return chart(node);
    if (node.matches("svg")) return drawing(node);
    const style = getComputedStyle(node);
    for (const box of [...node.getClientRects()].map(place)) {
      const ground = paint("fill", style.backgroundColor);
      if (ground["fill-opacity"] > 0) add("rect", { ...include(box), ...ground });
      if (parseFloat(style.borderBottomWidth)) {
        const line = { ...box, y: box.y + box.height - 1, height: 1 };
        add("rect", { ...line, ...paint("fill", style.borderBottomColor) });
      }
    }
    for (const child of node.childNodes) await walk(child);
  };

  const ground = add("rect", { fill: "white" });
  await walk(section);
  const [x, y] = [Math.floor(bounds.left) - 6, Math.floor(bounds.top) - 6];
  const [width, height] = [Math.ceil(bounds.right) + 6 - x, Math.ceil(bounds.bottom) + 6 - y];
  Object.entries({ x, y, width, height }).forEach((entry) => ground.setAttribute(...entry));
  const look = { viewBox: `${x} ${y} ${width} ${height}`, "font-family": getComputedStyle(section).fontFamily };
  Object.entries({ width, height, ...look }).forEach((entry) => root.setAttribute(...entry));
  return new XMLSerializer().serializeToString(root);
};

for (const button of document.querySelectorAll(".save")) {
  button.addEventListener("click", async () => {
    const section = button.closest("section");
    section.classList.add("saving"); // Headings that stick to the window go back to their place.
    const picture = new Blob([await pictureOf(section)], { type: "image/svg+xml" });
    section.classList.remove("saving");
    const words = section.firstElementChild.textContent.toLowerCase().match(/[\p{L}\p{N}]+/gu);
    const download = `${words.slice(0, 14).join("-").slice(0, 100)}.svg`;
    const link = Object.assign(document.createElement("a"), { download });
    link.href = URL.createObjectURL(picture);
    link.click();
  });
}
