// The block pool in the chosen step: who holds each block, and which tokens it has.

const MOST_BLOCKS_WITH_TEXT = 48;
const MOST_OWNERS_NAMED = 3;
// A large pool scrolls to the first block of the first of these kinds that it has.
const MOST_TELLING = [".chosen:not(.shared)", ".chosen", ".held, .shared"];

// A real pool has thousands of blocks, and a short run touches few. We show only those.
function blocksToShow(run) {
  const blocks = new Set();
  if (run.num_blocks <= MOST_BLOCKS_WITH_TEXT) {
    for (let block = 0; block < run.num_blocks; block++) blocks.add(block);
  }
  for (const step of run.steps) {
    for (const block of Object.values(step.block_tables).flat()) blocks.add(block);
    for (const block of Object.keys(step.newly_leaked)) blocks.add(Number(block));
  }
  return [...blocks].sort((a, b) => a - b);
}

function showPool(run, blocks, state, chosen) {
  const owners = new Map();
  for (const [id, table] of state.tables) {
    for (const block of table) {
      if (!owners.has(block)) owners.set(block, []);
      owners.get(block).push(id);
    }
  }
  for (const block of state.leaked.keys()) owners.delete(block); // its holder ends in this step
  const hasText = blocks.length <= MOST_BLOCKS_WITH_TEXT;
  const pool = byId("pool");
  pool.className = hasText ? (run.block_size > 4 ? "large" : "") : "small";
  const boxes = blocks.map((block) => {
    return boxOf(run, block, owners.get(block) ?? [], state, chosen, hasText);
  });
  fill(pool, boxes);
  const found = MOST_TELLING.map((selector) => pool.querySelector(selector));
  reveal(pool, found.find(Boolean));

  const numShared = [...owners.values()].filter((ids) => ids.length > 1).length;
  const numCached = pool.querySelectorAll(".cached").length;
  const numFree = run.num_blocks - owners.size - state.leaked.size;
  const counts = [`${owners.size} held (${numShared} shared)`];
  counts.push(`${numFree} free (${numCached} cached)`);
  if (state.leaked.size) counts.push(`${state.leaked.size} leaked`);
  byId("pool-counts").textContent = counts.join(", ");
  const numHidden = run.num_blocks - blocks.length;
  byId("pool-rest").textContent =
    numHidden > 0 ? `Not shown: ${counted(numHidden, "block")} that this run never uses.` : "";
}

function kindOf(block, owners, state) {
  if (state.leaked.has(block)) return "leaked";
  if (owners.length > 1) return "shared";
  if (owners.length === 1) return "held";
  return state.cached.has(block) ? "cached" : "empty";
}

// The owners' names, or their number if there is no room. The chosen request's stands out.
function nameTags(owners, chosen, most) {
  const tag = (text, isChosen) => element("b", isChosen ? "mine" : "", text);
  if (owners.length > most) return [tag(`×${owners.length}`, owners.includes(chosen.request))];
  return owners.map((id) => tag(`r${id}`, id === chosen.request));
}

function boxOf(run, block, owners, state, chosen, hasText) {
  const kind = kindOf(block, owners, state);
  const lastHolder = state.leaked.get(block) ?? null;
  const named = lastHolder === null ? owners : [lastHolder];
  const tags = named.length ? nameTags(named, chosen, hasText ? MOST_OWNERS_NAMED : 1) : [kind];
  if (lastHolder !== null && hasText) tags.unshift("leaked ");
  const number = element("span", "", String(block));
  const head = element("div", "head", number, element("span", "owners", ...tags));
  const box = element("div", `block ${kind}`, head);
  box.classList.toggle("chosen", named.includes(chosen.request));
  if (named.length) {
    // Each click on a shared block chooses its next owner.
    box.dataset.request = named[(named.indexOf(chosen.request) + 1) % named.length];
  }

  const slots = kind === "empty" ? [] : (state.slots.get(block) ?? []).filter(Boolean);
  const texts = runningTexts(slots);
  const whose = lastHolder === null ? namesOf(owners) : `leaked, last held by r${lastHolder}`;
  box.title = `Block ${block}: ${whose || kind}\n${texts.join("")}`;
  if (hasText) {
    const tokens = slots.map(({ step }, place) => {
      return fill(element("span", step === chosen.step ? "fresh" : ""), visible(texts[place]));
    });
    box.append(element("bdi", "contents", ...tokens));
  }
  const gauge = element("div", "gauge");
  gauge.style.width = `${(100 * slots.length) / run.block_size}%`;
  box.append(gauge);
  return box;
}

// A part of a character needs its mark only at the end, since the next token's text completes it.
function runningTexts(slots) {
  return slots.map(({ text }, place) => {
    return place === slots.length - 1 ? mended(text) : mended(text.replace(/\ufffd+$/, ""));
  });
}
