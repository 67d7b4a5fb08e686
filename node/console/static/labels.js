// Positions the marks' labels so that none covers a mark or another label. Rectangles are in screen pixels.

const LABEL_HEIGHT = 15;
const CHARACTER_WIDTH = 7;
const LABEL_PADDING = 8;
const OUTLINE_MARGIN = 5;
const DISTANCES = [0, 10, 22, 36, 54, 76];
/** Steps of [outward, down], in order of preference. */
const DIRECTIONS = [[1, 0], [1, -1], [1, 1], [-1, 0], [-1, -1], [-1, 1], [0, -1], [0, 1]];

function intersects(a, b) {
  return a.x < b.x + b.width && b.x < a.x + a.width && a.y < b.y + b.height && b.y < a.y + a.height;
}

function addMargin({ x, y, width, height }, margin) {
  return { x: x - margin, y: y - margin, width: width + 2 * margin, height: height + 2 * margin };
}

function* listCandidates(outline, width, outward) {
  for (const distance of DISTANCES) {
    for (const [stepX, stepY] of DIRECTIONS) {
      const x = outline.x + (outline.width - width) / 2 + stepX * outward * ((outline.width + width) / 2 + distance + 0.5);
      const y = outline.y + (outline.height - LABEL_HEIGHT) / 2 + stepY * ((outline.height + LABEL_HEIGHT) / 2 + distance + 0.5);
      yield { x, y, width, height: LABEL_HEIGHT, distance };
    }
  }
}

/** Return a rectangle for the `text` of each of `items` beside its `rect`, or null where the stage has no room. */
export function layOutLabels(items, stageWidth, stageHeight) {
  const stage = { x: 0, y: 0, width: stageWidth, height: stageHeight };
  const outlines = items.map(({ rect }) => addMargin(rect, OUTLINE_MARGIN));
  const obstacles = outlines.filter((outline) => intersects(outline, stage));
  return items.map(({ rect, text }, index) => {
    if (!text || !intersects(rect, stage)) return null;
    const outward = rect.x + rect.width / 2 < stageWidth / 2 - rect.width ? -1 : 1;
    for (const label of listCandidates(outlines[index], LABEL_PADDING + CHARACTER_WIDTH * text.length, outward)) {
      const isOnStage = label.x >= 0 && label.y >= 0 && label.x + label.width <= stageWidth && label.y + label.height <= stageHeight;
      if (isOnStage && !obstacles.some((obstacle) => intersects(obstacle, label))) {
        obstacles.push(label);
        return label;
      }
    }
    return null;
  });
}
