// The chart: a row for each request and a column for each step. It is drawn once, and then marked.

// In pixels.
const NARROWEST_STEP = 24;
const WIDEST_STEP = 56;
const DIGIT_WIDTH = 9;
const ROW_HEIGHT = 26;
const LOWEST_NAMED_ROW = 14;
const HEIGHT_OF_ALL_ROWS = 400;

const LONGEST_LABEL = 200; // characters
const MOST_WORDS_REPEATED = 4;

class Chart {
  constructor(run, spans, choose) {
    this.run = run;
    this.rows = new Map();
    for (const request of run.requests) {
      const label = shortened(request.label, run.requests[0].label);
      this.rows.set(request.id, rowOf(request, label, spans));
    }
    fill(byId("rows"), this.rows.values());
    byId("sheet").style.setProperty("--steps", run.steps.length);
    const tokens = run.steps.map(tokensIn);
    drawBars(byId("token-bars"), tokens, highest(tokens));
    // The held blocks are drawn over these, so the leaked ones show on top of them.
    const taken = run.steps.map((step) => step.num_held + step.num_leaked);
    const hasLeaks = run.steps.some((step) => step.num_leaked);
    const held = run.steps.map((step) => step.num_held);
    drawBars(byId("leak-bars"), hasLeaks ? taken : [], highest(taken));
    drawBars(byId("block-bars"), held, highest(taken));

    const allSpans = [...spans.values()].flat();
    trimLegend(allSpans);
    const mostDigits = highest(allSpans.map((span) => span.label.length));
    this.legibleWidth = Math.max(mostDigits * DIGIT_WIDTH + 4, NARROWEST_STEP);

    const isFarTooWide = run.steps.length * this.legibleWidth > 4 * this.room();
    const isFarTooHigh = this.rows.size * ROW_HEIGHT > 4 * HEIGHT_OF_ALL_ROWS;
    byId("whole-run").checked = isFarTooWide || isFarTooHigh;
    this.resize();
    byId("sheet").addEventListener("click", (event) => choose(this.choiceAt(event)));
  }

  // The width that the steps can have without scrolling.
  room() {
    return Math.max(byId("chart").clientWidth - byId("tokens-used").offsetWidth, 1);
  }

  resize() {
    const sheet = byId("sheet");
    const isWhole = byId("whole-run").checked;
    const fittingHeight = clamp(Math.floor(HEIGHT_OF_ALL_ROWS / this.rows.size), 2, ROW_HEIGHT);
    const height = isWhole ? fittingHeight : ROW_HEIGHT;
    this.rowHeight = height;
    sheet.style.setProperty("--row", `${height}px`);
    document.body.classList.toggle("nameless", height < LOWEST_NAMED_ROW);

    // Only now, as the rows' height decides whether a scroll bar takes some of the room.
    const fittingWidth = Math.min(this.room() / this.run.steps.length, WIDEST_STEP);
    this.stepWidth = isWhole ? fittingWidth : Math.max(fittingWidth, this.legibleWidth);
    sheet.style.setProperty("--step", `${this.stepWidth}px`);
    sheet.classList.toggle("squeezed", this.stepWidth < this.legibleWidth || height < ROW_HEIGHT);
    byId("zoom").hidden = fittingWidth >= this.legibleWidth && fittingHeight === ROW_HEIGHT;
    this.drawAxis();
  }

  drawAxis() {
    const { steps, failure } = this.run;
    const numberWidth = String(steps.length).length * DIGIT_WIDTH + 4;
    const gaps = [1, 5, 10, 50, 100, 500, 1000, 5000, 50000];
    const gap = gaps.find((each) => each * this.stepWidth >= numberWidth);
    const ticks = [];
    steps.forEach((step, index) => {
      const number = index + 1;
      const hasFailed = failure && number === steps.length;
      if (hasFailed || step.warnings.length) ticks.push(placed(element("span", "fault"), number));
      const hasRoom = (steps.length - number + 0.5) * this.stepWidth >= numberWidth / 2;
      if (number % gap === 0 && hasRoom) {
        ticks.push(placed(element("span", "tick", String(number)), number));
      }
    });
    fill(byId("axis"), ticks);
  }

