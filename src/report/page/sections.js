
// Fills the page's sections from the report. The findings are shown before the slices are unpacked.

const MOST_ROWS = 200;
const MOST_SPLITS = 64;
const SLICES = {
  finding: "finding", range: "NVTX range", call: "CUDA call", wait: "host waits",
  compute: "kernel", communication: "NCCL kernel", copy: "copy or memset",
};
const PARTS = { compute: "compute", communication: "communication", copies: "copy", idle: "idle", unobserved: "unobserved" };

const data = JSON.parse(byId("data").textContent);
const { report } = data;
const timeline = readLanes(data.tracks).then((lanes) => new Timeline(data, lanes));

function showOverview() {
  document.title = `${data.title} · cupti-otel`;
  byId("title").textContent = `cupti-otel report of ${data.title}`;
  byId("headline").textContent = report.headline ?? "No work on a GPU was measured.";
  const guard = (it) => element(it.passed ? "li" : "li.alarm", `${it.passed ? "Passed" : "Failed"} --${it.guard}: ${it.message}`);
  const straggler = report.straggler ? [element("li.alarm", report.straggler.message)] : [];
  byId("notes").append(...straggler, ...report.guards.map(guard), ...report.warnings.map((it) => element("li.quiet", it)));
  const devices = report.processes.flatMap((process, at) => process.devices.map((device) => ({ ...device, at, rank: process.rank })));
  devices.sort((one, other) => one.rank - other.rank);
  byId("time").append(...devices.slice(0, MOST_SPLITS).map(split), rest(devices.length - MOST_SPLITS));
  const drawn = Object.entries(SLICES).filter(([colour]) => data.labels.some(([category]) => category === colour));
  byId("colours").append(...drawn.map(([colour, meaning]) => element("span", painted("i", colour), meaning)));
}

function split({ id, model, time, at }) {
  const parts = Object.entries(PARTS).filter(([part]) => time[part] > 0);
  const key = ([part, colour]) => element("span", painted("i", colour), `${part} `, element("b", percent(time[part], time.wall)));
  const whose = [data.processes.length > 1 && data.processes[at], model ?? "GPU", `device ${id}`, seconds(time.wall)];
  const legend = element("div.legend", parts.map(key), element("span.quiet", whose.filter(Boolean).join(" · ")));
  return element("div.split", bar(parts.map(([part, colour]) => [colour, time[part] / time.wall])), legend);
}

function rest(more) {
  return more > 0 ? element("p.quiet", `And ${count(more)} more.`) : "";
}

function finding({ kind, message, advice, seconds: cost, range, stack, worst, processes }) {
  const thread = worst.thread_id !== null && `thread ${worst.thread_id}${worst.thread_name ? ` (${worst.thread_name})` : ""}`;
  const span = worst.span_id && `span ${worst.span_id} of trace ${worst.trace_id}`;
  const whose = data.processes.length > 1 && processes.slice(0, 8).map((at) => data.processes[at]).join(", ");
  const sinceOrigin = (text) => Number(BigInt(text) - BigInt(data.origin));
  const show = async () => (await timeline).showStretch(sinceOrigin(worst.start_unix_nano), sinceOrigin(worst.end_unix_nano), processes[0]);
  const words = element(
    "div",
    element("p", element("b", message), element("code.kind", kind)),
    element("p.quiet.site", range && [element("code", range), " · "], [span, thread, whose].filter(Boolean).join(" · ")),
    stack.length > 0 && element("p.quiet", "Near ", element("code", stack.join(" < "))),
    element("p", advice),
  );
  return element("div.finding", element("span.cost", seconds(cost)), words, button("button", show, "Show"));
}

function showFindings() {
  const { findings } = report;
  const none = findings.length ? "" : element("p", "None.");
  byId("findings").append(...findings.slice(0, MOST_ROWS).map(finding), rest(findings.length - MOST_ROWS), none);
}

const kernelLink = (name) => button("button.plain", async () => (await timeline).showKernel(name), element("code", name));

const ORDERS = {
  time: (one, other) => other.seconds - one.seconds,
  launches: (one, other) => other.launches - one.launches,
  mean: (one, other) => other.seconds / other.launches - one.seconds / one.launches,
  kernel: (one, other) => one.name.localeCompare(other.name),
};

function showKernels(order) {
  const wanted = byId("filter").value.toLowerCase();
  const kernels = report.kernels.filter(({ name }) => name.toLowerCase().includes(wanted)).sort(ORDERS[order]);
  const headings = ["time", "share", "launches", "mean", "kernel"];
  const heading = (name) => (name in ORDERS ? button("button.plain", () => showKernels(name), name) : name);
  const row = (it) => [
    seconds(it.seconds),
    shareCell(it.seconds, report.totals.kernel_seconds),
    count(it.launches),
    seconds(it.seconds / it.launches),
    kernelLink(it.name),
  ];
  const made = table(headings.map(heading), kernels.slice(0, MOST_ROWS).map(row));
  made.rows[0].cells[headings.indexOf(order)].ariaSort = order === "kernel" ? "ascending" : "descending";
  byId("kernel-table").replaceChildren(made, rest(kernels.length - MOST_ROWS));
  byId("filter").oninput = () => showKernels(order);
}

function showBaseline() {
  const changed = report.baseline.filter(({ change }) => change !== "same");
  const mean = (side) => (side ? seconds(side.mean_seconds) : "–");
  const row = ({ name, change, seconds: cost, before, after }) => [
    (cost < 0 ? "−" : "+") + seconds(Math.abs(cost)),
    mean(before),
    mean(after),
    element(change === "slower" ? "span.alarm" : "span", change),
    after ? kernelLink(name) : element("code", name),
  ];
  const rows = table(["in all", "mean was", "mean is", "change", "kernel"], changed.slice(0, MOST_ROWS).map(row));
  byId("baseline").append(changed.length ? element("div.scrolls", rows) : element("p", "No kernel changed."), rest(changed.length - MOST_ROWS));
  byId("baseline").hidden = false;
}

function showStalls() {
  const meanings = new Map(data.stalls.map(([reason, meaning, remedy]) => [reason, ` ${meaning}.${remedy && ` ${remedy}.`}`]));
  const sampled = ({ name, samples, stalls, lines }) => {
    const reason = (it) => [shareCell(it.samples, samples), [element("code", it.reason), element("span.quiet", meanings.get(it.reason))]];
    const brief = (place) => (place.startsWith(`${name}+`) ? place.slice(name.length) : place);
    const line = (it) => [shareCell(it.samples, samples), [element("code", brief(it.place)), element("span.quiet", ` ${it.stalls[0]?.reason ?? ""}`)]];
    const matters = (it) => it.samples >= samples / 100;
    const tables = [table(["samples", "stall reason"], stalls.filter(matters).map(reason)), table(["samples", "line"], lines.map(line))];
    return element("div.sampled", element("h3", kernelLink(name), element("span.quiet", ` ${count(samples)} samples`)), element("div", tables));
  };
  byId("stalls").append(...report.pc_samples.map(sampled));
  byId("stalls").hidden = false;
}

showOverview();
showFindings();
showKernels("time");
if (report.baseline) showBaseline();
if (report.pc_samples.length) showStalls();
if (data.leftOut) byId("selection").after(element("p.alarm", `The timeline is full, and leaves out ${count(data.leftOut)} slices. All else counts them.`));
timeline.catch((error) => byId("selection").replaceChildren(element("p.alarm", `The timeline cannot be shown: ${error}`)));
