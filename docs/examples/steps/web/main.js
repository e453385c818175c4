// Unpacks the recording, and shows it.

async function unpack(base64) {
  const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  const unzipped = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Response(unzipped).json();
}

function showFailure(failure) {
  byId("failure").hidden = false;
  fill(byId("failure-summary"), [quoted(failure.summary)]);
  byId("traceback").textContent = failure.traceback;
}

// Without steps, as when the engine did not start, a traceback is all that there is to see.
function showOnlyTheFailure() {
  for (const part of document.querySelectorAll("nav, main, #failure-step")) part.hidden = true;
  byId("traceback").parentNode.open = true;
}

const run = await unpack(byId("run").textContent);
document.title = run.title;
byId("title").textContent = run.title;
if (run.failure) showFailure(run.failure);
if (run.steps.length) new Timeline(run);
else showOnlyTheFailure();
joinTheSite();
