// A step records only what changed in it. This adds the steps up. They are numbered from 1.

// By request: its row of the chart, as spans of steps in which it did the same thing.
function spansOf(run) {
  const spans = new Map(run.requests.map((request) => [request.id, []]));
  const idleKinds = new Map(); // what each unfinished request is, in a step that leaves it out

  function extend(id, number, kind, label) {
    const own = spans.get(id);
    const last = own.at(-1);
    if (last?.kind === kind && !label && !last.label) last.length += 1;
    else own.push({ first: number, length: 1, kind, label });
  }

  run.steps.forEach((step, index) => {
    for (const id of step.arrived) idleKinds.set(id, "waiting");
    for (const id of step.preempted) idleKinds.set(id, "preempted");
    for (const id of Object.keys(step.block_tables)) idleKinds.set(Number(id), "skipped");
    const working = new Set();
    for (const work of step.work) {
      if (working.has(work.id)) continue; // a faulty scheduler may take a request twice
      working.add(work.id);
      extend(work.id, index + 1, work.kind, labelOf(work));
      idleKinds.set(work.id, "skipped");
    }
    for (const [id, kind] of idleKinds) {
      if (!working.has(id)) extend(id, index + 1, kind, "");
    }
    for (const id of step.finished) idleKinds.delete(id);
  });
  return spans;
}

function labelOf(work) {
  const foundPrefix = work.admitted && work.start > 0;
  if (work.kind === "prefill") return foundPrefix ? `+${work.count}` : String(work.count);
  if (work.kind === "drafts") return `${work.accepted}/${work.drafts.length}`;
  return "";
}

function kindAt(spans, number) {
  return spans.find((span) => span.first <= number && number < span.first + span.length)?.kind;
}

// How things stand as a step's forward pass ends, before a request that finishes frees its blocks.
function stateAt(run, number) {
  const state = {
    tables: new Map(), // by running request: its blocks
    cached: new Set(), // blocks
    leaked: new Map(), // by block: the request that last held it, or null. As the step ends.
    slots: new Map(), // by block: for each slot, its token's text and the step that computed it
    replyLengths: new Map(), // by request, in characters
  };
  const requests = requestsById(run);
  run.steps.slice(0, number).forEach((step, index) => {
    const justFinished = run.steps[index - 1]?.finished ?? [];
    for (const id of [...justFinished, ...step.preempted]) state.tables.delete(id);
    for (const [id, table] of Object.entries(step.block_tables)) {
      state.tables.set(Number(id), table);
    }
    for (const block of step.newly_cached) state.cached.add(block);
    for (const block of step.no_longer_cached) state.cached.delete(block);
    for (const [block, id] of Object.entries(step.newly_leaked)) state.leaked.set(Number(block), id);
    for (const block of step.no_longer_leaked) state.leaked.delete(block);
    for (const work of step.work) {
      const table = state.tables.get(work.id) ?? [];
      writeSlots(run, state.slots, table, work, requests.get(work.id), index + 1);
      state.replyLengths.set(work.id, work.reply_length);
    }
  });
  return state;
}

function requestsById(run) {
  return new Map(run.requests.map((request) => [request.id, request]));
}

function writeSlots(run, slots, table, work, request, number) {
  const blockSize = run.block_size;
  const tokens = request.token_ids;
  // What a block held for its last owner is of no use to the new one.
  for (const block of table.slice(Math.ceil(work.start / blockSize))) slots.set(block, []);
  const rejected = work.drafts.length - work.accepted;
  const end = Math.min(work.start + work.count - rejected, tokens.length);
  for (let position = Math.max(work.start, 0); position < end; position++) {
    const block = table[Math.floor(position / blockSize)];
    if (!slots.has(block)) slots.set(block, []);
    const text = tokenText(run, tokens[position], request, position);
    slots.get(block)[position % blockSize] = { text, step: number };
  }
}
