import json


def test_saved_bank_can_be_downloaded_loaded_and_reported_on(server, demo_graph):
    graph = {key: demo_graph()[key] for key in ("demo", "encoder", "identity", "bank")}
    inputs = {"bank": ["bank", 0], "filename_prefix": "hero"}
    saving = graph | {"save": {"class_type": "TemporalIDSaveBank", "inputs": inputs}}
    output = server.wait(server.queue(saving))["outputs"]["save"]
    (saved,) = output["banks"]
    assert output["text"] == [f"Saved output/banks/{saved['filename']}"]
    file = server.base / "output" / "banks" / saved["filename"]
    route = "view?filename={filename}&subfolder={subfolder}&type={type}".format(**saved)
    assert server.read(route) == file.read_bytes()

    load = {"encoder": ["encoder", 0], "bank_name": f"output/{file.name}"}
    report = {"identity": ["load", 1], "images": ["demo", 3]}
    graph["load"] = {"class_type": "TemporalIDLoadBank", "inputs": load}
    graph["report"] = {"class_type": "TemporalIDReport", "inputs": report}
    shown = server.wait(server.queue(graph))["outputs"]["report"]
    assert json.loads(shown["text"][0])["identity"] > 0.9

    # Cached nodes show their previews again, and Encode Identity runs with no other output.
    assert server.wait(server.queue(graph))["outputs"]["load"]["images"]
    encoding = {key: graph[key] for key in ("demo", "encoder", "identity")}
    assert server.wait(server.queue(encoding))["outputs"]["identity"]["images"]

    # The same name with other contents is not served from the cache.
    file.write_bytes(file.read_bytes()[:5000])
    error = server.wait(server.queue(graph))["status"]["messages"][-1][1]
    assert f"{file.name} is truncated" in error["exception_message"]
