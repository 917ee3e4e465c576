// Shows the results that the editor does not render: a node's text, and Identity Report's chart.
import { app } from "../../scripts/app.js"

const WIDGET_NAME = "result-preview"
const LINE_HEIGHT = 15
const COLUMN_WIDTH = 7
const PADDING = 36
const MAX_VISIBLE_LINES = 24

// By node id, the key of the UI output that holds its text.
const TEXT_KEYS = {
  TemporalIDCalibrate: "text",
  TemporalIDEncode: "warnings",
  TemporalIDSaveBank: "text",
  TemporalIDWriteMemory: "text",
}
// A table keeps its columns, and widens its node. Any other text wraps.
const TABLE_NODE = "TemporalIDCalibrate"

function addTextWidget(node) {
  const element = document.createElement("pre")
  const isTable = node.comfyClass === TABLE_NODE
  element.className = "temporal-id-result"
  element.style.cssText = `margin: 0; overflow: auto; font: 11px/${LINE_HEIGHT}px monospace;
    color: var(--input-text); white-space: ${isTable ? "pre" : "pre-wrap"}; user-select: text;
    overflow-wrap: anywhere; contain: inline-size`
  const getHeight = () => {
    const columnCount = isTable ? Infinity : (node.size[0] - PADDING) / COLUMN_WIDTH
    const lines = element.textContent.split("\n")
    const lineCount = lines.reduce((sum, x) => sum + 1 + Math.floor(x.length / columnCount), 0)
    return LINE_HEIGHT * Math.min(lineCount, MAX_VISIBLE_LINES) + PADDING
  }
  const options = { serialize: false, getMinHeight: getHeight, getMaxHeight: getHeight }
  const widget = node.addDOMWidget(WIDGET_NAME, "temporal-id-result", element, options)
  widget.serialize = false
  return widget
}

function showText(node, output) {
  const text = output?.[TEXT_KEYS[node.comfyClass]]?.join("\n")
  const widget = node.widgets?.find((x) => x.name === WIDGET_NAME)
  if (text) {
    const { element } = widget ?? addTextWidget(node)
    element.textContent = text
    if (node.comfyClass === TABLE_NODE) {
      const columnCount = Math.max(...text.split("\n").map((line) => line.length))
      node.setSize([Math.max(node.size[0], COLUMN_WIDTH * columnCount + PADDING), node.size[1]])
    }
    node.expandToFitContent()
  } else if (widget) {
    node.removeWidget(widget)
  }
  node.setDirtyCanvas(true, true)
}

app.registerExtension({
  name: "TemporalID.NodeResults",

  // The editor drops an output that arrives before its request returns, as a cached one does.
  setup() {
    app.api.addEventListener("executed", ({ detail }) => {
      const node = app.rootGraph.getNodeById(detail.node)
      const isOwnNode = node?.comfyClass?.startsWith("TemporalID")
      if (!isOwnNode || detail.workflow_id !== app.rootGraph.id || app.nodeOutputs[node.id]) return
      app.nodeOutputs[node.id] = detail.output
      showText(node, detail.output)
    })
  },

  nodeCreated(node) {
    // Nodes 2.0 otherwise expects a video from any node that has a VIDEO input.
    if (node.comfyClass === "TemporalIDReport") node.previewMediaType = "image"
    if (!(node.comfyClass in TEXT_KEYS)) return
    const onExecuted = node.onExecuted
    node.onExecuted = function (output) {
      onExecuted?.call(this, output)
      showText(this, output)
    }
  },

  // The editor rebuilds its nodes, and restores their outputs, when the user returns to a tab.
  onNodeOutputsUpdated(outputs) {
    for (const graph of [app.rootGraph, ...app.rootGraph.subgraphs.values()]) {
      for (const node of graph.nodes.filter((x) => x.comfyClass in TEXT_KEYS)) {
        showText(node, outputs[graph.isRootGraph ? node.id : `${graph.id}:${node.id}`])
      }
    }
  },
})
