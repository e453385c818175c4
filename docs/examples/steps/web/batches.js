// The chosen step's three batches, field by field.

const PER_TOKEN = ["token_ids", "positions", "slot_mapping"];
// The lists that have an item for each request of the step, in its order.
const PER_REQUEST = [
  ...["requests", "num_tokens"],
  ...["request_ids", "num_computed", "num_scheduled", "new_token_ids"],
  ...["query_starts", "seq_lens", "block_table"],
];
// Those whose items begin with a request's id.
const BY_ID = [
  ...["removed", "admitted", "preempted", "added"],
  ...["new_block_ids", "drafts", "draft_token_ids", "grammar_masks"],
];
const MARGIN = 36; // pixels around the chosen item, which keep it clear of a table's heading

function showBatches(run, chosen) {
  const step = run.steps[chosen.step - 1];
  for (const name of ["ScheduleBatch", "ModelWorkerBatch", "ForwardBatch"]) {
    const batch = step.batches[name];
    if (!batch) {
      fill(byId(name), [element("p", "note", "The step did not get this far.")]);
      continue;
    }
    const parts = batch.tokens ? tokenTable(run, step, batch.tokens, chosen) : [];
    const list = element("dl", "");
    const unused = [];
    for (const [field, value] of Object.entries(batch.fields)) {
      if (value === "") {
        unused.push(field);
        continue;
      }
      const shown = value.items ? itemsOf(step, field, value, chosen) : [value];
      list.append(element("div", "", element("dt", "", field), fill(element("dd", ""), shown)));
    }
    parts.push(list);
    if (unused.length) parts.push(element("p", "note", `Empty: ${unused.join(", ")}`));
    fill(byId(name), parts);
  }
  for (const box of byId("batches").querySelectorAll("dd, .tokens")) {
    reveal(box, box.querySelector(".chosen"), MARGIN);
  }
}

// A list or a dict, whole, with the chosen request's item marked.
function itemsOf(step, field, { brackets, items }, chosen) {
  const parts = items.flatMap((text, place) => {
    const item = element("span", "", text);
    const id = ownerOf(step, field, text, place);
    if (id !== undefined) item.dataset.request = id;
    item.classList.toggle("chosen", id === chosen.request);
    return place === 0 ? [item] : [", ", item];
  });
  return [brackets[0], ...parts, brackets[1]];
}

function ownerOf(step, field, text, place) {
  if (PER_REQUEST.includes(field)) return step.work[place]?.id;
  const id = BY_ID.includes(field) ? text.match(/^r?(\d+)/)?.[1] : undefined;
  return id === undefined ? undefined : Number(id);
}

// The tensors that have an item for each token, side by side, with whose each token is.
function tokenTable(run, step, tokens, chosen) {
  const titles = ["", "", ...PER_TOKEN].map((title) => element("th", "", title));
  const table = element("table", "", element("tr", "", ...titles));
  const requests = requestsById(run);
  tokens.token_ids.forEach((token, index) => {
    const place = tokens.query_starts.findLastIndex((start) => start <= index);
    const id = step.work[place]?.id;
    const isFirst = tokens.query_starts[place] === index && id !== undefined;
    const text = tokenText(run, token, requests.get(id), tokens.positions[index]);
    const row = element(
      "tr",
      isFirst ? "first" : "",
      element("th", "", isFirst ? `r${id}` : ""),
      element("td", "word", quoted(mended(text))),
      ...PER_TOKEN.map((name) => element("td", "", String(tokens[name][index]))),
    );
    row.classList.toggle("chosen", id === chosen.request);
    if (id !== undefined) row.dataset.request = id;
    table.append(row);
  });
  const parts = [element("div", "tokens", table)];
  const numLeftOut = tokens.count - tokens.token_ids.length;
  if (numLeftOut > 0) parts.push(element("p", "note", `and ${counted(numLeftOut, "more token")}`));
  return parts;
}
