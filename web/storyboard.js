// Shows a sampler's plan as a storyboard, whose buttons edit the `redo` and `pin` inputs.
import { api } from "../../scripts/api.js"
import { app } from "../../scripts/app.js"

const NODE_TYPES = ["TemporalIDSampler", "TemporalIDSamplerCustom"]
const MIN_HEIGHT = 160
const PREVIEW_SIZE = { minHeight: 160, maxHeight: 160, minWidth: 0 }
const PIN_ENTRY = /(?:shot\s*#?)?(\d+)\s*[=:]\s*([0-9a-f]{8})(?:[\s,;、]|and\b)*/gi
const REDO_ENTRY = /\b((?:shot|window) \d+)=(\d+)/g

// Each sampler's latest run, by workflow id and execution id. The nodes cannot hold this: the
// editor may rebuild them, and a run continues while another workflow is open.
const runs = new Map()
const storyboards = new WeakMap()

// The `redo` and `pin` texts

function appendEntry(text, entry) {
  return [text.replace(/^[\s,]+|[\s,]+$/g, ""), entry].filter(Boolean).join(", ")
}

// Return the variations in `text` that are in the buttons' form, by target, such as "shot 2".
function parseVariations(text) {
  return new Map([...text.matchAll(REDO_ENTRY)].map(([, target, value]) => [target, Number(value)]))
}

function setVariation(text, target, variation) {
  // An entry stays if a bare number follows, as that number takes its unit from the entry.
  const previous = new RegExp(`(^|,)\\s*${target}=\\d+\\s*(?=$|,\\s*(shot|window))`, "g")
  return appendEntry(text.replace(previous, ""), `${target}=${variation}`)
}

// A pinned take moves with its shot, so an entry's shot number may be out of date.
function findPinnedShot(plan, number, takeId) {
  const owners = plan.shots.filter((x) => x.is_pinned && x.take === takeId).map((x) => x.shot)
  return owners.length && !owners.includes(Number(number)) ? owners[0] : Number(number)
}

function parsePins(text, plan) {
  const entries = [...text.normalize("NFKC").toLowerCase().matchAll(PIN_ENTRY)]
  return new Map(entries.map(([, number, id]) => [findPinnedShot(plan, number, id), id]))
}

function removePin(text, plan, shotNumber) {
  const filterEntry = (entry) => (parsePins(entry, plan).has(shotNumber) ? "" : entry)
  return appendEntry(text.normalize("NFKC").replace(PIN_ENTRY, filterEntry), "")
}

// The graph

// Return the nodes of an execution id such as "12:5": the subgraph nodes, then the sampler.
function resolveNodes(nodeId) {
  let node = { subgraph: app.rootGraph }
  return nodeId.split(":").map((id) => (node = node?.subgraph?.getNodeById(id)))
}

// Return the widget that sets the last node's input, or nothing if another node's output does.
function findInputWidget(nodes, name) {
  let input = nodes.at(-1)?.inputs.find((x) => x.name === name)
  for (let depth = nodes.length - 1; input; depth--) {
    if (input.link == null) return nodes[depth].getWidgetFromSlot(input)
    const link = nodes[depth].graph.getLink(input.link)
    input = link.originIsIoNode ? nodes[depth - 1].inputs[link.origin_slot] : undefined
  }
}

// The editor adds two widgets to a running node: a copy of the status, and on the classic canvas
// a live preview that would take half of the free height.
function limitEditorWidgets(node) {
  for (const widget of node.widgets) {
    if (widget.name === "$$node-text-preview") widget.hidden = true
    if (widget.name === "$$canvas-image-preview") widget.computeLayoutSize = () => PREVIEW_SIZE
  }
}

// The elements. Strings become text nodes, and are never parsed as HTML.

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties)
  element.append(...children.filter(Boolean))
  return element
}

const createDiv = (className, ...children) => createElement("div", { className }, ...children)
const getFileUrl = (file) => (file ? api.apiURL(`/view?${new URLSearchParams(file)}`) : "")

function formatTime(seconds) {
  const tenths = Math.round(10 * seconds)
  return `${Math.floor(tenths / 600)}:${((tenths % 600) / 10).toFixed(1).padStart(4, "0")}`
}

