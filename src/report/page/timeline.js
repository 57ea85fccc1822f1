
// What the timeline shows and has selected, and how the pointer and the keys change that.

const RULER = 24;
const ROW = 20;
const BETWEEN_TRACKS = 8;
const SHORTEST_VIEW = 200;
const MOST_TIES = 500;
const ON_HOST = ["call", "wait"];

class Timeline {
  constructor(data, lanes) {
    this.lanes = lanes;
    this.labels = data.labels.map(([category, name, detail]) => ({ category, name, detail }));
    this.canvas = document.querySelector("canvas");
    this.scroller = byId("scroller");
    this.length = lanes.reduce((last, lane) => Math.max(last, lane.ends[lane.length - 1]), SHORTEST_VIEW);
    [this.from, this.to] = [0, this.length];
    this.selected = this.band = this.highlighted = null;
    this.tied = [];
    this.layOut(data.processes);
    this.listen();
    this.draw();
  }

  layOut(processes) {
    this.captions = [];
    let y = RULER;
    this.lanes.forEach((lane, at) => {
      const [track, above] = [lane.track, this.lanes[at - 1]?.track];
      if (track !== above) {
        y += BETWEEN_TRACKS;
        if (processes.length > 1 && track.process !== above?.process) {
          this.captions.push({ y, text: processes[track.process], isProcess: true });
          y += ROW;
        }
        this.captions.push({ y, text: track.name });
      }
      lane.y = y;
      y += ROW;
    });
    byId("rows").style.height = `${y + BETWEEN_TRACKS}px`;
  }

  x(time) {
    return this.gutter + (time - this.from) / this.perPixel;
  }

  time(x) {
    return this.from + (x - this.gutter) * this.perPixel;
  }

  show(from, to) {
    const length = Math.min(Math.max(to - from, SHORTEST_VIEW), this.length);
    this.from = Math.min(Math.max((from + to - length) / 2, 0), this.length - length);
    this.to = this.from + length;
    this.draw();
  }

  zoom(factor, around = (this.from + this.to) / 2) {
    factor = Math.max(factor, SHORTEST_VIEW / (this.to - this.from));
    this.show(around - (around - this.from) * factor, around + (this.to - around) * factor);
  }

  move(nanos) {
    this.show(this.from + nanos, this.to + nanos);
  }

  /** Brings a stretch of time and a lane into view, on the page too. */
  reveal(from, to, lane) {
    const margin = (to - from) * 0.35;
    if (lane && (lane.y < this.scroller.scrollTop + RULER || lane.y + ROW > this.scroller.scrollTop + this.height)) {
      this.scroller.scrollTop = lane.y - RULER - ROW;
    }
    this.show(from - margin, to + margin);
    byId("timeline").scrollIntoView({ block: "nearest" });
  }

  showStretch(from, to, process) {
    this.band = [from, to];
    this.highlighted = null;
    this.reveal(from, to, this.lanes.find((lane) => lane.track.process === process));
  }

  /** Fades all other kernels, and goes to its longest run. */
  showKernel(name) {
    const matches = this.labels.map((label) => label.name === name);
    let longest = null;
    for (const lane of this.lanes) {
      for (let at = 0; at < lane.length; at++) {
        if (matches[lane.labels[at]] && (!longest || lane.ends[at] - lane.starts[at] > longest.end - longest.start)) {
          longest = lane.slice(at);
        }
      }
    }
    if (!longest) return;
    this.select(longest);
    this.highlighted = name;
    this.reveal(this.tied[0]?.start ?? longest.start, longest.end, longest.lane);
  }

  select(slice) {
    this.selected = slice;
    this.highlighted = null;
    const isCall = (it) => ON_HOST.includes(this.labels[it.label].category);
    const tied = slice?.launch ? this.lanes.flatMap((lane) => lane.ofLaunch(slice.launch)) : [];
    // The call comes first.
    this.tied = tied.sort((one, other) => isCall(other) - isCall(one) || one.start - other.start);
    byId("selection").replaceChildren(...(slice ? this.describe(slice, isCall(slice)) : []));
    this.draw();
  }

  describe(slice, isCall) {
    const { name, detail } = this.labels[slice.label];
    const where = ` on ${slice.lane.track.name}, at ${(slice.start / 1e6).toFixed(3)} ms. ${detail}`;
    const lines = [element("p", element("code", name), " took ", element("b", duration(slice.end - slice.start)), element("span.quiet", where))];
    const [call, ...work] = this.tied;
    if (!work.length) return lines;
    const [other, first] = isCall ? [work[0], work[0]] : [call, slice];
    const go = () => {
      this.select(other);
      this.reveal(Math.min(call.start, first.start), Math.max(call.end, first.end), other.lane);
    };
    const link = button("button.plain", go, element("code", this.labels[other.label].name));
    const more = isCall && work.length > 1 && ` and ${count(work.length - 1)} more`;
    const delay = `. The work started ${duration(Math.max(first.start - call.start, 0))} after the call did.`;
    return [...lines, element("p", isCall ? "It launched " : "Launched by ", link, more, ` (${other.lane.track.name})`, delay)];
  }

