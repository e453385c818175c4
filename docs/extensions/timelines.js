// Tells each framed timeline the site's theme, and makes the frame as high as the timeline.
// The timeline's side of this is docs/examples/steps/web/frame.js.

function joinTheTimeline(frame) {
  function tellTheme() {
    const theme = getComputedStyle(frame).colorScheme; // which site.css sets by Furo's toggle
    frame.contentWindow.postMessage({ theme }, "*");
  }

  // Either side may start listening first. So each speaks as it starts, and the other answers.
  window.addEventListener("message", (event) => {
    if (event.source !== frame.contentWindow || !event.data?.timelineHeight) return;
    if (!frame.style.height) tellTheme();
    frame.style.height = `${event.data.timelineHeight}px`;
  });
  new MutationObserver(tellTheme).observe(document.body, { attributeFilter: ["data-theme"] });
  tellTheme();
}

document.querySelectorAll("iframe.timeline").forEach(joinTheTimeline);
