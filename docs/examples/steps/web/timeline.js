// Keeps every part of the page, and its address, on the chosen step and request.

class Timeline {
  constructor(run) {
    this.run = run;
    this.spans = spansOf(run);
    this.blocks = blocksToShow(run);
    this.chosen = { step: 1, request: run.requests[0]?.id };
    this.firstWarned = run.steps.findIndex((step) => step.warnings.length) + 1; // 0 if none is
    this.chart = new Chart(run, this.spans, (choice) => this.choose(choice));
    new Search(run, (id) => this.goToRequest(id));

    this.showHeader();
    this.choose(this.firstChoice());
    this.hasMoved = false; // since the address was last written
    this.listen();
    this.fitChart(); // the page may have gained a scroll bar since the chart was drawn
  }

  choose({ step = this.chosen.step, request }) {
    const { run, chosen, chart } = this;
    chosen.step = clamp(step, 1, run.steps.length);
    chosen.request = request ?? chosen.request;
    this.hasMoved = true;
    chart.mark(chosen);
    chart.revealStep(chosen.step);
    chart.revealRequest(request ?? this.requestToFollow());

    const state = stateAt(run, chosen.step);
    showRequest(run, state, chosen);
    showStory(run, this.spans, chosen);
    showPool(run, this.blocks, state, chosen);
    showBatches(run, chosen);
    byId("slider").value = chosen.step;
    byId("step-number").textContent = `Step ${chosen.step} of ${run.steps.length}`;
  }

  // The chosen row is always in view. The others scroll to one that the step works on.
  requestToFollow() {
    const ids = this.run.steps[this.chosen.step - 1].work.map((work) => work.id);
    return ids.includes(this.chosen.request) ? this.chosen.request : ids.at(-1);
  }

  // If this step does not work on the request, go to the first that does.
  goToRequest(request) {
    const hasIt = (step) => step.work.some((work) => work.id === request);
    const first = this.run.steps.findIndex(hasIt) + 1;
    const canStay = first === 0 || hasIt(this.run.steps[this.chosen.step - 1]);
    this.choose(canStay ? { request } : { step: first, request });
  }

  neighbour(distance) {
    const { requests } = this.run;
    const place = requests.findIndex(({ id }) => id === this.chosen.request);
    return requests[clamp(place + distance, 0, requests.length - 1)]?.id;
  }

  fitChart() {
    this.chart.resize();
    this.chart.revealStep(this.chosen.step);
    this.chart.revealRequest(this.requestToFollow());
  }

  // The header, and the faults.

  showHeader() {
    const { run } = this;
    fill(byId("settings"), [
      quoted(run.model),
      `. A step takes at most ${counted(run.token_budget, "token")} and `,
      `${counted(run.max_num_seqs, "request")}. The pool has ${counted(run.num_blocks, "block")} `,
      `of ${counted(run.block_size, "token")}.`,
    ]);
    byId("summary").textContent = run.summary;
    byId("slider").max = run.steps.length;
    byId("step-number").style.minWidth = `${8 + 2 * String(run.steps.length).length}ch`;

    if (run.failure) this.offerStep("failure-step", "Stopped in step", run.steps.length);
    if (this.firstWarned) {
      byId("first-warning").hidden = false;
      byId("first-warning-text").textContent = run.steps[this.firstWarned - 1].warnings[0];
      this.offerStep("first-warning-step", "First warning in step", this.firstWarned);
    }
  }

  offerStep(id, words, number) {
    byId(id).textContent = `${words} ${number}`;
    byId(id).addEventListener("click", () => this.choose(this.faultIn(number)));
  }

  // A step, and the request whose blocks leak in it, if any do.
  faultIn(step) {
    const holders = Object.values(this.run.steps[step - 1].newly_leaked);
    return { step, request: holders.find((id) => id !== null) };
  }

  // The address, which may end in #step=7&request=2.

  // Without such an ending, a run that went wrong opens where it first did.
  firstChoice() {
    const asked = new URLSearchParams(location.hash.slice(1));
    const step = Number.parseInt(asked.get("step"));
    const request = this.run.requests.find(({ id }) => String(id) === asked.get("request"))?.id;
    if (!Number.isNaN(step)) return { step, request };
    const usual = this.faultIn(this.firstWarned || (this.run.failure ? this.run.steps.length : 1));
    return { step: usual.step, request: request ?? usual.request };
  }

  writeAddress() {
    if (!this.hasMoved) return;
    this.hasMoved = false;
    history.replaceState(null, "", `#step=${this.chosen.step}&request=${this.chosen.request}`);
  }

  // The keys and the mouse.

  listen() {
    const move = (distance) => this.choose({ step: this.chosen.step + distance });
    document.addEventListener("keydown", (event) => this.onKey(event));
    window.addEventListener("hashchange", () => this.choose(this.firstChoice()));
    window.addEventListener("resize", () => this.fitChart());
    byId("whole-run").addEventListener("change", () => this.fitChart());
    byId("previous").addEventListener("click", () => move(-1));
    byId("next").addEventListener("click", () => move(1));
    byId("slider").addEventListener("input", (event) => {
      this.choose({ step: Number(event.target.value) });
    });
    for (const id of ["middle", "batches"]) {
      byId(id).addEventListener("click", (event) => this.onClickBelowChart(event));
    }

    // Only as a gesture ends, since a browser limits how often an address may change.
    for (const type of ["keyup", "click", "change"]) {
      document.addEventListener(type, () => this.writeAddress());
    }
  }

  onKey(event) {
    if (event.altKey || event.ctrlKey || event.metaKey) return; // those are the browser's
    const distance = event.shiftKey ? 10 : 1;
    const choices = {
      ArrowUp: { request: this.neighbour(-distance) },
      ArrowDown: { request: this.neighbour(distance) },
    };
    const isEditing = event.target === byId("query") && event.target.value !== "";
    if (!isEditing) {
      choices.ArrowLeft = { step: this.chosen.step - distance };
      choices.ArrowRight = { step: this.chosen.step + distance };
      choices.Home = { step: 1 };
      choices.End = { step: this.run.steps.length };
    }
    if (event.key in choices) {
      event.preventDefault();
      this.choose(choices[event.key]);
    }
  }

  onClickBelowChart(event) {
    const id = event.target.closest("[data-request]")?.dataset.request;
    const isSelectingText = !getSelection().isCollapsed;
    if (id !== undefined && !isSelectingText) this.choose({ request: Number(id) });
  }
}
