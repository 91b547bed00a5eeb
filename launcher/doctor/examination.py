"""The parts of the report, in order."""

import dataclasses
import logging
from collections.abc import Iterator
from importlib import metadata

import torch

from decode_node.speculation.config import draft_model_config
from decode_node.speculation.loading import open_draft
from engine.backends.cpu import _native
from engine.backends.cpu.threads import start_pool
from engine.backends.gpu.device import Device
from engine.devices.cards import find_cards
from engine.devices.choice import choose_device, probe_apart
from engine.loading.gpu_budget import GpuMemory
from engine.loading.kernel_sets import CpuKernels, GpuKernels
from engine.loading.opened_model import OpenedModel
from engine.loading.selection import has_kernels
from engine.loading.targets.gpu import in_a_type_of
from engine.settings import GPU_KERNELS
from kvrelay.internal.checkpoint.checkpoint import Checkpoint
from kvrelay.internal.checkpoint.speech import is_whisper
from kvrelay.internal.checkpoint.task import encoder_spec
from kvrelay.internal.errors import SetupError
from kvrelay.internal.host.cgroup import free_memory_bytes
from kvrelay.internal.units import format_size
from launcher.doctor import first_token, fit, host
from launcher.doctor.encoder import describe_encoder
from launcher.doctor.gpus import describe_gpus
from launcher.doctor.kernels import report_kernels
from launcher.doctor.pictures import describe_pictures
from launcher.doctor.report import Report, Row
from launcher.doctor.settings import DoctorSettings
from launcher.doctor.software import describe_software
from launcher.doctor.speech import describe_whisper
from launcher.placement.nodes import MeshPlacement, place_beside_gpu, place_mesh, place_node
from launcher.placement.topology import Topology, read_topology

_USUAL_CONTEXT = 4096
_USUAL_HEAD_DIM = 128


def examine(settings: DoctorSettings) -> bool:
    """Prints the report. False if it names a problem."""
    report = Report()
    topology = read_topology()
    report.section("Software", describe_software(metadata.distributions()))
    report.section(
        "Host", [*host.describe_system(), *host.describe_cpu(topology, _native.builds())]
    )
    try:
        settings = _settle_device(settings, report)
        place = place_mesh if settings.device == "cpu" else place_beside_gpu
        mesh = place(topology, settings.cpus)
        report.section("Where `serve` puts nodes", host.describe_placement(mesh, settings.device))
        cpu, gpu = _kernel_sets(settings, topology)
        report.section(f"CPU kernels ({cpu.name})", report_kernels(cpu, _USUAL_HEAD_DIM))
        if gpu:
            title = f"GPU kernels ({gpu.name}, on {gpu.device.name})"
            report.section(title, report_kernels(gpu, _USUAL_HEAD_DIM))
        elif settings.kernels in GPU_KERNELS:
            note = "It is for a GPU, and none is used. Nodes would use the CPU's kernels."
            report.section("GPU kernels", [Row(f"--kernels {settings.kernels}", note, "warning")])
        if settings.model:
            checkpoint = Checkpoint.of(settings, weights=False)
            if is_whisper(checkpoint.config):
                report.section("The model", describe_whisper(settings, cpu))
            elif spec := encoder_spec(checkpoint, settings.task):
                report.section("The model", describe_encoder(settings, spec, cpu))
            else:
                _plan_model(settings, report, mesh, cpu, gpu)
    except SetupError as error:
        report.section("Stopped", [Row("Reason", str(error), "PROBLEM")])
    return report.finish()


def _settle_device(settings: DoctorSettings, report: Report) -> DoctorSettings:
    cards = find_cards()
    kinds = {card.kind for card in cards if not card.integrated}
    if settings.device == "cuda" or settings.device == "xpu":
        kinds.add(settings.device)
    probes = {kind: probe_apart(kind) for kind in sorted(kinds)}
    report.section("GPUs", describe_gpus(cards, probes))
    logging.getLogger(choose_device.__module__).disabled = True  # the report has its warnings
    return dataclasses.replace(settings, device=choose_device(settings, probes.__getitem__).device)