function createVerdicts(identity) {
  return Object.entries(identity).map(([name, { verdict, score, presence }]) => {
    const text = `${name ? `${name}: ` : ""}${verdict} ${score?.toFixed(2) ?? ""}`.trim()
    const title = `${text}. In ${Math.round(100 * presence)}% of the tracked frames.`
    const element = createElement("div", { className: "verdict", title }, text)
    element.dataset.verdict = verdict
    return element
  })
}

class Storyboard {
  status = createDiv("status", "The storyboard appears here when the sampler runs.")
  notices = createDiv("notices")
  shots = createElement("div", { className: "shots", tabIndex: 0 })
  element = createDiv("temporal-id-storyboard", this.status, this.notices, this.shots)
  // By shot number, and by window number.
  sections = new Map()
  cards = new Map()

  showRun(run) {
    this.run = run
    const { width, height, shots, windows } = run.plan
    this.element.style.setProperty("--aspect-ratio", width / height)
    this.shotRecords = new Map(shots.map((x) => [x.shot, x]))
    this.shotWindows = Map.groupBy(windows, (x) => x.shot)
    this.cards = new Map(windows.map((x) => [x.window, this.createWindowCard(x)]))
    this.sections = new Map(shots.map((x) => [x.shot, this.createSection(x)]))
    this.shots.replaceChildren(...this.sections.values())
    this.updateButtons(this.shots)
    this.updateStatus()
  }

  updateStatus() {
    const [status, ...notices] = this.run.status.split("\n")
    this.status.textContent = status
    this.notices.textContent = notices.join("\n")
  }

  updateWindow(record, shot) {
    const [card, header] = [this.createWindowCard(record), this.createHeader(shot)]
    this.cards.get(record.window).replaceWith(card)
    this.cards.set(record.window, card)
    const section = this.sections.get(shot.shot)
    section.firstChild.replaceWith(header)
    const shownCount = section.querySelectorAll("video").length
    const takes = sortTakes(shot).slice(shownCount).map((x) => this.createTakeCard(shot, x))
    section.lastChild.append(...takes)
    for (const element of [card, header, ...takes]) this.updateButtons(element)
    if (!this.element.matches(":hover")) {
      const bottom = card.offsetTop + card.offsetHeight + 3 - this.shots.clientHeight
      this.shots.scrollTop = Math.min(card.offsetTop, bottom)
    }
  }

  // Mark the buttons whose request is in `redo` or `pin`.
  updateButtons(parent) {
    const variations = parseVariations(this.readInput("redo"))
    const pins = parsePins(this.readInput("pin"), this.run.plan)
    for (const button of parent.querySelectorAll("button")) {
      const { target, variation, shot, take } = button.dataset
      const isActive = target
        ? variations.get(target) > Number(variation)
        : pins.get(Number(shot)) === take
      button.classList.toggle("active", isActive)
      if (!target) button.textContent = isActive ? "Unpin" : "Pin"
    }
  }

  createSection(shot) {
    const cards = this.shotWindows.get(shot.shot).map((x) => this.cards.get(x.window))
    const takes = sortTakes(shot).map((x) => this.createTakeCard(shot, x))
    const section = createElement("section", { ariaLabel: `Shot ${shot.shot}` })
    section.append(this.createHeader(shot), createDiv("cards", ...cards, ...takes))
    return section
  }

  createHeader(shot) {
    const name = createElement("b", {}, `Shot ${shot.shot}${shot.cut ? " (cut)" : ""}`)
    const take = createElement("code", { title: "Take id" }, shot.take ?? "no take id")
    return createElement(
      "header",
      {},
      createDiv("row", name, this.createRedoButton(`shot ${shot.shot}`, shot)),
      createDiv("row", take, this.createPinButton(shot, shot.take)),
      createElement("div", { className: "prompt", title: shot.prompt }, shot.prompt),
    )
  }

  createWindowCard(record) {
    const { window: number, status, thumbnail, start_seconds: start, end_seconds: end } = record
    const image = thumbnail
      ? createElement("img", { loading: "lazy", draggable: false, src: getFileUrl(thumbnail) })
      : createDiv("placeholder")
    const time = createElement("span", {}, `${formatTime(start)}–${formatTime(end)}`)
    const isWholeShot = this.shotWindows.get(record.shot).length === 1
    const { characters } = this.shotRecords.get(record.shot)
    const trackedCount = Object.keys(record.identity).length
    const isUntracked = status !== "pending" && trackedCount < characters.length
    const title = "A frozen bank gets an identity verdict when retakes is above 0."
    return createElement(
      "figure",
      { ariaLabel: `Window ${number}`, title: `Window ${number}: ${status}` },
      image,
      createDiv("badge", `${number}`),
      ["reused", "pinned"].includes(status) && createDiv(`badge ${status}`, status),
      createDiv("row", time, !isWholeShot && this.createRedoButton(`window ${number}`, record)),
      ...createVerdicts(record.identity),
      isUntracked && createElement("div", { className: "untracked", title }, "not tracked"),
    )
  }

