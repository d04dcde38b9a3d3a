// Review marks: the user's decisions to exclude or include scans, which become the file for --qc.
// Each has its own localStorage key, by scan ID, so reruns and other tabs do not overwrite it.
"use strict";

class ReviewMarks {
  #prefix = `segment qc ${JSON.stringify(location.pathname)} `;
  #marks = new Map(); // by row index: the reason for exclusion, or null to include
  #scans;

  constructor(scans, onExternalChange) {
    this.#scans = scans;
    this.#load();
    addEventListener("storage", () => {
      this.#load();
      onExternalChange();
    });
  }

  // Storage can be disabled or full; marks then last as long as the page.
  #useStorage(action) {
    try {
      action(localStorage);
    } catch (error) {
      if (!(error instanceof DOMException)) throw error;
    }
  }

  #load() {
    this.#useStorage((storage) => this.#scans.scan_id.forEach((id, index) => {
      const stored = storage.getItem(this.#prefix + id);
      if (stored === null) this.#marks.delete(index);
      else this.#marks.set(index, JSON.parse(stored));
    }));
  }

  #getReportedReason(index) {
    return this.#scans.status[index] === "excluded" ? this.#scans.message[index] : null;
  }

  // The reason for which a scan is excluded; null if it is included.
  getReason(index) {
    return this.#marks.has(index) ? this.#marks.get(index) : this.#getReportedReason(index);
  }

  setReason(index, reason) {
    const key = this.#prefix + this.#scans.scan_id[index];
    if (reason === this.#getReportedReason(index)) {
      this.#marks.delete(index);
      this.#useStorage((storage) => storage.removeItem(key));
    } else {
      this.#marks.set(index, reason);
      this.#useStorage((storage) => storage.setItem(key, JSON.stringify(reason)));
    }
  }

  // The rows whose mark the cohort's tables do not yet reflect.
  listPending() {
    return [...this.#marks.keys()].filter((index) => this.getReason(index) !== this.#getReportedReason(index));
  }

  discardPending() {
    for (const index of this.listPending()) this.setReason(index, this.#getReportedReason(index));
  }

  formatTsv() {
    const quote = (text) => (/["\t\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text);
    const lines = this.#scans.scan_id.map((id, index) => {
      const reason = this.getReason(index);
      return `${id}\t${reason === null ? "yes" : "no"}\t${quote(reason || "n/a")}\n`;
    });
    return `scan_id\tinclude\treason\n${lines.join("")}`;
  }
}
