// The region search, the copy button and the cohort status of a scan's report.
"use strict";

document.getElementById("search").addEventListener("input", ({ target }) => {
  const words = target.value.toLowerCase().split(/[\s_]+/);
  for (const table of document.querySelectorAll("#regions table")) {
    const rows = [...table.tBodies[0].rows];
    for (const row of rows) {
      const name = row.cells[0].textContent.toLowerCase();
      row.classList.toggle("filtered", !words.every((word) => name.includes(word)));
    }
    table.classList.toggle("filtered", rows.every((row) => row.matches(".filtered")));
  }
});

document.getElementById("copy").addEventListener("click", ({ target }) => {
  getSelection().selectAllChildren(document.getElementById("methods"));
  // navigator.clipboard is undefined in a page served over plain HTTP.
  target.textContent = document.execCommand("copy") ? "Copied" : "Selected";
});

// The cohort's message includes the scan's own flags, which are listed below it.
for (const message of document.querySelectorAll("#cohort-status .message")) {
  for (const code of document.querySelectorAll("#flags code")) {
    message.textContent = message.textContent.replace(code.nextSibling.textContent.trim(), "");
  }
}
