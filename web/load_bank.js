// Gives Load Bank an upload button, and clears a preview that no longer shows the selected file.
import { api } from "../../scripts/api.js"
import { app } from "../../scripts/app.js"

const NODE_TYPE = "TemporalIDLoadBank"
const SUFFIX = ".safetensors"

function clearPreview(node) {
  delete app.nodeOutputs[node.graph.isRootGraph ? node.id : `${node.graph.id}:${node.id}`]
  node.imgs = node.images = undefined
  node.setDirtyCanvas(true, true)
}

// Return the file's name in `bank_name`. The server numbers a name that another file has.
async function uploadBank(file) {
  if (!file.name.endsWith(SUFFIX)) throw new Error(`A bank is a ${SUFFIX} file from Save Bank.`)
  const body = new FormData()
  body.append("image", file)
  body.append("subfolder", "banks")
  const response = await api.fetchApi("/upload/image", { method: "POST", body })
  if (response.status === 413) {
    throw new Error("It is over ComfyUI's --max-upload-size. Copy it to models/temporal_id/banks.")
  }
  if (!response.ok) throw new Error(`The server answered ${response.status}.`)
  return `input/${(await response.json()).name}`
}

function chooseBank(node, combo) {
  const input = Object.assign(document.createElement("input"), { type: "file", accept: SUFFIX })
  input.onchange = async () => {
    const [file] = input.files
    try {
      const name = await uploadBank(file)
      combo.options.values = [...new Set([...combo.options.values, name])]
      if (combo.value !== name) clearPreview(node)
      combo.value = name
      node.setDirtyCanvas(true, true)
    } catch (error) {
      const summary = `${file.name} was not uploaded`
      app.extensionManager.toast.add({ severity: "error", summary, detail: error.message })
    }
  }
  input.click()
}

app.registerExtension({
  name: "TemporalID.LoadBank",

  setup() {
    api.addEventListener("execution_error", ({ detail }) => {
      // An execution id lists the subgraph nodes that contain the node, as in "12:5".
      let node = { subgraph: app.rootGraph }
      for (const id of String(detail.node_id).split(":")) node = node?.subgraph?.getNodeById(id)
      if (detail.node_type === NODE_TYPE && node?.comfyClass === NODE_TYPE) clearPreview(node)
    })
  },

  nodeCreated(node) {
    if (node.comfyClass !== NODE_TYPE) return
    const combo = node.widgets.find((widget) => widget.name === "bank_name")
    const callback = combo.callback
    combo.callback = function (...args) {
      if (node.graph) clearPreview(node)
      return callback?.apply(this, args)
    }
    const onClick = () => chooseBank(node, combo)
    node.addWidget("button", "upload bank", null, onClick, { serialize: false }).serialize = false
  },
})
