// Tells each framed timeline the site's theme, and makes the frame as high as the timeline.
// The timeline's side of this is docs/examples/steps/web/frame.js.

function joinTheTimeline(frame) {
  function tellTheme() {
    const theme = getComputedStyle(frame).colorScheme; // which site.css sets by Furo's toggle
    frame.contentWindow.postMessage({ theme }, "*");
  }

  // The timeline takes a moment to start listening. Then it answers with its height.
  const asking = setInterval(tellTheme, 50);
  window.addEventListener("message", (event) => {
    if (event.source !== frame.contentWindow || !event.data?.timelineHeight) return;
    if (!frame.style.height) tellTheme(); // It may have spoken first, without having heard.
    clearInterval(asking);
    frame.style.height = `${event.data.timelineHeight}px`;
  });
  new MutationObserver(tellTheme).observe(document.body, { attributeFilter: ["data-theme"] });
}

document.querySelectorAll("iframe.timeline").forEach(joinTheTimeline);
