// The controls. Each sends a request, and the page draws whatever state comes back.
const $ = (id) => document.getElementById(id);
const RATES = [0, 0.00001, 0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10];
const CURVES = [["training", INK], ["held out", "#d55e00"]];

let scene, state, shownSettings, playing = false, queue = Promise.resolve(), looking;

/** Requests go one at a time, in order. One that builds on the last answer is a function. */
function ask(request) {
  const answered = queue.then(() => send(request instanceof Function ? request() : request));
  queue = answered.catch(() => {});
  return answered;
}

async function send(request) {
  clearTimeout(looking);
  const slow = setTimeout(() => ($("busy").hidden = false), 200);
  const body = JSON.stringify({ ...request, version: state?.version ?? 0 });
  let reply;
  try {
    const response = await fetch("ask", { method: "POST", headers: { "Content-Type": "application/json" }, body });
    reply = await response.json();
  } catch {
    reply = { error: "The playground has ended. Start it again with jaxffn play." };
    setPlaying(false);
  }
  clearTimeout(slow);
  $("busy").hidden = true;
  if (reply.error || reply.stopped || !["look", "play"].includes(request.action)) {
    $("message").textContent = reply.error || reply.stopped;
  }
  if (!reply.error) show(reply);
  else if (state) showSettings(state.settings);
  return reply;
}

function show(reply) {
  state = reply;
  if (reply.layout) {
    scene?.close();
    scene = new Scene($("scene"), reply.layout, { weight: editWeight, row: traceRow });
  }
  scene.draw(reply.frame);
  drawCurves();
  $("epoch").value = reply.epoch.toLocaleString("en");
  if (reply.yaml && reply.yaml !== $("yaml").textContent) $("yaml").textContent = reply.yaml;
  if (JSON.stringify(reply.settings) !== shownSettings) showSettings(reply.settings);
  if (reply.stopped) setPlaying(false);
  if (!playing && !(reply.settled && reply.yaml)) looking = setTimeout(() => ask({ action: "look" }), 100);
}

let round = 0;

async function setPlaying(wanted) {
  if (wanted === playing) return;
  const own = ++round;
  playing = wanted;
  $("play").textContent = playing ? "Pause" : "Play";
  while (playing && own === round) {
    await Promise.all([ask({ action: "play" }), new Promise(requestAnimationFrame)]);
  }
}

function pause() {
  setPlaying(false);
  return ask({ action: "look" });
}

function fill(select, choices, value) {
  const all = choices.includes(value) || value === null ? choices : [...choices, value];
  if (typeof value === "number") all.sort((a, b) => a - b);
  select.replaceChildren(...all.map((choice) => new Option(choice)));
  select.value = value;
  select.disabled = value === null;
}

const change = (fields) => ask({ action: "change", change: fields });

function showSettings(settings) {
  const { choices, columns, hidden, penalty } = settings;
  shownSettings = JSON.stringify(settings);
  for (const name of ["dataset", "activation", "optimizer"]) fill($(name), choices[name], settings[name]);
  fill($("learning_rate"), RATES.slice(1), settings.learning_rate);
  fill($("penalty"), choices.penalty, penalty[1] ? penalty[0] : $("penalty").value || penalty[0]);
  fill($("strength"), RATES.slice(0, -3), penalty[1]);
  ["across", "up"].forEach((id, i) => {
    fill($(id), choices.columns, columns[i]);
    $(id).parentElement.hidden = choices.columns.length < 3;
  });
  $("noise").value = settings.noise;
  $("noise").parentElement.hidden = settings.noise === null;

  const boxes = settings.features.map(([value, checked]) => Object.assign(element("input"), { type: "checkbox", value, checked }));
  $("features").replaceChildren(...boxes.map((box) => element("label", "", box, box.value.replaceAll("`", ""))));
  while ($("layers").children.length > hidden.length) $("layers").lastChild.remove();
  hidden.forEach((value, i) => {
    const input = $("layers").children[i] ?? $("layers").appendChild(element("input"));
    Object.assign(input, { type: "number", min: 1, value, ariaLabel: `Neurons in hidden layer ${i + 1}` });
  });
  $("fewer").disabled = !hidden.length;
}

