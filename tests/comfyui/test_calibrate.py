from temporal_id.core.evaluation.calibration import MAX_TRIALS


def test_calibration_recovers_from_weak_settings(
    run_node, demo, subject, run_long_video, compute_color_error, monkeypatch
):
    inputs, vae = demo
    statuses = []
    target = "temporal_id.nodes.backend.sampling.calibration.send_status_text"
    monkeypatch.setattr(target, statuses.append)
    weak_settings = run_node(
        "MemorySettings", first_block=0.0, last_block=0.2, highest_sigma=0.8, gain=0.05
    )[0]
    calibrated_settings, plot, table = run_node(
        "Calibrate", **inputs, vae=vae, bank=subject, settings=weak_settings, clips=1
    )
    assert plot.shape[0] == 1
    assert len(table.splitlines()) > 10
    assert statuses[0] == f"Trial 1 of at most {MAX_TRIALS}, clip 1 of 1\nno memory"
    assert all(any(x.splitlines()[1] in row for x in statuses) for row in table.splitlines()[1:])

    def measure_error(settings):
        video = run_long_video(bank=subject, settings=settings, seed=9, steps=10)[0]
        return compute_color_error(video.get_components().images, 0)

    assert measure_error(calibrated_settings) < 0.25 < 0.5 < measure_error(weak_settings)
