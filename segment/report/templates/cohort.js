// The cohort's table, with its filters, sorting and pagination. Scans are identified by row index.
"use strict";

(() => {
  const PAGE_ROW_COUNT = 50, DEFAULT_MEASURE_COUNT = 3, MAX_PRINTED_THUMBNAILS = 200;
  const MIN_SUBSTRING_LENGTH = 3; // a shorter query, such as "M", must match a whole word
  const data = readJson("cohort"), { scans } = data;
  const getElement = (id) => document.getElementById(id);
  const allIndices = [...scans.scan_id.keys()];
  const getLevel = (grouping, i) => grouping.levels[grouping.codes[i]] ?? null;
  const collator = new Intl.Collator(undefined, { numeric: true });
  const sort = { title: "Status", sign: 1 };
  const marks = new ReviewMarks(scans, drawAll);
  const isIncluded = (i) => marks.getReason(i) === null;
  let pageIndex = 0, isPrinting = false;

  // Each filter is a <select> over the values that `getValues` returns for the scans.
  const filters = [
    { title: "Status", getValues: (i) => [scans.status[i]] },
    { title: "Flag", getValues: (i) => scans.flags[i] },
    ...data.groupings.map((g) => ({ title: g.name, getValues: (i) => [getLevel(g, i) ?? "n/a"] })),
  ].flatMap((filter) => {
    const values = [...new Set(allIndices.flatMap(filter.getValues))].sort(collator.compare);
    if (!values.length) return [];
    const options = ["any", ...values].map((value) => createHtml("option", {}, value));
    const select = createHtml("select", { "aria-label": `Filter by ${filter.title}` }, ...options);
    getElement("filters").append(createHtml("label", {}, filter.title, select));
    return [{ ...filter, select, getSelected: () => values[select.selectedIndex - 1] }];
  });

  const searchTexts = allIndices.map((i) =>
    [scans.scan_id[i], scans.participant_id[i], scans.message[i], ...scans.flags[i],
      ...data.groupings.map((grouping) => getLevel(grouping, i))].join("\n").toLowerCase());

  function filterScans() {
    const query = getElement("search").value.trim().toLowerCase();
    const isSubstring = !query || query.length >= MIN_SUBSTRING_LENGTH;
    const matchesQuery = (i) => isSubstring
      ? searchTexts[i].includes(query)
      : searchTexts[i].split(/[\s_-]/).includes(query) || (/\d/.test(query) && scans.scan_id[i].includes(query));
    const active = filters.filter((filter) => filter.select.selectedIndex > 0);
    return allIndices.filter((i) =>
      matchesQuery(i) && active.every((filter) => filter.getValues(i).includes(filter.getSelected())));
  }

  const createNote = (text) => (text ? [createHtml("p", { class: "note" }, text)] : []);

  function createIncludeCell(i, row) {
    row.classList.toggle("excluded", !isIncluded(i));
    if (isPrinting) return [isIncluded(i) ? "yes" : "no", ...createNote(marks.getReason(i))];
    const id = scans.scan_id[i];
    const checkbox = createHtml("input", { type: "checkbox", "aria-label": `Include ${id}` });
    const reason = createHtml("input", { type: "text", placeholder: "Reason", "aria-label": `Reason for ${id}` });
    checkbox.checked = isIncluded(i);
    reason.value = marks.getReason(i) ?? "";
    for (const input of [checkbox, reason]) {
      input.addEventListener("input", () => {
        marks.setReason(i, checkbox.checked ? null : reason.value);
        row.classList.toggle("excluded", !checkbox.checked);
        drawMarkCount();
        if (input === checkbox) drawCharts();
      });
    }
    return [checkbox, reason];
  }

  function createScanCell(i, showThumbnail) {
    const id = scans.scan_id[i];
    const createLink = (content) =>
      scans.report[i] ? createHtml("a", { href: scans.report[i], target: "_blank" }, content) : content;
    const cell = [createLink(id), ...createNote(!id.includes(scans.participant_id[i]) && scans.participant_id[i])];
    if (scans.thumbnail[i] && showThumbnail) {
      const loading = isPrinting ? "eager" : "lazy";
      cell.push(createLink(createHtml("img", { loading, src: scans.thumbnail[i], alt: `Outline of ${id}` })));
    }
    return cell;
  }

  function createStatusCell(i) {
    return [
      createHtml("span", { class: `status ${scans.status[i]}` }, scans.status[i]),
      ...scans.flags[i].flatMap((code) => [" ", createHtml("code", {}, code)]),
      ...createNote(scans.message[i]),
    ];
  }

  function buildColumns(showThumbnails) {
    const selectedMeasure = data.measures[getElement("measure")?.selectedIndex];
    const measures = new Set([...data.measures.slice(0, DEFAULT_MEASURE_COUNT), selectedMeasure]);
    const grouping = data.groupings[getElement("group")?.value];
    return [
      { title: "Include", isText: true, getValue: (i) => +isIncluded(i), createCell: createIncludeCell },
      { title: "Scan", isText: true, getValue: (i) => scans.scan_id[i], createCell: (i) => createScanCell(i, showThumbnails) },
      { title: "Status", isText: true, getValue: (i) => i, createCell: createStatusCell },
      ...(grouping ? [{ title: grouping.name, isText: true, getValue: (i) => getLevel(grouping, i) }] : []),
      ...(data.ages ? [{ title: "Age", getValue: (i) => data.ages[i] }] : []),
      ...[...measures].filter(Boolean).map(({ name, values, texts }) =>
        ({ title: name, getValue: (i) => values[i], createCell: texts && ((i) => [texts[i]]) })),
    ];
  }

  // Missing values come last in either direction.
  function compareValues(a, b) {
    if (a === null || b === null) return (a === null) - (b === null);
    return sort.sign * (typeof a === "string" ? collator.compare(a, b) : a - b);
  }

  function createHeading({ title, isText }) {
    const content = isPrinting ? title : createHtml("button", {}, title);
    const cell = createHtml("th", { class: isText ? "text" : "" }, content);
    if (title === sort.title) cell.ariaSort = sort.sign > 0 ? "ascending" : "descending";
    cell.addEventListener("click", () => {
      Object.assign(sort, { title, sign: title === sort.title ? -sort.sign : 1 });
      drawTable(0);
      document.querySelector("#scans [aria-sort] button").focus({ preventScroll: true });
    });
    return cell;
  }

  function drawTable(newPageIndex = pageIndex) {
    pageIndex = newPageIndex;
    const indices = filterScans();
    const columns = buildColumns(!isPrinting || indices.length <= MAX_PRINTED_THUMBNAILS);
    const getKey = columns.find((column) => column.title === sort.title)?.getValue ?? ((i) => i);
    indices.sort((a, b) => compareValues(getKey(a), getKey(b)));
    const start = pageIndex * PAGE_ROW_COUNT, end = Math.min(start + PAGE_ROW_COUNT, indices.length);
    const body = createHtml("tbody");
    for (const i of isPrinting ? indices : indices.slice(start, end)) {
      const row = body.appendChild(createHtml("tr"));
      for (const { isText, getValue, createCell } of columns) {
        const content = createCell?.(i, row) ?? [getValue(i) ?? "n/a"];
        row.append(createHtml("td", { class: isText ? "text" : "" }, ...content));
      }
    }
    document.querySelector("#scans thead tr").replaceChildren(...columns.map(createHeading));
    document.querySelector("#scans tbody").replaceWith(body);
    getElement("page").value = indices.length ? `${start + 1} to ${end} of ${indices.length}` : "None found";
    getElement("printed-rows").textContent =
      indices.length < allIndices.length ? `Filtered: ${indices.length} of ${allIndices.length} scans.` : "";
    getElement("previous").disabled = pageIndex === 0;
    getElement("next").disabled = end === indices.length;
  }

  function selectScan(id) {
    getElement("search").value = id;
    for (const filter of filters) filter.select.selectedIndex = 0;
    drawTable(0);
    getElement("scans").scrollIntoView();
  }

  function drawCharts() {
    if (!data.measures.length) return;
    const measure = data.measures[getElement("measure").selectedIndex];
    const [group, site] = ["group", "site"].map((id) => data.groupings[getElement(id).value]);
    const indices = allIndices.filter((i) => measure.values[i] !== null && isIncluded(i));
    const drawInto = (id, chart) => drawChart(getElement(id), { ...chart, onSelect: selectScan });
    if (data.ages) drawInto("by-age", buildAgeChart(data, measure, group, indices));
    drawInto("by-group", buildDistributionChart(data, measure, group, indices, true));
    getElement("by-site").hidden = !site;
    if (site) drawInto("by-site", buildDistributionChart(data, measure, site, indices, false));
    else chartsByContainer.delete(getElement("by-site"));
  }

  function drawMarkCount() {
    const pendingCount = marks.listPending().length;
    const excludedCount = allIndices.filter((i) => !isIncluded(i)).length;
    getElement("marks").value = `Excluded: ${excludedCount}. Marks not yet applied: ${pendingCount}.`;
    getElement("discard").hidden = !pendingCount;
  }

  function drawAll() {
    drawMarkCount();
    drawCharts();
    drawTable();
  }

  for (const id of ["measure", "group", "site"]) getElement(id)?.addEventListener("change", drawAll);
  getElement("filters").addEventListener("input", () => drawTable(0));
  getElement("previous").addEventListener("click", () => drawTable(pageIndex - 1));
  getElement("next").addEventListener("click", () => drawTable(pageIndex + 1));
  getElement("discard").addEventListener("click", () => {
    if (confirm("Discard the marks that have not been applied with --qc?")) marks.discardPending();
    drawAll();
  });
  getElement("export").addEventListener("click", () => {
    const file = new Blob([marks.formatTsv()], { type: "text/tab-separated-values" });
    createHtml("a", { href: URL.createObjectURL(file), download: "qc.tsv" }).click();
  });
  for (const type of ["beforeprint", "afterprint"]) {
    addEventListener(type, () => {
      isPrinting = type === "beforeprint";
      drawTable();
    });
  }
  drawAll();
})();