  choiceAt(event) {
    const choice = {};
    const id = event.target.closest(".row")?.dataset.request;
    if (id !== undefined) choice.request = Number(id);
    if (!event.target.closest(".name")) {
      const offset = event.clientX - byId("axis").getBoundingClientRect().left;
      choice.step = Math.floor(offset / this.stepWidth) + 1;
    }
    return choice;
  }

  mark(chosen) {
    const { steps, token_budget, num_blocks } = this.run;
    const step = steps[chosen.step - 1];
    placed(byId("cursor"), chosen.step);
    byId("rows").querySelector(".chosen")?.classList.remove("chosen");
    const row = this.rows.get(chosen.request);
    if (row) placed(row, chosen.step).classList.add("chosen"); // it has a cursor of its own
    byId("tokens-used").textContent = `tokens: ${tokensIn(step)} of ${token_budget}`;
    byId("blocks-used").textContent = `blocks: ${step.num_held} of ${num_blocks}`;
  }

  revealStep(number) {
    const chart = byId("chart");
    const margin = Math.min(this.stepWidth, this.room() / 4);
    const left = (number - 1) * this.stepWidth - margin;
    const right = number * this.stepWidth + margin;
    chart.scrollLeft = clamp(chart.scrollLeft, right - this.room(), left);
  }

  revealRequest(id) {
    // Not by the row's offset, which for the chosen one is wherever it has stuck.
    const place = [...this.rows.keys()].indexOf(id);
    if (place < 0) return;
    const top = byId("top").offsetHeight + place * this.rowHeight;
    revealSpan(byId("chart"), top, ROW_HEIGHT, byId("bottom").offsetHeight + ROW_HEIGHT);
  }
}

function highest(values) {
  return values.reduce((most, value) => Math.max(most, value), 1);
}

function tokensIn(step) {
  return step.work.reduce((sum, work) => sum + work.count, 0);
}

// The style sheet turns these two numbers into a place and a width.
function placed(child, first, length = 1) {
  child.style.setProperty("--first", first);
  child.style.setProperty("--length", length);
  return child;
}

// Prompts that begin alike would all look the same, so leave out the words that the first has too.
function shortened(label, firstLabel) {
  const words = label.split(" ");
  const firstWords = firstLabel.split(" ");
  const numShared = words.findIndex((word, place) => word !== firstWords[place]);
  const rest = numShared > MOST_WORDS_REPEATED ? `… ${words.slice(numShared).join(" ")}` : label;
  return Array.from(rest).slice(0, LONGEST_LABEL).join("");
}

function rowOf(request, label, spans) {
  const name = element("span", "name", element("b", "", `r${request.id}`), quoted(label));
  name.title = label;
  const marks = spans.get(request.id).map((span) => {
    return placed(element("span", `span ${span.kind}`, span.label), span.first, span.length);
  });
  const row = element("div", "row", name, fill(element("div", "track"), marks));
  row.dataset.request = request.id;
  return row;
}

// The legend explains only what this run has.
function trimLegend(allSpans) {
  const kinds = new Set(allSpans.map((span) => span.kind));
  for (const key of byId("legend").querySelectorAll(".span")) {
    key.closest("li").hidden = !kinds.has(key.classList[1]);
  }
  byId("prefix-key").hidden = !allSpans.some((span) => span.label.startsWith("+"));
}

// A bar for each step. One that reaches the limit fills the row.
function drawBars(path, values, limit) {
  path.parentNode.setAttribute("viewBox", `0 0 ${values.length} ${limit}`);
  const bars = values.map((value, index) => `M${index} ${limit}v${-value}h1v${value}z`);
  path.setAttribute("d", bars.join(""));
}