  createTakeCard(shot, { take, video, thumbnail, identity }) {
    // At this size the browser's controls have no play button, and cover the image.
    const player = createElement("video", {
      src: getFileUrl(video),
      poster: getFileUrl(thumbnail),
      loop: true,
      preload: "none",
      title: "Click to play or pause. Double-click for full screen.",
      onclick: () => (player.paused ? player.play() : player.pause()),
      ondblclick: () => player.requestFullscreen(),
    })
    return createElement(
      "figure",
      { ariaLabel: `Take ${take}` },
      player,
      createDiv("badge", "▶ other take"),
      createDiv("row", createElement("code", {}, take), this.createPinButton(shot, take)),
      ...createVerdicts(identity),
    )
  }

  // `record` is the plan's record of the shot or window.
  createRedoButton(target, record) {
    const onclick = () => this.requestRedo(target, record)
    const title = `Sample ${target} with other noise on the next run.`
    const button = createElement("button", { onclick, title, ariaLabel: `Redo ${target}` })
    button.textContent = record.window ? "↻" : "Redo"
    Object.assign(button.dataset, { target, variation: record.variation })
    return button
  }

  createPinButton({ shot }, take) {
    const onclick = () => this.togglePin(shot, take)
    const title = take
      ? `A pinned take stays as shot ${shot}, whatever else changes.`
      : "A take can be pinned when its shot is finished, if resume is on."
    const button = createElement("button", { onclick, title, disabled: !take })
    Object.assign(button.dataset, { shot, take })
    return button
  }

  requestRedo(target, record) {
    const [redo, pin] = [this.readInput("redo"), this.readInput("pin")]
    const requested = parseVariations(redo)
    const windows = record.window ? [record] : this.shotWindows.get(record.shot)
    const targets = [`shot ${record.shot}`, ...windows.map((x) => `window ${x.window}`)]
    const used = [
      ...[record, ...(record.other_takes ?? [])].map((x) => x.variation),
      ...targets.map((x) => requested.get(x) ?? 0),
    ]
    this.writeInputs({
      redo: setVariation(redo, target, Math.max(...used) + 1),
      pin: removePin(pin, this.run.plan, record.shot),
    })
  }

  togglePin(shotNumber, take) {
    const [text, { plan }] = [this.readInput("pin"), this.run]
    const entry = parsePins(text, plan).get(shotNumber) === take ? "" : `${shotNumber}=${take}`
    this.writeInputs({ pin: appendEntry(removePin(text, plan, shotNumber), entry) })
  }

  readInput(name) {
    return findInputWidget(resolveNodes(this.run.nodeId), name)?.value ?? ""
  }

  writeInputs(values) {
    const nodes = resolveNodes(this.run.nodeId)
    // The editor makes one undo step of the changes between these two events.
    app.canvas.emitBeforeChange()
    for (const [name, value] of Object.entries(values)) {
      const widget = findInputWidget(nodes, name)
      if (widget) {
        widget.value = value
      } else if (value) {
        const summary = `${name} is connected to another node`
        app.extensionManager.toast.add({ severity: "warn", summary, detail: `Add ${value} there.` })
      }
    }
    app.canvas.emitAfterChange()
    app.canvas.setDirty(true, true)
    this.updateButtons(this.shots)
  }
}

const sortTakes = (shot) => shot.other_takes.toSorted((a, b) => a.variation - b.variation)

// The server's events

const getRunKey = (workflowId, nodeId) => `${workflowId}/${nodeId}`

// Return the storyboard of the run's sampler, if the run's workflow is the open one.
function findStoryboard({ workflowId, nodeId }) {
  return workflowId === app.rootGraph.id ? storyboards.get(resolveNodes(nodeId).at(-1)) : undefined
}

