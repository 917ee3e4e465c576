"""The FreeInit nodes."""

from typing import Any, get_args

from comfy_api.latest import io

from ..core.freeinit.filters import FrequencyFilter, Kind
from ..core.freeinit.loop import check_finite
from ..core.freeinit.settings import BatchAxis, DraftSchedule, FreeInitSettings
from ..core.freeinit.snr import compute_snr
from . import sockets
from .backend import layouts
from .backend.patches import freeinit

CATEGORY = f"{sockets.CATEGORY}/FreeInit"
DEFAULTS = FreeInitSettings()


def _build_cutoff_input(name: str, tooltip: str) -> io.Input:
    default = getattr(DEFAULTS.filter, name)
    return io.Float.Input(name, default=default, min=0.0, max=1.0, step=0.005, tooltip=tooltip)


def _build_filter_input() -> io.Input:
    return sockets.Filter.Input("filter", tooltip="From Frequency Filter. It sets the low band.")


def _build_boolean_input(name: str, default: bool, tooltip: str) -> io.Input:
    return io.Boolean.Input(name, default=default, optional=True, advanced=True, tooltip=tooltip)


def _build_batch_axis_input(*, has_model: bool) -> io.Input:
    options = list(get_args(BatchAxis)) if has_model else ["pictures", "frames"]
    return io.Combo.Input(
        "batch_axis",
        options=options,
        default=options[0],
        optional=True,
        advanced=has_model,
        tooltip="Whether a batch of image latents is separate images, or the frames of one "
        "video, as with AnimateDiff and SVD. Video latents ignore this.",
    )


class Filter(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="TemporalIDFrequencyFilter",
            display_name="Frequency Filter",
            category=CATEGORY,
            description="A low-pass filter over space and time, and a plot of its response.",
            inputs=[
                io.Combo.Input(
                    "kind",
                    options=list(get_args(Kind)),
                    default=DEFAULTS.filter.kind,
                    tooltip="gaussian rolls off slowly, butterworth faster, and ideal at once.",
                ),
                _build_cutoff_input(
                    "spatial_cutoff",
                    "A fraction of the latent's spatial Nyquist frequency. The paper uses "
                    "0.25 for video and 0.125 for images. 0 keeps only each frame's mean.",
                ),
                _build_cutoff_input(
                    "temporal_cutoff",
                    "A fraction of the latent's temporal Nyquist frequency. 0 keeps only "
                    "the mean over time. Images ignore it.",
                ),
                io.Int.Input(
                    "order",
                    default=DEFAULTS.filter.order,
                    min=1,
                    max=32,
                    tooltip="The steepness of butterworth. The other kinds ignore it.",
                ),
            ],
            outputs=[
                sockets.Filter.Output(display_name="filter"),
                io.Image.Output(display_name="response"),
            ],
        )

    @classmethod
    def execute(
        cls, kind: Kind, spatial_cutoff: float, temporal_cutoff: float, order: int
    ) -> io.NodeOutput:
        low_pass = FrequencyFilter(kind, spatial_cutoff, temporal_cutoff, order)
        return io.NodeOutput(low_pass, low_pass.plot_response()[None])


class Mix(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="TemporalIDFrequencyMix",
            display_name="Frequency Mix",
            category=CATEGORY,
            description="Combines the low band of one latent with the high band of another.",
            inputs=[
                io.Latent.Input("low", tooltip="Gives the layout, color and slow motion."),
                io.Latent.Input(
                    "high", tooltip="Gives the detail and fast motion, and any audio or noise mask."
                ),
                _build_filter_input(),
                _build_batch_axis_input(has_model=False),
                _build_boolean_input(
                    "preserve_variance",
                    False,
                    "Enable for two independent noises, so that the mix keeps their variance.",
                ),
            ],
            outputs=[io.Latent.Output(display_name="latent")],
        )

    @classmethod
    def execute(
        cls,
        low: dict[str, Any],
        high: dict[str, Any],
        filter: FrequencyFilter,
        batch_axis: BatchAxis = "pictures",
        preserve_variance: bool = False,
    ) -> io.NodeOutput:
        low_samples = layouts.split_streams(low["samples"])[0]
        high_samples, *audio = layouts.split_streams(high["samples"])
        if low_samples.shape != high_samples.shape:
            raise ValueError(
                f"low has the shape {list(low_samples.shape)}, but high has "
                f"{list(high_samples.shape)}. Give both the same size, length and batch size."
            )
        check_finite(low_samples, "low")
        check_finite(high_samples, "high")
        mixed, is_batch_time = high_samples.clone(), batch_axis == "frames"
        high_video = layouts.view_as_video(mixed, is_batch_time, "high")
        low_video = layouts.view_as_video(low_samples.to(mixed), is_batch_time, "low")
        high_video[:] = filter.mix(low_video, high_video, preserve_variance)
        return io.NodeOutput(high | {"samples": layouts.nest_streams([mixed, *audio])})


