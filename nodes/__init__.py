"""The ComfyUI nodes."""

from comfy_api.latest import ComfyExtension, io
from server import PromptServer

from . import (
    adapter,
    bank,
    calibrate,
    cast,
    decode,
    demo,
    freeinit,
    identity,
    memory,
    prompts,
    report,
    samplers,
    stages,
)
from .backend.sampling.versions import record_queued_files


class TemporalIDExtension(ComfyExtension):
    async def on_load(self) -> None:
        PromptServer.instance.add_on_prompt_handler(record_queued_files)

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [
            identity.LoadEncoder,
            identity.Encode,
            bank.NewBank,
            bank.WriteMemory,
            bank.EditBank,
            bank.BankImages,
            bank.SaveBank,
            bank.LoadBank,
            cast.CharacterNode,
            memory.ApplyMemory,
            memory.Settings,
            calibrate.Calibrate,
            samplers.Sampler,
            samplers.SamplerCustom,
            decode.Decode,
            stages.Stage,
            stages.Footage,
            prompts.PromptSchedule,
            prompts.Shot,
            report.ReportNode,
            adapter.ApplyAdapter,
            freeinit.Filter,
            freeinit.Mix,
            freeinit.FreeInit,
            freeinit.SignalToNoise,
            demo.DemoModel,
        ]