function drawCurves() {
  const canvas = $("curves"), { losses, accuracy, epoch } = state, ratio = devicePixelRatio;
  const [width, height] = [canvas.clientWidth, canvas.clientHeight], left = 46, bottom = height - 20;
  const figures = losses.map((values, i) => {
    const parts = [values.at(-1)?.toFixed(4), accuracy && `${(100 * accuracy[i]).toFixed(1)}% right`];
    const figure = element("span", "", `━ ${CURVES[i][0]} ${parts.filter(Boolean).join(", ")}`);
    figure.style.color = CURVES[i][1];
    return figure;
  });
  $("figures").replaceChildren(...figures);

  Object.assign(canvas, { width: width * ratio, height: height * ratio });
  const context = canvas.getContext("2d"), logs = losses.map((all) => all.map((loss) => Math.log10(Math.max(loss, 1e-6))));
  const top = Math.max(...logs.flat(), 0), floor = Math.floor(Math.min(...logs.flat(), top - 1));
  const up = (log) => bottom - ((bottom - 8) * (log - floor)) / (top - floor);
  context.scale(ratio, ratio);
  Object.assign(context, { font: "11px system-ui", textAlign: "right", textBaseline: "middle", lineWidth: 1.6 });
  for (let log = Math.floor(top); log >= floor; log -= Math.ceil((top - floor) / 6)) {
    context.fillStyle = "#e4e7eb";
    context.fillRect(left, up(log), width, 1);
    context.fillStyle = "#616e7c";
    context.fillText(Math.abs(log) > 3 ? `1e${log}` : Number(`1e${log}`), left - 6, up(log));
  }
  context.fillText(`epoch ${epoch.toLocaleString("en")}`, width, height - 8);
  logs.forEach((values, i) => {
    context.beginPath();
    values.forEach((log, at) => context.lineTo(left + ((width - left) * at) / Math.max(values.length - 1, 1), up(log)));
    context.strokeStyle = CURVES[i][1];
    context.stroke();
  });
}

function editWeight(layer, source, unit, value, event) {
  const dialog = $("editor"), input = dialog.querySelector("input"), { tiers } = scene.layout;
  const name = (depth, number) => {
    const tier = tiers.find((one) => one.depth === depth), own = tier.names[tier.units.indexOf(number)];
    return depth && tier !== tiers.at(-1) ? `neuron ${own}` : own;
  };
  pause();
  const to = name(layer + 1, unit);
  dialog.querySelector("span").textContent = source === null ? `Bias of ${to}` : `Weight from ${name(layer, source)} to ${to}`;
  input.value = value;
  dialog.style.left = `${Math.max(Math.min(event.clientX + 10, innerWidth - 270), 4)}px`;
  dialog.style.top = `${Math.max(Math.min(event.clientY + 10, innerHeight - 170), 4)}px`;
  dialog.returnValue = "";
  dialog.onclose = () => dialog.returnValue === "set" && ask({ action: "weight", weight: { layer, source, unit, value: input.valueAsNumber } });
  dialog.showModal();
  input.select();
}

async function traceRow(row) {
  setPlaying(false);
  const { trace } = await ask({ action: "trace", row });
  if (!trace) return;
  $("trace").querySelector("pre").textContent = trace;
  $("trace").showModal();
}

const widths = () => [...$("layers").children].map((input) => input.valueAsNumber || 0);
const reshape = (edit) => ask(() => ({ action: "change", change: { hidden: edit(state.settings.hidden) } }));

$("play").onclick = () => (playing ? pause() : setPlaying(true));
for (const action of ["step", "reset", "reseed"]) $(action).onclick = () => (setPlaying(false), ask({ action }));
for (const name of ["dataset", "activation", "optimizer"]) $(name).onchange = () => change({ [name]: $(name).value });
$("learning_rate").onchange = () => change({ learning_rate: Number($("learning_rate").value) });
$("noise").onchange = () => change({ noise: $("noise").valueAsNumber || 0 });
$("across").onchange = $("up").onchange = () => {
  const columns = [$("across").value, $("up").value];
  change({ columns: columns[0] === columns[1] ? state.settings.columns.toReversed() : columns });
};
$("penalty").onchange = $("strength").onchange = () => change({ penalty: [$("penalty").value, Number($("strength").value)] });
$("features").onchange = () => change({ features: [...$("features").querySelectorAll(":checked")].map((box) => box.value) });
$("layers").onchange = () => change({ hidden: widths() });
$("more").onclick = () => reshape((hidden) => [...hidden, hidden.at(-1) ?? 4]);
$("fewer").onclick = () => reshape((hidden) => hidden.slice(0, -1));
$("copy").onclick = () => pause().then(() => navigator.clipboard.writeText($("yaml").textContent));
addEventListener("resize", () => state && drawCurves());
ask({ action: "look" });