function startRun({ workflow_id: workflowId, prompt_id: promptId }, nodeId, plan, status = "") {
  const run = { workflowId, promptId, nodeId, plan, status, isRunning: true }
  runs.set(getRunKey(workflowId, nodeId), run)
  findStoryboard(run)?.showRun(run)
  return run
}

function setStatus(run, status) {
  run.status = status
  const storyboard = findStoryboard(run)
  if (storyboard?.run === run) storyboard.updateStatus()
}

async function recordWindow({ detail }) {
  const run = runs.get(getRunKey(detail.workflow_id, detail.node_id))
  if (run?.promptId !== detail.prompt_id) return fetchRunningPlan(detail)
  const { windows, shots } = run.plan
  const record = windows.find((x) => x.window === detail.window.window)
  const shot = shots.find((x) => x.shot === detail.shot.shot)
  Object.assign(record, detail.window)
  Object.assign(shot, detail.shot)
  const storyboard = findStoryboard(run)
  if (storyboard?.run === run) storyboard.updateWindow(record, shot)
}

// A page that was loaded during a run has missed the plan's event.
async function fetchRunningPlan(detail) {
  const queue = await (await api.fetchApi("/queue")).json()
  const [, , , extraData] = queue.queue_running.find(([, id]) => id === detail.prompt_id) ?? []
  const plan = extraData?.temporal_id_plans?.[detail.node_id]
  const run = runs.get(getRunKey(detail.workflow_id, detail.node_id))
  if (plan && run?.promptId !== detail.prompt_id) startRun(detail, detail.node_id, plan)
}

function recordStatus({ detail }) {
  const nodeId = String(detail.nodeId)
  const activeRuns = runs.values().filter((x) => x.isRunning && x.nodeId === nodeId)
  for (const run of activeRuns) setStatus(run, detail.text)
  const node = resolveNodes(nodeId).at(-1)
  if (storyboards.has(node)) limitEditorWidgets(node)
}

function recordOutput({ detail }) {
  const { plan, status } = detail.output ?? {}
  if (plan?.[0]?.windows) startRun(detail, detail.node, plan[0], status?.[0]).isRunning = false
}

function stopRuns({ detail }, outcome) {
  for (const run of runs.values().filter((x) => x.isRunning && x.promptId === detail.prompt_id)) {
    const { windows } = run.plan
    const doneCount = windows.filter((x) => x.status !== "pending").length
    run.isRunning = false
    const firstLine = `${outcome} after ${doneCount} of ${windows.length} windows.`
    setStatus(run, run.status.replace(/.*/, firstLine))
  }
}

app.registerExtension({
  name: "TemporalID.Storyboard",

  setup() {
    const href = new URL("storyboard.css", import.meta.url)
    document.head.append(createElement("link", { rel: "stylesheet", href }))
    api.addEventListener("temporal_id.plan", ({ detail }) => {
      startRun(detail, detail.node_id, detail.plan)
    })
    api.addEventListener("temporal_id.window", recordWindow)
    api.addEventListener("progress_text", recordStatus)
    api.addEventListener("executed", recordOutput)
    api.addEventListener("execution_interrupted", (event) => stopRuns(event, "Cancelled"))
    api.addEventListener("execution_error", (event) => stopRuns(event, "Failed"))
    api.addEventListener("graphChanged", () => {
      for (const storyboard of runs.values().map(findStoryboard)) {
        if (storyboard?.run) storyboard.updateButtons(storyboard.shots)
      }
    })
  },

  nodeCreated(node) {
    if (!NODE_TYPES.includes(node.comfyClass)) return
    const storyboard = new Storyboard()
    storyboards.set(node, storyboard)
    // With Nodes 2.0, the wheel otherwise zooms the canvas even when the storyboard has the focus.
    storyboard.element.dataset.captureWheel = true
    const widget = node.addDOMWidget("storyboard", "temporal-id-storyboard", storyboard.element, {
      serialize: false,
      hideOnZoom: false,
      getMinHeight: () => MIN_HEIGHT,
      onDraw: () => limitEditorWidgets(node),
    })
    // The option omits it from the API prompt, and the property from the workflow.
    widget.serialize = false
  },

  // After a load, an undo, or a return to a tab whose sampler may have run meanwhile.
  afterLoadGraph() {
    for (const run of runs.values()) findStoryboard(run)?.showRun(run)
  },
})
