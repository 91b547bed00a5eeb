"""What to do in place of the flags of llama.cpp's server, and of Ollama's parameters.

None is taken as it stands, since few mean quite the same here. A name that kvrelay or vLLM has too
is never looked up. Ollama's names are here with dashes, as num-ctx. `*` stands for any text.
"""

from fnmatch import fnmatchcase

_ADVICE = {
    "Give the file as MODEL, as in `kvrelay serve model.gguf`": "m mu model-url",
    "Give it as MODEL, as in `kvrelay serve OWNER/REPO:Q4_K_M`": "hf hfr hf-repo hff hf-file",
    "Use --max-model-len, which is for each request and not shared among slots": """
        c ctx-size num-ctx kv-unified-per-slot fitc fit-ctx""",
    "Leave it out, since requests are always batched. --max-num-seqs sets the most at once": """
        np parallel num-parallel cb cont-batching nocb kvu kv-unified""",
    "Use --max-num-batched-tokens, or leave it out": "b batch-size ub num-batch",
    "Use --cpus, which takes a list such as 0-7. By default every core is used": """
        t threads tb threads-batch num-thread C cpu-mask Cr cpu-range Cb cpu-mask-batch Crb
        cpu-range-batch cpu-strict cpu-strict-batch numa""",
    "Use --device. A GPU holds the whole model or none of it": """
        ngl gpu-layers n-gpu-layers num-gpu dev sm split-mode ts tensor-split mg main-gpu ot
        override-tensor cmoe cpu-moe ncmoe n-cpu-moe kvo nkvo kv-offload op-offload fit fitt
        fit-target ncffn n-cpu-ffn moe-cache-* list-devices""",
    "Use --kv-cache-dtype, which is int8 on a CPU and fp8 on a GPU": """
        ctk ctv cache-type-k cache-type-v kv-cache-type""",
    "Use --kv-cache-memory-bytes": "cram cache-ram",
    "Use --kv-store-dir, which saves and restores KV by itself": "slot-save-path",
    "Prefixes are cached unless --no-enable-prefix-caching is given": """
        cache-prompt cache-reuse sps slot-prompt-similarity cache-idle-slots ctxcp ctx-checkpoints
        swa-checkpoints""",
    "Use --served-model-name": "a alias",
    "Use --lora-modules NAME=PATH, with the adapter in PEFT's format": """
        lora lora-scaled lora-init-without-apply""",
    """Use --speculative-config '{"model": "DRAFT", "num_speculative_tokens": 4}'""": """
        md hfd hfrd ngld td tbd devd ctkd ctvd otd draft draft-* *-draft spec-type spec-default
        spec-draft-* spec-ngram-*""",
    "Send it with each request. --override-generation-config changes the defaults": """
        temp temperature top-k top-p min-p repeat-penalty""",
    "Send it with each request": """
        s l logit-bias presence-penalty frequency-penalty ignore-eos stop reverse-prompt""",
    "Send max_tokens with each request": "predict n-predict num-predict",
    "Send response_format or structured_outputs with each request": """
        grammar grammar-file j json-schema jf json-schema-file""",
    "Leave it out, since there is no such sampler": """
        samplers sampler-seq mirostat mirostat-lr mirostat-ent typical typical-p top-nsigma
        top-n-sigma sampling-seq xtc-* dry-* dynatemp-* adaptive-* repeat-last-n""",
    "Use --hf-overrides, which changes the model's config": """
        override-kv rope-scale rope-freq-base rope-freq-scale yarn-orig-ctx yarn-ext-factor
        yarn-attn-factor yarn-beta-slow yarn-beta-fast""",
    "A request that does not fit is refused, unless it has truncate_prompt_tokens": """
        context-shift keep num-keep""",
    "Use --chat-template": "chat-template-file",
    "Use --default-chat-template-kwargs": """
        chat-template-kwargs rea reasoning reasoning-budget reasoning-effort""",
    "Leave it out, since the model says whether it embeds or scores. --task overrules that": """
        embedding embeddings rerank reranking pooling""",
    "Give several MODELs, or list them under `models:` in --config": """
        models-dir models-preset models-max models-autoload""",
    "Use --idle-unload": "sleep-idle-seconds keep-alive keepalive",
    "Use --api-key, or better KVRELAY_API_KEY": "api-key-file",
    "Use --ssl-keyfile": "ssl-key-file",
    "Use --ssl-certfile": "ssl-cert-file",
    "Use --allowed-origins": "cors-*",
    "Use --log-level debug": "v verbose log-verbose lv verbosity log-verbosity",
    "Logs go to stderr. See --log-level and --log-format": """
        log-file log-disable log-jsonl log-colors log-prefix log-timestamps""",
    "For more hosts, use `kvrelay prefill`, `decode` and `router`": "rpc",
    "Set HF_TOKEN": "hft",
    "Set HF_HUB_OFFLINE=1": "offline",
    "Leave it out. For pictures, serve the model's safetensors, which have its tower": """
        mm mmu mmproj mmproj-* image-m??-tokens""",
    "Leave it out, since it is always on": "jinja fa flash-attn metrics reasoning-format repack",
    "Leave it out, since nothing here needs it": """
        mmap mlock lm load-mode swa-full slots props ui webui threads-http prio poll
        defrag-thold warmup perf timeout prio-batch poll-batch check-tensors ui-* webui-*""",
}
_BY_NAME = {name: advice for advice, names in _ADVICE.items() for name in names.split()}


def advice_for(name: str) -> str | None:
    """Says what to do in place of a flag, or returns None if neither program has it."""
    name = name.removeprefix("no-")
    return next((advice for each, advice in _BY_NAME.items() if fnmatchcase(name, each)), None)
