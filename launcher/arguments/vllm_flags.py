"""What becomes of each flag of `vllm serve`: those of 0.35, and older ones that are still pasted.

A flag or a value that kvrelay has itself is never looked up here.
"""

import re
from dataclasses import dataclass

# Short and former names.
RENAMED = dict(
    pair.split("=")
    for pair in """
    q=quantization tp=tensor-parallel-size tensor-parallel=tensor-parallel-size
    pp=pipeline-parallel-size dp=data-parallel-size ep=enable-expert-parallel n=nnodes r=node-rank
    dcp=decode-context-parallel-size pcp=prefill-context-parallel-size dpn=data-parallel-rank
    dpr=data-parallel-start-rank dpl=data-parallel-size-local dpa=data-parallel-address
    dpp=data-parallel-rpc-port dpb=data-parallel-backend dph=data-parallel-hybrid-lb
    dpe=data-parallel-external-lb dpm=data-parallel-multi-port-external-lb asc=api-server-count
    O=compilation-config cc=compilation-config ac=attention-config dc=diffusion-config
    sc=speculative-config spec-method=speculative-config.method spec-model=speculative-config.model
    spec-tokens=speculative-config.num_speculative_tokens model-tag=model
    rope-scaling=hf-overrides.rope_scaling rope-theta=hf-overrides.rope_theta
    kv-cache-memory=kv-cache-memory-bytes device-memory-utilization=gpu-memory-utilization
    shutdown-timeout=drain-timeout max-num-queued-reqs=max-concurrent-requests
    """.split()  # noqa: SIM905
)

