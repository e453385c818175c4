// Unpacks the recording, and keeps every part of the page on the chosen step and request.

async function unpack(base64) {
  const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  const unzipped = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Response(unzipped).json();
}

const run = await unpack(byId("run").textContent);
const spans = spansOf(run);
const blocks = blocksToShow(run);
const chosen = { step: 1, request: run.requests[0]?.id };
const chart = new Chart(run, spans, choose);

function choose({ step = chosen.step, request }) {
  chosen.step = clamp(step, 1, run.steps.length);
  chosen.request = request ?? chosen.request;
  chart.revealStep(chosen.step);
  chart.revealRequest(request ?? requestToFollow());

  const state = stateAt(run, chosen.step);
  chart.mark(chosen);
  showRequest(run, state, chosen);
  showStory(run, spans, chosen);
  showPool(run, blocks, state, chosen);
  showBatches(run, chosen);
  byId("slider").value = chosen.step;
  byId("step-number").textContent = `Step ${chosen.step} of ${run.steps.length}`;
}

// In a chart of many rows, keep one in view that the step works on: the chosen one, if it is such.
function requestToFollow() {
  const ids = run.steps[chosen.step - 1].work.map((work) => work.id);
  return ids.includes(chosen.request) ? chosen.request : ids.at(-1);
}

function showHeader() {
  document.title = run.title;
  byId("title").textContent = run.title;
  fill(byId("settings"), [
    quoted(run.model),
    `. A step takes at most ${counted(run.token_budget, "token")} and `,
    `${counted(run.max_num_seqs, "request")}. The pool has ${counted(run.num_blocks, "block")} `,
    `of ${counted(run.block_size, "token")}.`,
  ]);
  byId("summary").textContent = run.summary;
  byId("slider").max = run.steps.length;
  byId("step-number").style.minWidth = `${8 + 2 * String(run.steps.length).length}ch`;

  if (run.failure) {
    showAlert("failure", "Stopped in step", run.steps.length);
    fill(byId("failure-summary"), [quoted(run.failure.summary)]);
    byId("traceback").textContent = run.failure.traceback;
  }
  const warned = run.steps.findIndex((step) => step.warnings.length);
  if (warned >= 0) {
    showAlert("first-warning", "First warning in step", warned + 1);
    byId("first-warning-text").textContent = run.steps[warned].warnings[0];
  }
}

function showAlert(id, words, step) {
  byId(id).hidden = false;
  byId(`${id}-step`).textContent = `${words} ${step}`;
  byId(`${id}-step`).addEventListener("click", () => choose({ step }));
}

function neighbour(distance) {
  const place = run.requests.findIndex(({ id }) => id === chosen.request);
  return run.requests[clamp(place + distance, 0, run.requests.length - 1)]?.id;
}

function onKey(event) {
  if (event.altKey || event.ctrlKey || event.metaKey) return; // those are the browser's
  const distance = event.shiftKey ? 10 : 1;
  const choices = {
    ArrowLeft: { step: chosen.step - distance },
    ArrowRight: { step: chosen.step + distance },
  };
  if (event.target === byId("chart")) {
    // Anywhere else, these keys scroll the page.
    choices.ArrowUp = { request: neighbour(-distance) };
    choices.ArrowDown = { request: neighbour(distance) };
    choices.Home = { step: 1 };
    choices.End = { step: run.steps.length };
  }
  if (event.key in choices) {
    event.preventDefault();
    choose(choices[event.key]);
  }
}

function onClickBelowChart(event) {
  const id = event.target.closest("[data-request]")?.dataset.request;
  const isSelectingText = !getSelection().isCollapsed;
  if (id !== undefined && !isSelectingText) choose({ request: Number(id) });
}

// A link may end in #step=7. Otherwise a run that failed opens where it failed.
function firstStep() {
  const asked = location.hash.match(/^#step=(\d+)$/);
  if (asked) return Number(asked[1]);
  return run.failure ? run.steps.length : 1;
}

function fitChart() {
  chart.resize();
  chart.revealStep(chosen.step);
  chart.revealRequest(requestToFollow());
}

joinTheSite();
showHeader();
choose({ step: firstStep() });
document.addEventListener("keydown", onKey);
window.addEventListener("hashchange", () => choose({ step: firstStep() }));
window.addEventListener("resize", fitChart);
byId("whole-run").addEventListener("change", fitChart);
byId("previous").addEventListener("click", () => choose({ step: chosen.step - 1 }));
byId("next").addEventListener("click", () => choose({ step: chosen.step + 1 }));
byId("slider").addEventListener("input", (event) => choose({ step: Number(event.target.value) }));
byId("middle").addEventListener("click", onClickBelowChart);
byId("batches").addEventListener("click", onClickBelowChart);
fitChart(); // the page may have gained a scroll bar since the chart was drawn
