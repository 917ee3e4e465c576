"""Compare the CPU time of FreeInit's mask and mix with diffusers' implementation, on one thread."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from diffusers.pipelines.free_init_utils import FreeInitMixin

from temporal_id.core.freeinit.filters import FrequencyFilter
from temporal_id.core.freeinit.loop import reinitialize_noise
from temporal_id.core.freeinit.schedule import FLOW_SCHEDULE
from temporal_id.core.freeinit.settings import FreeInitSettings

from ..measurement import Row, measure_time, print_table

SHAPES = [(1, 4, 16, 32, 32), (1, 16, 21, 60, 104)]


def measure_ms(function: Callable[[], object], repeats: int = 20) -> float:
    return 1000 * measure_time(function, repeats).cpu_seconds


def generate_rows(shape: tuple[int, ...]) -> Iterator[Row]:
    low_pass, baseline, (low, high) = FrequencyFilter(), FreeInitMixin(), torch.randn(2, *shape)
    build_mask = partial(
        baseline._get_free_init_freq_filter, shape, "cpu", "gaussian", 4, 0.25, 0.25
    )
    mask_ms = measure_ms(build_mask, repeats=3)
    mix_ms = measure_ms(partial(baseline._apply_freq_filter, low, high, build_mask()))
    run_step = partial(
        reinitialize_noise,
        low,
        high,
        high,
        low,
        FLOW_SCHEDULE.get_coefficients(0.9),
        FreeInitSettings(),
    )
    for label, function, baseline_ms in [
        ("mask", partial(low_pass.build_mask, shape), mask_ms),
        ("mix", partial(low_pass.mix, low, high), mix_ms),
        ("mix, variance preserved", partial(low_pass.mix, low, high, True), mix_ms),
        ("whole step, defaults", run_step, mask_ms + mix_ms),
    ]:
        milliseconds = measure_ms(function)
        cells = {"ours (ms)": f"{milliseconds:.2f}", "diffusers (ms)": f"{baseline_ms:.1f}"}
        yield label, cells | {"speedup": f"{baseline_ms / milliseconds:.1f}×"}


def main() -> None:
    torch.set_num_threads(1)
    for shape in SHAPES:
        print_table("×".join(map(str, shape)), generate_rows(shape))


if __name__ == "__main__":
    main()
