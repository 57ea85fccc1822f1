
// Paints one frame of a timeline. The work follows the number of pixels, not of slices.

class Painter {
  constructor(view, context) {
    this.view = view;
    this.context = context;
    this.top = view.scroller.scrollTop;
    const [style, colours] = [getComputedStyle(document.body), {}];
    this.colour = (name) => (colours[name] ??= style.getPropertyValue(`--${name}`));
    context.scale(devicePixelRatio, devicePixelRatio);
    context.font = "12px system-ui, sans-serif";
    context.textBaseline = "middle";
  }

  paint() {
    const { view } = this;
    const ticks = this.ticks();
    for (const { x } of ticks) this.fill("line", x, RULER, 1, view.height, 0.5);
    if (view.band?.length) this.fill("band", ...this.span(...view.band, RULER), view.height);
    for (const lane of view.lanes) if (this.isVisible(lane.y)) this.paintLane(lane);
    this.paintSelection();
    this.fill("panel", 0, 0, view.gutter, view.height);
    for (const { y, text, isProcess } of view.captions.filter(({ y }) => this.isVisible(y))) {
      if (isProcess) this.fill("line", 0, y - this.top - 3, view.width, 1);
      this.write(isProcess ? "text" : "quiet", text, 8, y - this.top, view.gutter - 12);
    }
    this.fill("panel", 0, 0, view.width, RULER);
    this.fill("line", 0, RULER, view.width, 1);
    this.write("text", `${duration(view.to - view.from)} in view`, 8, 3, view.gutter - 12);
    for (const { x, text } of ticks) this.write("quiet", text, x + 3, 3, 140);
  }

  isVisible(y) {
    return y + ROW > this.top && y < this.top + this.view.height;
  }

  /** The x, y and width of a stretch of time, cut to the canvas. */
  span(from, to, y) {
    const left = Math.max(this.view.x(from), 0);
    return [left, y, Math.max(Math.min(this.view.x(to), this.view.width + 2) - left, 1)];
  }

  fill(colour, x, y, width, height, opacity = 1) {
    this.context.globalAlpha = opacity;
    this.context.fillStyle = this.colour(colour);
    this.context.fillRect(x, y, width, height);
    this.context.globalAlpha = 1;
  }

  write(colour, text, x, y, width) {
    const { context } = this;
    context.save();
    context.beginPath();
    context.rect(x, y, width, ROW);
    context.clip();
    context.fillStyle = this.colour(colour);
    context.fillText(text, x, y + ROW / 2);
    context.restore();
  }

  ticks() {
    const { view } = this;
    const least = view.perPixel * 120;
    const power = 10 ** Math.floor(Math.log10(least));
    const step = power * [1, 2, 5, 10].find((factor) => power * factor >= least);
    const unit = Math.min(Math.floor(Math.log10(view.to) / 3), UNITS.length - 1);
    const decimals = Math.max(3 * unit - Math.floor(Math.log10(step)), 0);
    const first = Math.ceil(view.from / step);
    return Array.from({ length: Math.floor(view.to / step) - first + 1 }, (_, at) => {
      const time = (first + at) * step;
      return { x: Math.round(view.x(time)), text: `${(time / 1000 ** unit).toFixed(decimals)} ${UNITS[unit]}` };
    });
  }

  paintLane(lane) {
    const { view } = this;
    const y = lane.y - this.top;
    for (let at = lane.firstEndingAfter(view.from); at < lane.length && lane.starts[at] < view.to; ) {
      const { category, name } = view.labels[lane.labels[at]];
      const opacity = view.highlighted === null || view.highlighted === name ? 1 : 0.35;
      const [x, , width] = this.span(lane.starts[at], lane.ends[at], y);
      if (width > 2) {
        this.fill(category, x, y + 1, width - (width > 4 ? 1 : 0.5), ROW - 2, opacity);
        const left = Math.max(x, view.gutter) + 4;
        if (x + width - left > 18) this.write(opacity < 1 ? "quiet" : "ink", name, left, y, x + width - left - 4);
        at++;
        continue;
      }
      // All that end within this pixel are one mark, as strong as the pixel is full.
      const next = Math.max(lane.firstEndingAfter(view.time(Math.floor(x) + 1)), at + 1);
      const fullness = Math.min((lane.filled[next] - lane.filled[at]) / view.perPixel, 1);
      const middle = Math.min(lane.firstEndingAfter((lane.starts[at] + lane.ends[next - 1]) / 2), next - 1);
      const colour = view.labels[lane.labels[Math.max(middle, at)]].category;
      this.fill(colour, Math.floor(x), y + 1, Math.ceil(width), ROW - 2, opacity * (0.45 + 0.55 * fullness));
      at = next;
    }
  }

  paintSelection() {
    const { view, context } = this;
    const [call, ...work] = view.tied.slice(0, MOST_TIES);
    context.strokeStyle = this.colour("text");
    context.lineWidth = 1.5;
    for (const { start, end, lane } of [view.selected, call, ...work].filter(Boolean)) {
      if (end >= view.from && start <= view.to) context.strokeRect(...this.span(start, end, lane.y - this.top + 1), ROW - 2);
    }
    // Far outside the canvas, coordinates lose their precision.
    const x = (time) => Math.min(Math.max(view.x(time), -1e5), 1e5);
    context.globalAlpha = work.length > 8 ? 0.25 : 1;
    context.beginPath();
    for (const { start, lane } of work) {
      const [fromX, fromY, toY] = [x((call.start + call.end) / 2), call.lane.y - this.top + ROW - 1, lane.y - this.top + 1];
      context.moveTo(fromX, fromY);
      context.bezierCurveTo(fromX, toY, x(start), fromY, x(start), toY);
    }
    context.stroke();
    context.globalAlpha = 1;
  }
}
