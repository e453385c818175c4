// In a lesson the page lies in a frame. It takes the site's theme, and tells the site its height.
// The two talk by messages, since a browser keeps files on a disk from looking into each other.

function joinTheSite() {
  if (window.parent === window) return;

  window.addEventListener("message", (event) => {
    if (event.source !== window.parent || !event.data?.theme) return;
    document.documentElement.style.colorScheme = event.data.theme;
    tellHeight();
  });
  new ResizeObserver(tellHeight).observe(document.body);
  tellHeight(); // since the observer is silent while the frame is off the screen
}

function tellHeight() {
  const height = Math.ceil(document.body.getBoundingClientRect().height);
  window.parent.postMessage({ timelineHeight: height }, "*");
}