class FreeInit(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="TemporalIDFreeInit",
            display_name="FreeInit",
            category=CATEGORY,
            description="Makes any sampler run several passes, each starting from the low band of "
            "the last one's result.",
            inputs=[
                io.Model.Input(
                    "model",
                    tooltip="Any image or video model. Signal to Noise shows if it benefits.",
                ),
                _build_filter_input(),
                io.Int.Input(
                    "passes",
                    default=DEFAULTS.passes,
                    min=1,
                    max=32,
                    tooltip="The total number of passes. 1 disables FreeInit.",
                ),
                io.Boolean.Input(
                    "coarse_to_fine",
                    default=DEFAULTS.coarse_to_fine,
                    tooltip="Early passes take fewer steps, so 3 passes cost 1.5 times as much as "
                    "one.",
                ),
                io.Combo.Input(
                    "drafts",
                    display_name="draft_schedule",
                    options=list(get_args(DraftSchedule)),
                    default=DEFAULTS.drafts,
                    optional=True,
                    advanced=True,
                    tooltip="The steps of the early passes. front-loaded concentrates them at "
                    "high sigma. linear is the paper's, and 3 passes cost twice as much as one.",
                ),
                io.Float.Input(
                    "draft_steps",
                    display_name="draft_step_fraction",
                    default=DEFAULTS.draft_steps,
                    min=0.05,
                    max=1.0,
                    step=0.05,
                    optional=True,
                    advanced=True,
                    tooltip="The fraction of the steps that each front-loaded draft takes.",
                ),
                io.Float.Input(
                    "reentry",
                    display_name="max_start_sigma",
                    default=DEFAULTS.max_start_sigma,
                    min=0.5,
                    max=0.999,
                    step=0.001,
                    optional=True,
                    advanced=True,
                    tooltip="The highest flow sigma at which a later pass starts; at 1 nothing "
                    "would carry over. Stable Diffusion's whole schedule lies below 0.94.",
                ),
                _build_boolean_input(
                    "preserve_variance",
                    DEFAULTS.preserve_variance,
                    "Keeps the mixed noise at unit variance. Off, as in the paper, it loses up to "
                    "4% at the default cutoffs.",
                ),
                _build_boolean_input(
                    "limit_contrast",
                    DEFAULTS.limit_contrast,
                    "Stops contrast from rising with every pass. Off is as in the paper.",
                ),
                _build_boolean_input(
                    "whole_signal",
                    DEFAULTS.whole_signal,
                    "Re-noises all of the last result and filters only the noise, which helps "
                    "keep moving subjects. Off, as in the paper, only its low band is kept.",
                ),
                _build_batch_axis_input(has_model=True),
            ],
            outputs=[io.Model.Output(display_name="model")],
        )

    @classmethod
    def execute(
        cls,
        model: Any,
        filter: FrequencyFilter,
        passes: int,
        coarse_to_fine: bool,
        drafts: DraftSchedule = DEFAULTS.drafts,
        draft_steps: float = DEFAULTS.draft_steps,
        reentry: float = DEFAULTS.max_start_sigma,
        preserve_variance: bool = DEFAULTS.preserve_variance,
        limit_contrast: bool = DEFAULTS.limit_contrast,
        whole_signal: bool = DEFAULTS.whole_signal,
        batch_axis: BatchAxis = DEFAULTS.batch_axis,
    ) -> io.NodeOutput:
        settings = FreeInitSettings(
            filter=filter,
            passes=passes,
            coarse_to_fine=coarse_to_fine,
            drafts=drafts,
            draft_steps=draft_steps,
            max_start_sigma=reentry,
            preserve_variance=preserve_variance,
            limit_contrast=limit_contrast,
            whole_signal=whole_signal,
            batch_axis=batch_axis,
        )
        return io.NodeOutput(freeinit.apply_freeinit(model, settings))


class SignalToNoise(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="TemporalIDSignalToNoise",
            display_name="Signal to Noise",
            category=CATEGORY,
            description="Plots the signal-to-noise ratio of each frequency band along the model's "
            "noise schedule, which shows whether the model needs FreeInit.",
            inputs=[
                io.Model.Input("model", tooltip="Only its noise schedule is read; it is not run."),
                io.Latent.Input(
                    "latent", tooltip="A clean video or image of the size that you generate."
                ),
                _build_batch_axis_input(has_model=True),
            ],
            outputs=[io.Image.Output(display_name="plot"), io.String.Output(display_name="table")],
        )

    @classmethod
    def execute(
        cls, model: Any, latent: dict[str, Any], batch_axis: BatchAxis = "auto"
    ) -> io.NodeOutput:
        samples = layouts.split_streams(latent["samples"])[0]
        check_finite(samples, "latent")
        if not samples.any():
            raise ValueError(
                "latent is empty, so it has no signal. Connect a sampler's output, or VAE Encode."
            )
        video = layouts.convert_to_model_video(model, samples, batch_axis)
        snr = compute_snr(
            video, freeinit.get_trained_sigmas(model), freeinit.get_noise_schedule(model)
        )
        return io.NodeOutput(
            snr.plot_bands()[None], f"{snr.format_summary()}\n\n{snr.format_table()}"
        )
