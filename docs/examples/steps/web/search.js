// Finds a request by its name, such as r17, or by some text of its prompt or its reply.

const FEW_REQUESTS = 8; // so few are all in view, and need no search

class Search {
  constructor(run, goToRequest) {
    this.requests = run.requests;
    this.goToRequest = goToRequest;
    this.matches = [];
    this.place = 0;
    byId("search").hidden = run.requests.length <= FEW_REQUESTS;
    byId("query").addEventListener("input", () => this.find(byId("query").value));
    byId("query").addEventListener("keydown", (event) => {
      if (event.key === "Enter") this.show(this.place + (event.shiftKey ? -1 : 1));
      if (event.key === "Escape") this.leave(event);
    });
  }

  find(query) {
    const wanted = query.trim().toLowerCase();
    this.matches = wanted ? matchesOf(wanted, this.requests) : [];
    byId("matches").textContent = wanted ? "no match" : "";
    this.show(0);
  }

  show(place) {
    const count = this.matches.length;
    if (count === 0) return;
    this.place = (place + count) % count;
    byId("matches").textContent = `${this.place + 1} of ${count}`;
    this.goToRequest(this.matches[this.place].id);
  }

  // The left and right keys then go from step to step again.
  leave(event) {
    event.preventDefault(); // which would clear the box
    byId("chart").focus({ preventScroll: true });
  }
}

function matchesOf(wanted, requests) {
  const named = requests.filter((request) => `r${request.id}` === wanted);
  if (named.length) return named;
  const having = (part) => requests.filter((each) => each[part].toLowerCase().includes(wanted));
  const found = new Set([...having("label"), ...having("reply")]);
  // The whole prompt is the last resort, since a chat template's words are in every request's.
  return found.size ? [...found] : having("prompt");
}
