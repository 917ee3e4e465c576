"""Reuse that depends on what earlier windows produced. The server's tests cover the graph."""

import pytest
import torch


@pytest.mark.parametrize("family", ["demo", "ltx-2"])
def test_windows_are_reused_when_decoding_rounds_differently(
    run_long_video,
    load_short_graph,
    demo,
    subject,
    cache_inputs,
    window_requests,
    monkeypatch,
    family,
):
    if family == "demo":
        vaes = [demo[1]]

        def run():
            return run_long_video(bank=subject, seconds=4.0, **cache_inputs)
    else:
        graph = load_short_graph(family)
        vaes = [graph.vae, graph.audio_vae]

        def run():
            return graph.run_long_sampler(57, **cache_inputs)

    run()
    assert len(window_requests) > 2
    assert family != "demo" or len(window_requests[-1].characters[0].anchors) > 1
    window_requests.clear()
    for vae in vaes:
        monkeypatch.setattr(vae, "decode", lambda x, decode=vae.decode: decode(x) * 0.998)
    run()
    assert window_requests == []


@pytest.mark.parametrize("change", ["hold_colour", "threshold", "audio"])
def test_changed_input_to_later_windows_is_never_reused(
    run_node, run_long_video, load_short_graph, subject, cache_inputs, window_requests, change
):
    def run(is_changed):
        if change == "hold_colour":
            run_long_video(hold_colour=float(is_changed), **cache_inputs)
        elif change == "threshold":
            (bank,) = run_node("MemoryBank", identity=subject.identity, threshold=0.05 * is_changed)
            run_long_video(bank=bank, steps=12, **cache_inputs)
            assert len(window_requests[-1].characters[0].anchors) > 1
        else:
            waveform = torch.full((1, 2, 48000), 0.1)
            waveform[..., 30000:] += 0.1 * is_changed
            (footage,) = run_node("Footage", audio={"waveform": waveform, "sample_rate": 24000})
            load_short_graph("ltx-2").run_long_sampler(41, footage=footage, **cache_inputs)

    run(False)
    run(True)
    assert [request.window.index for request in window_requests] == [0, 1, 1]
