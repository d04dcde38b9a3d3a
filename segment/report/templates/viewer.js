// The slice viewer: three orthogonal views of the volume that `viewer.py` encodes.
// Voxel indices are [superior, anterior, right].
"use strict";

(async () => {
  const REGION_ZOOM_FILL = 0.35; // the fraction of a view's width that a selected region spans
  const ALWAYS_NAMED_LAYERS = ["structures", "tissues", "lobes", "custom"];
  const data = readJson("slices"), { shape, views, layers, volumes } = data;
  const viewer = document.getElementById("viewer");
  const controls = Object.fromEntries(
    [...viewer.querySelectorAll(".controls [name]")].map((control) => [control.name, control]));
  const readout = document.getElementById("readout");
  const crosshair = views.map((view) => view.index);
  const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
  let selectedLabel = 0;

  async function decodeScan({ url, column_count }) {
    const image = createHtml("img", { src: url });
    await image.decode();
    const context = createHtml("canvas", { width: image.width, height: image.height }).getContext("2d");
    context.drawImage(image, 0, 0);
    const pixels = context.getImageData(0, 0, image.width, image.height).data;
    return ([z, y, x]) => {
      const row = Math.floor(z / column_count) * shape[1] + y;
      return pixels[4 * (row * image.width + (z % column_count) * shape[2] + x)];
    };
  }

  async function decodeLabels(volume) {
    const bytes = Uint8Array.from(atob(volume.data), (character) => character.charCodeAt(0));
    const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
    const buffer = await new Response(stream).arrayBuffer();
    const values = volume.item_size === 1 ? new Uint8Array(buffer) : new Uint16Array(buffer);
    const [, height, width] = volume.shape;
    for (let start = 0; start < values.length; start += height * width) {
      for (let i = start + width; i < start + height * width; i++) values[i] ^= values[i - width];
    }
    volume.values = values;
  }

  function getValue({ values, stride, shape: [, height, width] }, [z, y, x]) {
    return values[(((z / stride) | 0) * height + ((y / stride) | 0)) * width + ((x / stride) | 0)];
  }

  const isInMask = (voxel) => getValue(volumes.anatomy, voxel) > 0;

  function getLabel(layer, voxel) {
    const value = isInMask(voxel) ? getValue(volumes[layer.volume], voxel) : 0;
    return layer.lookup ? layer.lookup[value] : value;
  }

  // The values of `getVoxelValue` in the view's current slice, row by row from the top.
  function extractSlice(view, getVoxelValue) {
    const [, up, across] = view.axes, voxel = [...crosshair];
    const values = new Uint16Array(view.width * view.height);
    for (let i = 0; i < values.length; i++) {
      voxel[up] = view.height - 1 - Math.floor(i / view.width);
      voxel[across] = i % view.width;
      values[i] = getVoxelValue(voxel);
    }
    return values;
  }

  function paintSlice(view, context, values, getRgba) {
    const pixels = new ImageData(view.width, view.height);
    values.forEach((value, i) => pixels.data.set(getRgba(value), 4 * i));
    const canvas = createHtml("canvas", { width: view.width, height: view.height });
    canvas.getContext("2d").putImageData(pixels, 0, 0);
    context.drawImage(canvas, 0, 0);
  }

  // For each label, the edges between its voxels and any others.
  function traceBoundaries({ width, height }, labels) {
    const paths = new Map();
    const read = (x, y) => (x >= 0 && x < width && labels[y * width + x]) || 0;
    for (let y = 0; y <= height; y++) {
      for (let x = 0; x <= width; x++) {
        for (const [dx, dy] of [[1, 0], [0, 1]]) {
          const pair = [read(x, y), read(x - dy, y - dx)];
          if (pair[0] === pair[1]) continue;
          for (const label of pair.filter(Boolean)) {
            if (!paths.has(label)) paths.set(label, new Path2D());
            paths.get(label).moveTo(x, y);
            paths.get(label).lineTo(x + dx, y + dy);
          }
        }
      }
    }
    return paths;
  }

  // The crosshair in slice coordinates: voxels from the left and from the top.
  function getCrosshairPoint(view) {
    return [crosshair[view.axes[2]] + 0.5, view.height - crosshair[view.axes[1]] - 0.5];
  }

  // The matrix from slice coordinates to canvas pixels, zoomed about the view's centre.
  function computeTransform(view) {
    const zoom = controls.zoom.valueAsNumber, sizes = [view.width, view.height];
    const [left, top] = sizes.map((size, i) =>
      clamp(view.centre[i] - size / zoom / 2, 0, size - size / zoom));
    const [sx, sy] = [view.canvas.width / view.width, view.canvas.height / view.height];
    return new DOMMatrix().scale(zoom * sx, zoom * sy).translate(-left, -top);
  }

  function drawView(view) {
    const { canvas } = view, layer = layers[controls.layer.value], axis = view.axes[0];
    view.slider.value = crosshair[axis];
    const mm = Math.round((crosshair[axis] - (shape[axis] - 1) / 2) * data.spacing_mm[axis]);
    view.caption.value = mm ? `${Math.abs(mm)} mm ${view.directions[+(mm > 0)]}` : "at the centre";
    if (!canvas.clientWidth) return;
    canvas.width = Math.round(canvas.clientWidth * devicePixelRatio);
    canvas.height = Math.round((canvas.width * view.size_mm[1]) / view.size_mm[0]);
    const context = canvas.getContext("2d"), transform = computeTransform(view);
    const gain = controls.brightness.valueAsNumber;
    context.setTransform(transform);
    context.imageSmoothingQuality = "high";
    paintSlice(view, context, extractSlice(view, getIntensity), (grey) =>
      [gain * grey, gain * grey, gain * grey, 255]);
    const labels = extractSlice(view, (voxel) => (layer ? getLabel(layer, voxel) : 0));
    if (layer && !controls.outlines.checked) {
      context.globalAlpha = controls.opacity.valueAsNumber;
      context.imageSmoothingEnabled = false;
      paintSlice(view, context, labels, (label) => layer.rgba[label]);
    }

    // Paths are transformed before stroking, so that their width is independent of the zoom.
    context.resetTransform();
    context.globalAlpha = 1;
    function strokePath(path, colour, width = 1.25) {
      if (!path) return;
      const transformed = new Path2D();
      transformed.addPath(path, transform);
      Object.assign(context, { strokeStyle: colour, lineWidth: width * devicePixelRatio });
      context.stroke(transformed);
    }
    const boundaries = traceBoundaries(view, labels);
    if (controls.outlines.checked) {
      // Lower labels are drawn last, so that deep structures are not hidden by the cortex.
      for (const label of [...boundaries.keys()].sort((a, b) => b - a)) {
        strokePath(boundaries.get(label), layer.colours[label - 1]);
      }
    }
    strokePath(boundaries.get(selectedLabel), "#000", 3);
    strokePath(boundaries.get(selectedLabel), "#fff");
    if (controls.mask.checked) {
      strokePath(traceBoundaries(view, extractSlice(view, isInMask)).get(1), data.outline_colour);
    }
    if (controls.crosshair.checked) {
      const [x, y] = getCrosshairPoint(view), gap = 4;
      const lines = `M0 ${y}H${x - gap}M${x + gap} ${y}H${view.width}` +
        `M${x} 0V${y - gap}M${x} ${y + gap}V${view.height}`;
      strokePath(new Path2D(lines), "#56b4e9b0");
    }
  }

  function describeVoxel(voxel) {
    const names = Object.entries(layers)
      .filter(([key]) => ALWAYS_NAMED_LAYERS.includes(key) || key === controls.layer.value)
      .map(([, layer]) => layer.names[getLabel(layer, voxel) - 1]);
    readout.textContent = [...new Set(names.filter(Boolean))].join(" · ") || "Outside the mask";
  }

  // Every view except `fixedView` is panned to the crosshair.
  function drawViews(fixedView) {
    for (const view of views) {
      if (view !== fixedView) view.centre = getCrosshairPoint(view);
      drawView(view);
    }
    describeVoxel(crosshair);
  }

  function getPointerVoxel(view, event) {
    const box = view.canvas.getBoundingClientRect(), scale = view.canvas.width / box.width;
    const pixel = { x: (event.clientX - box.left) * scale, y: (event.clientY - box.top) * scale };
    const { x, y } = computeTransform(view).inverse().transformPoint(pixel);
    return crosshair
      .with(view.axes[1], clamp(view.height - 1 - Math.floor(y), 0, view.height - 1))
      .with(view.axes[2], clamp(Math.floor(x), 0, view.width - 1));
  }

  function findVoxels(layer, label) {
    const { values, stride, shape: [, height, width] } = volumes[layer.volume], voxels = [];
    for (let i = 0; i < values.length; i++) {
      if ((layer.lookup ? layer.lookup[values[i]] : values[i]) !== label) continue;
      const row = Math.floor(i / width);
      voxels.push([Math.floor(row / height) * stride, (row % height) * stride, (i % width) * stride]);
    }
    return voxels;
  }

  // Outline a label, zoom to it, and move the crosshair to its voxel nearest to its centroid.
  function selectRegion(layerKey, label) {
    [controls.layer.value, selectedLabel] = [layerKey, label];
    const layer = layers[layerKey], voxels = findVoxels(layer, label);
    if (voxels.length) {
      const centroid = shape.map((_, a) => voxels.reduce((sum, v) => sum + v[a], 0) / voxels.length);
      const getDistance = (voxel) =>
        Math.hypot(...voxel.map((index, a) => (index - centroid[a]) * data.spacing_mm[a]));
      let [nearestMm, farthestMm] = [Infinity, 1];
      for (const voxel of voxels) {
        const mm = getDistance(voxel);
        if (mm < nearestMm) Object.assign(crosshair, voxel);
        [nearestMm, farthestMm] = [Math.min(nearestMm, mm), Math.max(farthestMm, mm)];
      }
      controls.zoom.value = Math.min((REGION_ZOOM_FILL * views[2].size_mm[0]) / farthestMm, 4);
    }
    drawKey();
    drawViews();
    if (!voxels.length) readout.textContent = `${layer.names[label - 1]} has no displayed voxel`;
  }

  function drawKey() {
    const layerKey = controls.layer.value, { names = [], colours } = layers[layerKey] ?? {};
    const buttons = names.flatMap((name, i) => {
      const swatch = createHtml("i", { style: `background: ${colours[i]}` });
      const attributes = { "data-layer": layerKey, "data-label": i + 1, "aria-pressed": i + 1 === selectedLabel };
      return name ? [createHtml("button", attributes, swatch, name)] : [];
    });
    document.getElementById("key").replaceChildren(...buttons);
  }

  const [getIntensity] = await Promise.all([decodeScan(data.scan), ...Object.values(volumes).map(decodeLabels)]);
  for (const layer of Object.values(layers)) {
    const parseColour = (colour) => [...colour.match(/\w\w/g).map((pair) => parseInt(pair, 16)), 255];
    layer.rgba = [[0, 0, 0, 0], ...layer.colours.map(parseColour)];
  }
  viewer.querySelectorAll(".views figure").forEach((figure, i) => {
    const view = views[i];
    [view.canvas, view.slider, view.caption] = figure.querySelectorAll("canvas, input, output");
    [view.height, view.width] = view.axes.slice(1).map((axis) => shape[axis]);
    view.slider.addEventListener("input", () => {
      crosshair[view.axes[0]] = view.slider.valueAsNumber;
      drawViews();
    });
    for (const type of ["pointerdown", "pointermove"]) {
      view.canvas.addEventListener(type, (event) => {
        const voxel = getPointerVoxel(view, event);
        if (event.buttons !== 1) return describeVoxel(voxel);
        Object.assign(crosshair, voxel);
        drawViews(view);
      });
    }
    view.canvas.addEventListener("pointerleave", () => describeVoxel(crosshair));
  });
  viewer.querySelector(".controls").addEventListener("input", ({ target }) => {
    if (target === controls.layer) {
      selectedLabel = 0;
      drawKey();
      describeVoxel(crosshair);
    }
    if (target === controls.zoom) drawViews();
    else views.forEach(drawView);
  });
  document.addEventListener("click", (event) => {
    const link = event.target.closest("[data-layer]");
    if (!link) return;
    event.preventDefault();
    selectRegion(link.dataset.layer, Number(link.dataset.label));
    viewer.scrollIntoView({ block: "nearest" });
  });
  addEventListener("resize", () => views.forEach(drawView));
  drawKey();
  drawViews();
  viewer.dataset.ready = "true";
})();
