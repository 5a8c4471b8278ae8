// On a phone the contents lie in a drawer, which the theme leaves open over the section that was chosen.
document.addEventListener("click", (event) => event.target.closest("a")?.closest("dialog")?.close());