# In both tables, `name` is a switch, `name=` takes values, and `name=PATTERN` is honoured as it
# stands if the value matches. So is a switch that is off, but `name=true` is one that is always on.
# MODEL and REVISION stand for those settings.
_IGNORED = {
    "no model's own code is ever run": "trust-remote-code code-revision= model-impl=auto",
    "tool calls and reasoning are always parsed": """
        enable-auto-tool-choice=true enable-reasoning=true""",
    "replies always have this": "enable-request-id-headers=true enable-prompt-tokens-details=true",
    "requests always go by priority": "scheduling-policy=priority",
    "structured output always uses llguidance": "guided-decoding-backend=auto|guidance",
    "the scheduler is kvrelay's own. See --max-num-batched-tokens and --max-stall-ms": """
        enable-chunked-prefill=true async-scheduling async-scheduling-depth= stream-interval=1
        max-num-scheduled-tokens= max-num-active-seqs= long-prefill-token-threshold=
        long-prefill-token-threshold-adaptive max-num-partial-prefills= max-long-partial-prefills=
        scheduler-reserve-full-isl watermark= prefill-schedule-interval= num-scheduler-steps=
        cache-aware-admission-window= cache-aware-admission-threshold= multi-step-stream-outputs
        scheduler-delay-factor= preemption-mode= num-lookahead-slots= performance-mode=
        disable-async-output-proc disable-frontend-multiprocessing api-server-count=1
        renderer-num-workers= tokenizer-pool-size= sse-keep-alive-interval=""",
    "the KV cache is kvrelay's own. --kv-cache-memory-bytes sets its size": """
        block-size= swap-space=0 num-gpu-blocks-override=
        enable-extensible-kv-cache prefix-caching-hash-algo=sha256
        prefix-cache-retention-interval= prefix-match-unit= swa-bounded-replay use-v2-block-manager
        disable-hybrid-kv-cache-manager kv-offloading-size= kv-offloading-backend=
        max-num-inflight-kv-loads= max-async-kv-loads-per-step= enable-cumem-allocator""",
    "it tunes vLLM's kernels or its compiler": """
        compilation-config= optimization-level= cudagraph-capture-sizes=
        cuda-graph-sizes= max-cudagraph-capture-size= max-seq-len-to-capture= attention-backend=
        max-context-len-to-capture= attention-config= kernel-config= ir-op-priority= monokernel
        enable-flashinfer-autotune moe-backend= linear-backend= sparse-indexer-topk-backend=
        disable-cascade-attn use-fp64-gumbel allow-deprecated-quantization gdn-prefill-backend=
        kda-prefill-backend= kda-decode-backend= mamba-backend= mamba-ssu-algorithm=
        mamba-prefill-backend= mamba-block-size= mamba-cache-mode= mamba-cache-philox-rounds=
        enable-mamba-shared-prefix-checkpoint replayssm-buffer-len= use-replayssm""",
    "it tunes vLLM's workers": """
        distributed-executor-backend= worker-use-ray engine-use-ray ray-workers-use-nsight
        disable-custom-all-reduce master-addr= master-port= distributed-timeout-seconds=
        cpu-distributed-timeout-seconds= dcp-comm-backend= dcp-q-replicate enable-hc-sp
        dcp-kv-cache-interleave-size= cp-kv-cache-interleave-size= pp-microbatch-min-tokens=
        data-parallel-address= data-parallel-rpc-port= data-parallel-backend= dp-sync-interval=
        data-parallel-coordinator-startup-timeout-seconds= data-parallel-supervisor-port=
        dp-supervisor-probe-interval-s= dp-supervisor-probe-timeout-s= enable-shm-tensor-arena
        dp-supervisor-probe-failure-threshold= disable-nccl-for-dp-synchronization
        enable-expert-parallel enable-ep-weight-filter all2all-backend= enable-elastic-ep
        elastic-ep-max-dp-size= enable-eplb eplb-config= expert-placement-strategy= enable-dbo
        ubatch-size= dbo-decode-token-threshold= dbo-prefill-token-threshold= dbo-schedule=
        enable-batch-sharded-sampling enable-fault-tolerance fault-tolerance-config=
        watchdog-config= fail-on-environ-validation""",
    "nodes place themselves. See --cpus": "numa-bind numa-bind-nodes= numa-bind-cpus=",
    "downloads go to Hugging Face's cache, which HF_HUB_CACHE moves": "download-dir=",
    "it tunes how vLLM loads and holds weights": """
        safetensors-load-strategy= safetensors-prefetch-num-threads= shuffle-safetensors-files
        safetensors-prefetch-block-size= model-loader-extra-config= ignore-patterns=
        use-tqdm-on-load pt-load-map-location= max-parallel-loading-workers= cpu-offload-gb=0
        cpu-offload-params= offload-backend= offload-group-size= offload-num-in-group=
        offload-prefetch-step= offload-params= checkpoint-prepare-on-startup""",
    "it changes only the speed. Use --speculative-config": """
        speculative-model= num-speculative-tokens= ngram-prompt-lookup-max=
        ngram-prompt-lookup-min= speculative-draft-tensor-parallel-size=""",
    "there is no sleep mode": """
        enable-sleep-mode sleep-mode-backend= sleep-mode-offload-cudagraph
        sleep-preserve-parameter-names= enable-nccl-comm-suspend""",
    "logs follow --log-level and --log-format, and never hold prompts or answers": """
        disable-log-requests enable-log-requests enable-log-outputs enable-log-deltas max-log-len=
        disable-log-stats uvicorn-log-level= disable-uvicorn-access-log log-error-stack
        disable-access-log-for-endpoints= log-config-file= logging-config= aggregate-engine-logging
        enable-logging-iteration-details jit-monitor-mode= jit-monitor-verbose""",
    "metrics and traces are not adjustable": """
        show-hidden-metrics-for-version= collect-detailed-traces= kv-cache-metrics
        kv-cache-metrics-sample= custom-histogram-buckets= cudagraph-metrics enable-mfu-metrics
        enable-layerwise-nvtx-tracing per-request-spec-decode-metrics=none profiler-config=
        enable-per-request-metrics enable-server-load-tracking""",
    "that part of the API is absent": """
        enable-tokenizer-info-endpoint enable-offline-docs allow-credentials fingerprint-mode=
        fingerprint-value= cohere-is-reasoning-model cohere-format=
        enable-flash-late-interaction""",
    "pictures take --mm-processor-kwargs, --max-picture-bytes and --allowed-media-domains": """
        limit-mm-per-prompt= allowed-local-media-path= media-io-kwargs=
        trust-request-mm-kwargs mm-processor-cache-gb=
        mm-processor-cache-type= mm-processor-device= disable-mm-preprocessor-cache
        mm-hasher-algorithm= mm-shm-cache-max-object-size-mb= mm-shm-cache-buffer-name=
        mm-encoder-tp-mode= mm-encoder-attn-backend= mm-encoder-attn-dtype= mm-tensor-ipc=
        mm-encoder-fp8-scale-path= mm-encoder-fp8-scale-save-path= mm-encoder-fp8-scale-save-margin=
        mm-ipc-gpu-memory-gb= mm-device-do-normalize mm-tensor-refs-config= interleave-mm-strings
        skip-mm-profiling video-pruning-rate= video-pruning-method= disable-chunked-mm-input
        encoder-cache-size=""",
    "every adapter of --lora-modules is loaded whole, and any of them share a batch": """
        enable-lora=true max-loras= max-lora-rank= max-expert-lora-rank= max-cpu-loras= lora-dtype=
        lora-split-k-reduction= lora-extra-vocab-size= lora-target-modules= fully-sharded-loras
        enable-tower-connector-lora enable-lora-embedding-modules specialize-active-lora
        enable-mixed-moe-lora-format enable-moe-shared-loras max-lora-cls-labels=""",
}
_REFUSED = {
    "a model is not split that way. See --tensor-parallel-size and --decode-nodes": """
        pipeline-parallel-size=1 decode-context-parallel-size=1 prefill-context-parallel-size=1""",
    "for more nodes, use --decode-nodes, or `kvrelay prefill`, `decode` and `router`": """
        data-parallel-size=1 data-parallel-size-local=1 data-parallel-rank=0 node-rank=0
        data-parallel-start-rank=0 data-parallel-hybrid-lb data-parallel-external-lb headless
        data-parallel-multi-port-external-lb headless-client-handshake-address=""",
    "for more nodes, use --decode-nodes. For llama.cpp's -n, send max_tokens with a request": """
        nnodes=1""",
    "KV moves between kvrelay's own nodes, with no connector": """
        kv-transfer-config= kv-events-config= enable-scale-out""",
    "pick devices with the driver's variable, such as CUDA_VISIBLE_DEVICES": "device-ids=0",
    "the only adapters are those of --lora-modules": """
        default-mm-loras= qlora-adapter-name-or-path= enable-prompt-adapter prompt-adapters=""",
    "the model's files say whether it embeds or scores, and how it pools. --task overrules": """
        runner=auto|generate|pooling convert=auto|none pooler-config= override-pooler-config=""",
    "pictures and sound are sent as files, and encoded on prefill nodes": """
        enable-prompt-embeds enable-mm-embeds mm-encoder-only
        ec-transfer-config= ec-events-config= ec-manager-config= diffusion-config=""",
    "the tokenizer and config.json always come from MODEL, in Hugging Face's format": """
        tokenizer=MODEL tokenizer-revision=REVISION tokenizer-mode=auto|hf|slow skip-tokenizer-init
        tokens-only hf-config-path=MODEL config-format=auto|hf""",
    "set HF_TOKEN instead": "hf-token=[Tt]rue",
    "there is no server-wide seed. Send `seed` with each request": "seed=0",
    "logprobs are the model's own, and at most 20 a token": """
        max-logprobs=20 logprobs-mode=raw_logprobs return-tokens-as-token-ids""",
    "no outside code is loaded": """
        middleware= logits-processors= logits-processor-pattern= tool-parser-plugin= tool-server=
        reasoning-parser-plugin= io-processor-plugin= worker-cls=auto worker-extension-cls=
        scheduler-cls= model-class-overrides= additional-config=""",
    "it would change the answers, and is not built": r"""
        kv-cache-dtype-skip-layers=
        calculate-kv-scales quantization-param-path= quantization-config= disable-sliding-window
        kv-sharing-fast-prefill mamba-cache-dtype=auto mamba-ssm-cache-dtype=auto engram-config=
        enable-mamba-cache-stochastic-rounding masked-token-ids= watermark-config= reasoning-config=
        reasoning-effort-map= anthropic-disabled-thinking-effort=auto response-role=assistant
        chat-template-content-format=auto|string trust-request-chat-template tool-strict-level=
        exclude-tools-when-tool-choice-none enable-force-include-usage enable-return-routed-experts
        return-sampling-mask enable-trace-replay aux-output-config= weight-transfer-config=
        structured-outputs-config=\{"backend":"\w+"\} guided-decoding-disable-any-whitespace
        guided-decoding-disable-additional-properties""",
    "the router cannot do this. Leave it to a proxy in front": r"""
        ssl-ca-certs= ssl-cert-reqs=0 ssl-ciphers= enable-ssl-refresh uds= root-path=/
        allowed-methods=\["\*"\]|\* allowed-headers=\["\*"\]|\* disable-fastapi-docs""",
    "the limits are --max-body-bytes, --max-concurrent-requests and --ttft-slo": """
        h11-max-incomplete-event-size= h11-max-header-count= max-tokenize-tokens=
        max-num-queued-tokens=""",
    "the gRPC service is kvrelay's own, and is always on --grpc-port": "grpc",
}