def _kernel_sets(
    settings: DoctorSettings, topology: Topology
) -> tuple[CpuKernels, GpuKernels | None]:
    builds = _native.builds()
    wanted = settings.kernels
    known = ("auto", *builds, *GPU_KERNELS)
    if wanted not in known:
        raise SetupError(f"--kernels {wanted} cannot be checked. These can: {', '.join(known)}.")
    torch.set_num_threads(1)  # torch's own threads must not compete with the pool
    node = place_node(topology, settings.cpus)
    cpu = CpuKernels(
        wanted if wanted in builds else builds[0], start_pool(node.cpus, pin=node.pin_threads)
    )
    if settings.device == "cpu":
        return cpu, None
    return cpu, GpuKernels("torch" if wanted == "torch" else "triton", Device(settings.device))


def _plan_model(
    settings: DoctorSettings,
    report: Report,
    mesh: MeshPlacement,
    cpu: CpuKernels,
    gpu: GpuKernels | None,
) -> None:
    model = OpenedModel.of(dataclasses.replace(settings, load_format="dummy"))  # no weights
    limit = model.config.max_positions
    spec = model.wire_spec
    free = free_memory_bytes()
    context = settings.context or min(_USUAL_CONTEXT, limit - 1)
    if context >= limit:
        raise SetupError(f"--context leaves no room for an answer: the model's limit is {limit:,}.")
    token_bytes = spec.full_token_bytes
    kv = f"{format_size(token_bytes)} a token, {format_size(token_bytes * context)} in all"
    if spec.state_bytes:
        kv += f", and a recurrent state of {format_size(spec.state_bytes)}"
    if spec.layout.windows.share:
        kv += (
            f", of which sliding windows leave a decode node {format_size(spec.bytes_for(context))}"
        )
    if model.has_int8_kv:
        kv += f". In int8 a decode node holds {format_size(model.cache_spec.bytes_for(context))}"
    facts = [
        Row("Model", f"{settings.model}, with a limit of {limit:,} tokens"),
        Row("Its KV", kv),
    ]
    beside_draft = settings
    if config := draft_model_config(settings.speculative_config):
        dummy = dataclasses.replace(settings, load_format="dummy")
        draft = open_draft(dummy, config, settings.step_tokens)
        beside_draft = dataclasses.replace(settings, draft_memory_bytes=draft.memory_bytes)
        taken = f"{format_size(draft.memory_bytes)} on each decode node, with its KV"
        facts.append(Row("Draft model", f"{config.model}, as {draft.format}: {taken}"))
    report.section(f"A prompt of {context:,} tokens", facts)
    if pictures := list(describe_pictures(settings, model, cpu)):
        report.section("Pictures", pictures)
    title = f"Estimated room on each CPU node of `serve`, in {format_size(free)} of free memory"
    cpu_settings = settings if gpu else beside_draft
    report.section(title, fit.fit_on_cpu(cpu_settings, model, context, mesh, free))
    if gpu:
        on_card = in_a_type_of(gpu.device, model, settings.dtype)
        memory = GpuMemory(*gpu.device.memory(), gpu.device.largest_tensor())
        title = f"Estimated room on the GPU, in {format_size(memory.free)} of free memory"
        report.section(title, fit.fit_on_gpu(beside_draft, on_card, context, memory))

    def routes() -> Iterator[Row]:
        on_cpu = first_token.prefill_seconds(cpu, model, context)
        on_gpu = first_token.prefill_seconds(gpu, on_card, context) if gpu else None
        kv_share = first_token.kv_share(model.program, context)
        yield from first_token.routes(spec, context, on_cpu, on_gpu, kv_share)

    if report.problems or not all(has_kernels(shape.dim) for shape in model.program.shapes):
        print("No time is estimated for kernels that have a problem, or cannot run the model.\n")
    else:
        report.section("Estimated time to first token, when idle and with nothing cached", routes())
