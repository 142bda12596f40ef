// Draws what scene.py describes: a network's maps, its weights and its output. It computes nothing.
"use strict";

const SIDE = 1000;
const INK = "#1f2933", BLUE = "#0072b2", ORANGE = "#e08a00";
// Corners and their first angle, for matplotlib's markers. Any other is a circle.
const POLYGONS = { s: [4, 45], "^": [3, -90], D: [4, 0], v: [3, 90], P: [5, -90], X: [6, 0] };

function element(tag, className = "", ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

function decoded(text) {
  const binary = atob(text), bytes = new Uint8Array(binary.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = binary.charCodeAt(i);
  return bytes;
}

/** A cleared context whose coordinates run from 0 to SIDE, and how many make one CSS pixel. */
function contextOf(canvas, pixels = canvas.clientWidth) {
  const size = Math.round(pixels * Math.min(devicePixelRatio, 2));
  if (canvas.width !== size || canvas.height !== size) canvas.width = canvas.height = size;
  const context = canvas.getContext("2d");
  context.setTransform(size / SIDE, 0, 0, size / SIDE, 0, 0);
  context.clearRect(0, 0, SIDE, SIDE);
  return [context, SIDE / pixels];
}

const scratch = document.createElement("canvas");

function paint(canvas, picture, palette, lineWidth, pixels) {
  const [context, pixel] = contextOf(canvas, pixels);
  if (picture.pixels) {
    const places = decoded(picture.pixels), size = Math.sqrt(places.length);
    const image = new ImageData(size, size);
    for (let i = 0; i < places.length; i++) {
      for (let c = 0; c < 3; c++) image.data[4 * i + c] = palette[3 * places[i] + c];
      image.data[4 * i + 3] = 255;
    }
    if (scratch.width !== size) scratch.width = scratch.height = size;
    scratch.getContext("2d").putImageData(image, 0, 0);
    context.drawImage(scratch, 0.5, 0.5, size - 1, size - 1, 0, 0, SIDE, SIDE);
  }
  context.lineJoin = "round";
  context.lineWidth = pixel * (picture.pixels ? lineWidth : 2 * lineWidth);
  for (const [path, colour] of picture.lines) {
    context.strokeStyle = colour;
    context.stroke(new Path2D(path));
  }
  return [context, pixel];
}

function mark(context, x, y, radius, marker, fill, stroke, width) {
  context.beginPath();
  if (POLYGONS[marker]) {
    const [corners, first] = POLYGONS[marker], reach = radius * (corners === 3 ? 1.35 : 1.2);
    for (let i = 0; i < corners; i++) {
      const angle = ((first + (360 * i) / corners) * Math.PI) / 180;
      context.lineTo(x + reach * Math.cos(angle), y + reach * Math.sin(angle));
    }
    context.closePath();
  } else context.arc(x, y, radius, 0, 2 * Math.PI);
  Object.assign(context, { fillStyle: fill, strokeStyle: stroke, lineWidth: width });
  context.fill();
  context.stroke();
}

function keyed(text, marker, fill, stroke = fill) {
  const canvas = element("canvas");
  mark(contextOf(canvas, 14)[0], 500, 500, 300, marker, fill, stroke, 110);
  return element("span", "", canvas, text);
}

class Scene {
  /** `on.weight(layer, source, unit, value, event)` gets a source of null for a bias; `on.row(row)`. */
  constructor(root, layout, on = {}) {
    Object.assign(this, { layout, on, frame: null, enlarged: null });
    this.mapPalette = decoded(layout.mapPalette);
    this.outputPalette = decoded(layout.outputPalette);
    this.loupe = element("div", "loupe", element("canvas"), element("div"));
    this.loupe.hidden = true;
    root.replaceChildren(this.outputFigure(), this.networkFigure(), this.loupe);
    root.classList.add("scene");
    this.observer = new ResizeObserver(() => this.arrange());
    this.observer.observe(this.tiers.parentElement);
    this.observer.observe(this.canvas);
  }

  close() {
    this.observer.disconnect();
  }

  outputFigure() {
    const { title, axes, outputNote } = this.layout;
    this.canvas = element("canvas");
    Object.assign(this.canvas, { role: "img", ariaLabel: `${title} over ${axes[0].name} and ${axes[1].name}` });
    this.dots = element("canvas");
    const plot = element("div", "plot", this.canvas);
    ["across", "up"].forEach((way, i) => {
      plot.append(element("span", `${way} name`, axes[i].name));
      for (const [share, text] of axes[i].ticks) {
        plot.appendChild(element("span", way, text)).style[i ? "bottom" : "left"] = `${100 * share}%`;
      }
    });
    if (this.on.row) {
      this.canvas.onmousemove = (event) => (this.canvas.style.cursor = this.dotAt(event) ? "pointer" : "");
      this.canvas.onclick = (event) => this.dotAt(event) && this.on.row(this.dotAt(event)[0]);
    }
    const parts = [element("h3", "", title), this.legend(), plot, element("figcaption", "", outputNote)];
    return element("figure", "output", ...parts);
  }

  legend() {
    const { target, classes, range, dots } = this.layout;
    const legend = element("div", "legend", element("span", "", `${target}:`));
    for (const [label, colour, marker] of classes.slice(0, 30)) legend.append(keyed(label, marker, colour));
    if (classes.length > 30) legend.append(`and ${classes.length - 30} more`);
    if (range) {
      const ramp = Object.assign(element("canvas", "ramp"), { width: 256, height: 1 });
      const image = new ImageData(256, 1);
      image.data.forEach((_, i) => (image.data[i] = i % 4 === 3 ? 255 : this.outputPalette[i - (i >> 2)]));
      ramp.getContext("2d").putImageData(image, 0, 0);
      legend.append(element("span", "", range[0], ramp, range[1]));
    }
    if (dots.some((dot) => dot[5])) {
      legend.append(keyed("training", "o", "#616e7c"), range ? keyed("held out", "s", "#616e7c") : keyed("held out", "o", "white", "#616e7c"));
    }
    legend.hidden = legend.children.length === 1;
    return legend;
  }

  dotAt(event) {
    const box = this.canvas.getBoundingClientRect(), pixel = SIDE / box.width;
    const x = (event.clientX - box.left) * pixel, y = (event.clientY - box.top) * pixel;
    const distance = (dot) => Math.hypot(dot[1] - x, dot[2] - y);
    const near = this.layout.dots.filter((dot) => distance(dot) < 14 * pixel);
    return near.sort((a, b) => distance(a) - distance(b))[0];
  }

  networkFigure() {
    const { tiers, mapsNote } = this.layout;
    this.svg = document.createElementNS("http://www.w3.org/2000/svg", "svg");
    this.tiers = element("div", "tiers", this.svg);
    this.cells = tiers.map((tier, t) => {
      const cells = tier.names.map((name, i) => this.cell(t, i, name));
      const more = tier.more ? [`+ ${tier.more} more`] : [];
      const header = element("header", "", element("b", "", tier.title), tier.detail);
      this.tiers.append(element("div", "tier", header, element("div", "cells", ...cells, ...more)));
      return cells;
    });
    const note = `${mapsNote} Blue weights are positive and orange ones negative; thicker is larger.`;
    return element("figure", "network", element("div", "scroller", this.tiers), element("figcaption", "", note));
  }

  cell(t, i, name) {
    const { tiers } = this.layout, tier = tiers[t];
    let cell = element("button", "cell end", name);
    if (t < tiers.length - 1) {
      cell = element("button", "cell", element("canvas"), element("em"), element("small", "", name));
      cell.onpointerenter = cell.onfocus = () => this.enlarge([t, i]);
      cell.onpointerleave = cell.onblur = () => this.enlarge(null);
    }
    cell.ariaLabel = tier.depth && t < tiers.length - 1 ? `${tier.title}, neuron ${name}` : name;
    cell.onclick = (event) => {
      const biases = this.frame.biases[t];
      if (!(biases && this.on.weight)) return this.enlarge(t < tiers.length - 1 ? [t, i] : null);
      this.enlarge(null);
      this.on.weight(tier.depth - 1, null, tier.units[i], biases[i], event);
    };
    return cell;
  }

  enlarge(place) {
    this.enlarged = place;
    this.loupe.hidden = !place || !this.frame;
    if (this.loupe.hidden) return;
    const [t, i] = place, box = this.cells[t][i].getBoundingClientRect(), bias = this.frame.biases[t];
    const left = box.right + 250 < innerWidth ? box.right + 8 : Math.max(box.left - 240, 4);
    this.loupe.style.left = `${left}px`;
    this.loupe.style.top = `${Math.max(Math.min(box.top - 90, innerHeight - 290), 4)}px`;
    paint(this.loupe.firstChild, this.frame.maps[t][i], this.mapPalette, 1.2, 220);
    const parts = [this.cells[t][i].ariaLabel, bias && `bias ${bias[i].toFixed(3)}`, this.frame.remarks[t][i]];
    this.loupe.lastChild.textContent = parts.filter(Boolean).join(" · ");
  }

  /** Lay the maps, the edges and the dots out for the present size. */
  arrange() {
    const { tiers, dots } = this.layout, most = Math.max(...tiers.slice(0, -1).map((tier) => tier.units.length));
    const room = (this.tiers.parentElement.clientWidth - 80) / (tiers.length - 1) - 24;
    this.side = Math.round(Math.max(Math.min(500 / most - 6, room, 76), 46));
    this.tiers.style.setProperty("--side", `${this.side}px`);
    const origin = this.tiers.getBoundingClientRect();
    const boxes = this.cells.map((cells) => cells.map((cell) => cell.getBoundingClientRect()));
    const path = (d, className) => {
      const made = this.svg.appendChild(document.createElementNS(this.svg.namespaceURI, "path"));
      made.setAttribute("d", d);
      made.setAttribute("class", className);
      return made;
    };
    this.svg.replaceChildren();
    this.edges = boxes.slice(1).map((rights, t) =>
      boxes[t].map((left, j) =>
        rights.map((right, k) => {
          const [x1, x2] = [left.right - origin.left, right.left - origin.left], middle = (x1 + x2) / 2;
          const [y1, y2] = [left, right].map((box) => box.top + box.height / 2 - origin.top);
          const d = `M${x1} ${y1}C${middle} ${y1} ${middle} ${y2} ${x2} ${y2}`, edge = path(d, "edge");
          if (this.on.weight) {
            path(d, "grip").onclick = (event) => {
              const weights = this.frame.weights[t], [from, to] = [tiers[t], tiers[t + 1]];
              if (weights) this.on.weight(from.depth, from.units[j], to.units[k], weights[j][k], event);
            };
          }
          return edge;
        }),
      ),
    );
    const [context, pixel] = contextOf(this.dots, this.canvas.clientWidth);
    this.radius = pixel * Math.min(Math.max(this.canvas.clientWidth / 6 / Math.sqrt(dots.length), 2.2), 6);
    for (const [, x, y, colour, marker, isHeldOut] of dots) {
      if (this.layout.range) mark(context, x, y, this.radius, isHeldOut ? "s" : "o", colour, isHeldOut ? INK : "white", 0.8 * pixel);
      else if (isHeldOut) mark(context, x, y, 0.9 * this.radius, marker, "white", colour, 1.4 * pixel);
      else mark(context, x, y, this.radius, marker, colour, "white", 0.6 * pixel);
    }
    if (this.frame) this.draw(this.frame);
  }

  draw(frame) {
    this.frame = frame;
    if (!this.edges) return this.arrange();
    if (!this.canvas.clientWidth) return;
    const [context, pixel] = paint(this.canvas, frame.output, this.outputPalette, 1.2);
    context.drawImage(this.dots, 0, 0, SIDE, SIDE);
    const wrong = new Set(frame.output.pixels ? frame.wrong : []);
    for (const [row, x, y] of this.layout.dots) {
      if (wrong.has(row)) mark(context, x, y, this.radius + 2.6 * pixel, "o", "transparent", INK, 0.8 * pixel);
    }
    frame.maps.forEach((maps, t) =>
      maps.forEach((picture, i) => {
        const [canvas, remark] = this.cells[t][i].children;
        paint(canvas, picture, this.mapPalette, 0.7, this.side);
        if (remark.textContent !== frame.remarks[t][i]) remark.textContent = frame.remarks[t][i];
      }),
    );
    frame.weights.forEach((weights, t) => {
      const sizes = (weights ?? []).flat().map(Math.abs), largest = Math.max(...sizes, 1e-9);
      const thickest = Math.min(5, 28 / Math.sqrt(sizes.length));
      weights?.forEach((row, j) =>
        row.forEach((weight, k) => {
          const size = Math.abs(weight) / largest, { style } = this.edges[t][j][k];
          style.stroke = weight > 0 ? BLUE : weight < 0 ? ORANGE : "#9aa5b1";
          style.strokeWidth = (0.5 + thickest * size).toFixed(1);
          style.strokeOpacity = (0.15 + 0.7 * size).toFixed(2);
        }),
      );
    });
    if (this.enlarged) this.enlarge(this.enlarged);
  }
}