@dataclass(frozen=True)
class Verdict:
    """What becomes of a flag of vLLM's: it is refused, or ignored with a warning."""

    refused: bool
    reason: str
    switch: bool = False
    harmless: str = ""  # the pattern of values that change nothing here, and so draw no word

    def is_harmless(self, value: str) -> bool:
        return bool(re.fullmatch(self.harmless, value)) or value in ("{}", "[]", "null", "None")


def _verdicts(table: dict[str, str], refused: bool) -> dict[str, Verdict]:
    verdicts = {}
    for reason, entries in table.items():
        for entry in entries.split():
            name, equals, pattern = entry.partition("=")
            switch = not equals or pattern == "true"
            verdicts[name] = Verdict(refused, reason, switch, pattern if equals else "false")
    return verdicts


VERDICTS = _verdicts(_IGNORED, refused=False) | _verdicts(_REFUSED, refused=True)

_AS_STORED = Verdict(False, "a checkpoint's config.json says how it is quantised")
_AT_LOAD = Verdict(
    True, "only int8 and int4 are applied at load. A quantised checkpoint needs no flag"
)
_NOT_SAFETENSORS = Verdict(True, "weights are read from safetensors and GGUF only")

# vLLM's values of flags that kvrelay has too, by pattern. None stands for the flag's default.
VALUES: dict[str, dict[str, str | Verdict | None]] = {
    "dtype": {"half": "float16", "float": "float32"},
    "kv-cache-dtype": {"fp8_e4m3": "fp8"},
    "max-model-len": {"auto|-1": None},
    "load-format": {
        "(fast)?safetensors|gguf|hf|runai_streamer|instanttensor": "auto",
        "pt|npcache|tensorizer|.*sharded.*|bitsandbytes|mistral": _NOT_SAFETENSORS,
    },
    "quantization": {
        "none": None,
        "marlin|moe_wna16|gguf": _AS_STORED,
        ".+": _AT_LOAD,
    },
    "log-level": {"debug": "debug", "info": "info", "warning|error|critical": "warning"},
}
