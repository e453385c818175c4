// Says in words what the chosen step does, and shows the chosen request's prompt and reply.

const MOST_NAMED = 12; // requests in one line
const ENDINGS = {
  stop: " That ends its reply.",
  length: " It has reached its limit, and ends.",
  abort: " It is aborted.",
};

function showStory(run, spans, chosen) {
  const step = run.steps[chosen.step - 1];
  const requests = requestsById(run);
  const warnings = step.warnings.map((warning) => `Warning: ${warning}`);
  if (run.failure && chosen.step === run.steps.length) {
    warnings.push("The run stopped, perhaps before it did all of this.");
  }
  fill(byId("warnings"), warnings.map((warning) => element("li", "", warning)));

  const lines = [];
  for (const id of step.preempted) {
    lines.push(storyLine(id, chosen, "is preempted. It keeps its tokens, but not its blocks."));
  }
  for (const work of step.work) {
    const request = requests.get(work.id);
    const words = [...computes(run, request, work), ...gets(run, request, work)];
    if (step.finished.includes(work.id)) words.push(ENDINGS[request.finish_reason]);
    lines.push(storyLine(work.id, chosen, ...words));
  }

  const kinds = run.requests.map(({ id }) => [id, kindAt(spans.get(id), chosen.step)]);
  const idle = { "Waiting:": ["waiting", "preempted"], "Running, but left out:": ["skipped"] };
  for (const [title, wanted] of Object.entries(idle)) {
    const ids = kinds.filter(([, kind]) => wanted.includes(kind)).map(([id]) => id);
    if (ids.length) lines.push(element("li", "note", `${title} ${namesOf(ids)}.`));
  }
  fill(byId("story"), lines);
  reveal(byId("story"), byId("story").querySelector(".chosen"));
}

function storyLine(id, chosen, ...words) {
  const className = id === chosen.request ? "chosen" : "";
  const line = element("li", className, element("b", "", `r${id}`), " ", ...words);
  line.dataset.request = id;
  return line;
}

function namesOf(ids) {
  const names = ids.slice(0, MOST_NAMED).map((id) => `r${id}`).join(", ");
  return ids.length > MOST_NAMED ? `${names} and ${ids.length - MOST_NAMED} more` : names;
}

function computes(run, request, work) {
  if (work.kind === "decode") return ["decodes"];
  if (work.kind === "drafts") {
    const drafts = work.drafts.map((token, place) => {
      const text = tokenText(run, token, request, work.known + place);
      return tokenChip(text, place < work.accepted ? "" : "rejected");
    });
    return ["decodes with the drafts ", ...drafts, ` (${work.accepted} accepted)`];
  }
  const words = [];
  if (work.admitted) {
    words.push(work.known > request.num_prompt_tokens ? "is admitted again" : "is admitted");
    if (work.start > 0) words.push(`, finds ${counted(work.start, "token")} in the prefix cache`);
    words.push(". It ");
  }
  words.push(`prefills ${counted(work.count, "token")}`);
  const left = work.known - work.start - work.count;
  if (left > 0) words.push(`, with ${left} still to go`);
  return words;
}

function gets(run, request, work) {
  if (!work.gained) return ["."];
  const tokens = request.token_ids.slice(work.known, work.known + work.gained);
  const texts = tokens.map((token, place) => tokenText(run, token, request, work.known + place));
  return [" and gets ", ...texts.map((text) => tokenChip(text))];
}

function showRequest(run, state, chosen) {
  const request = run.requests.find(({ id }) => id === chosen.request);
  if (!request) return; // the run was stopped before any had arrived
  const characters = Array.from(request.reply); // as Python counts them
  const length = state.replyLengths.get(request.id) ?? 0;
  const shown = (part) => visible(mended(part.join(""))); // a limit may cut a character short
  const soFar = fill(element("mark", ""), shown(characters.slice(0, length)));
  const toCome = fill(element("span", "to-come"), shown(characters.slice(length)));
  const name = element("b", "", `r${request.id}`);
  const box = byId("request");
  fill(box, [name, " ", quoted(request.prompt), element("bdi", "", soFar, toCome)]);
  box.scrollTop = toCome.offsetTop - box.clientHeight / 2; // a long prompt would hide the reply
}
