// A link to a folded function lands on the warning. Unfolding it goes on to the function.

for (const fold of document.querySelectorAll(".source details")) {
  fold.addEventListener("toggle", () => {
    const anchor = fold.querySelector("summary :target");
    if (fold.open && anchor) location.replace(`#line-${anchor.dataset.line}`);
  });
}