  sliceAt({ offsetX, offsetY }) {
    const y = offsetY + this.scroller.scrollTop;
    const lane = offsetX >= this.gutter && offsetY >= RULER && this.lanes.find((it) => it.y <= y && y < it.y + ROW);
    return lane ? lane.near(this.time(offsetX), 3 * this.perPixel) : null;
  }

  listen() {
    const { canvas } = this;
    let drag = null;
    canvas.addEventListener("pointerdown", (event) => {
      drag = { x: event.offsetX, time: this.time(event.offsetX), onRuler: event.offsetY < RULER, hasMoved: false };
      canvas.setPointerCapture(event.pointerId);
    });
    canvas.addEventListener("pointermove", (event) => {
      this.hint(drag ? null : this.sliceAt(event), event);
      if (!drag || !(drag.hasMoved ||= Math.abs(event.offsetX - drag.x) > 3)) return;
      const time = this.time(event.offsetX);
      if (!drag.onRuler) return this.move(drag.time - time);
      this.band = [Math.min(drag.time, time), Math.max(drag.time, time)];
      this.draw();
    });
    canvas.addEventListener("pointerup", (event) => {
      if (drag && !drag.hasMoved) this.select(this.sliceAt(event));
      else if (drag?.onRuler) this.show(...this.band.splice(0));
      drag = null;
    });
    canvas.addEventListener("pointercancel", () => (drag = null));
    canvas.addEventListener("pointerleave", () => this.hint(null));
    canvas.addEventListener("dblclick", (event) => this.zoom(0.25, this.time(event.offsetX)));
    canvas.addEventListener("wheel", (event) => this.onWheel(event), { passive: false });
    canvas.addEventListener("keydown", (event) => this.onKey(event));
    byId("zoom-in").addEventListener("click", () => this.zoom(0.4));
    byId("zoom-out").addEventListener("click", () => this.zoom(2.5));
    byId("zoom-all").addEventListener("click", () => this.show(0, this.length));
    this.scroller.addEventListener("scroll", () => this.draw());
    addEventListener("resize", () => this.draw());
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.draw());
  }

  onWheel(event) {
    if (event.ctrlKey || event.metaKey) this.zoom(Math.exp(Math.max(-50, Math.min(event.deltaY, 50)) / 100), this.time(event.offsetX));
    else if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) this.move(event.deltaX * this.perPixel);
    else return;
    event.preventDefault();
  }

  onKey(event) {
    const width = this.to - this.from;
    const action = {
      w: () => this.zoom(0.7),
      s: () => this.zoom(1 / 0.7),
      a: () => this.move(-width / 8),
      d: () => this.move(width / 8),
      ArrowLeft: () => this.step(0, -1),
      ArrowRight: () => this.step(0, 1),
      ArrowUp: () => this.step(-1, 0),
      ArrowDown: () => this.step(1, 0),
      Escape: () => this.select(null),
    }[event.key];
    if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    action();
  }

  step(down, right) {
    const from = this.selected ?? this.lanes[0]?.near(this.from, Infinity);
    const lane = from && this.lanes[this.lanes.indexOf(from.lane) + down];
    if (!lane) return;
    const slice = down ? lane.near(from.start, Infinity) : lane.slice(Math.min(Math.max(from.at + right, 0), lane.length - 1));
    this.select(slice);
    if (slice.end < this.from || slice.start > this.to) this.move(slice.start - (this.from + this.to) / 2);
  }

  hint(slice, event) {
    const tip = byId("tip");
    tip.hidden = !slice;
    this.canvas.style.cursor = slice ? "pointer" : "default";
    if (!slice) return;
    tip.replaceChildren(element("code", this.labels[slice.label].name), ` ${duration(slice.end - slice.start)}`);
    tip.style.left = "0";
    tip.style.left = `${Math.max(Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 24), 0)}px`;
    tip.style.top = `${event.clientY + 16}px`;
  }

  draw() {
    const { canvas, scroller } = this;
    [this.width, this.height] = [scroller.clientWidth, scroller.clientHeight];
    this.gutter = Math.min(190, Math.round(this.width / 4));
    this.perPixel = (this.to - this.from) / (this.width - this.gutter);
    canvas.style.height = `${this.height}px`;
    [canvas.width, canvas.height] = [this.width * devicePixelRatio, this.height * devicePixelRatio];
    new Painter(this, canvas.getContext("2d")).paint();
  }
}
