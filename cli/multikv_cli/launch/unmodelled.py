"""The other flags of `vllm serve`: those that change the cache, and those that do not."""

_HARMLESS_VALUES = {
    "--all2all-backend": "allgather_reducescatter deepep_high_throughput naive flashinfer_all2allv",
    "--attention-backend": "auto flash_attn flashinfer triton_attn flash_attn_mla triton_mla",
    "--attention-config": "",
    "--config": "",
    "--convert": "auto none",
    "--diffusion-config": "",
    "--disable-sliding-window": "false",
    "--gdn-prefill-backend": "auto flashinfer",
    "--hf-config-path": "",
    "--kda-prefill-backend": "auto flashkda",
    "--kv-cache-dtype-skip-layers": "",
    "--kv-transfer-config": "",
    "--mamba-block-size": "",
    "--mamba-cache-mode": "align none",
    "--mm-encoder-only": "false",
    "--model-class-overrides": "",
    "--model-impl": "auto vllm",
    "--prefill-context-parallel-size": "1",
    "--runner": "auto generate",
    "--use-replayssm": "false",
}

VARIABLES = (
    "VLLM_ALLOW_CHUNKED_LOCAL_ATTN_WITH_HYBRID_KV_CACHE",
    "VLLM_KV_CACHE_LAYOUT",
    "VLLM_PP_LAYER_PARTITION",
)
"""The environment variables that change the cache."""


def changes_cache(flag: str, value: object) -> bool:
    """
    >>> changes_cache("--attention-backend", "FLASHINFER"), changes_cache("--runner", "pooling")
    (False, True)
    """
    harmless = _HARMLESS_VALUES.get(flag)
    return harmless is not None and str(value).lower() not in harmless.split()


SHORT = {
    "-asc": "--api-server-count",
    "-q": "--quantization",
    "-pp": "--pipeline-parallel-size",
    "-n": "--nnodes",
    "-r": "--node-rank",
    "-tp": "--tensor-parallel-size",
    "-dcp": "--decode-context-parallel-size",
    "-pcp": "--prefill-context-parallel-size",
    "-dp": "--data-parallel-size",
    "-dpn": "--data-parallel-rank",
    "-dpr": "--data-parallel-start-rank",
    "-dpl": "--data-parallel-size-local",
    "-dpa": "--data-parallel-address",
    "-dpp": "--data-parallel-rpc-port",
    "-dpb": "--data-parallel-backend",
    "-dph": "--data-parallel-hybrid-lb",
    "-dpe": "--data-parallel-external-lb",
    "-dpm": "--data-parallel-multi-port-external-lb",
    "-ep": "--enable-expert-parallel",
    "-sc": "--speculative-config",
    "-dc": "--diffusion-config",
    "-cc": "--compilation-config",
    "-ac": "--attention-config",
}

_IRRELEVANT = """
additional-config aggregate-engine-logging all2all-timeout-seconds allow-credentials
allow-deprecated-quantization allowed-headers allowed-local-media-path allowed-media-domains
allowed-methods allowed-origins anthropic-disabled-thinking-effort api-key api-server-count
aux-output-config cache-aware-admission-threshold cache-aware-admission-window calculate-kv-scales
chat-template chat-template-content-format checkpoint-prepare-on-startup code-revision cohere-format
cohere-is-reasoning-model collect-detailed-traces compilation-config config-format
cp-kv-cache-interleave-size cpu-distributed-timeout-seconds cpu-offload-gb cpu-offload-params
cudagraph-capture-sizes cudagraph-metrics custom-histogram-buckets data-parallel-address
data-parallel-backend data-parallel-coordinator-startup-timeout-seconds data-parallel-external-lb
data-parallel-hybrid-lb data-parallel-multi-port-external-lb data-parallel-rank
data-parallel-rpc-port data-parallel-size data-parallel-size-local data-parallel-start-rank
data-parallel-supervisor-port dbo-decode-token-threshold dbo-prefill-token-threshold dbo-schedule
dcp-comm-backend dcp-kv-cache-interleave-size dcp-q-replicate default-chat-template-kwargs
default-mm-loras device-ids disable-access-log-for-endpoints disable-cascade-attn
disable-chunked-mm-input disable-custom-all-reduce disable-fastapi-docs
disable-frontend-multiprocessing disable-log-stats disable-nccl-for-dp-synchronization
disable-uvicorn-access-log distributed-executor-backend distributed-timeout-seconds download-dir
dp-supervisor-probe-failure-threshold dp-supervisor-probe-interval-s dp-supervisor-probe-timeout-s
dp-sync-interval ec-events-config ec-manager-config ec-transfer-config elastic-ep-max-dp-size
enable-auto-tool-choice enable-batch-sharded-sampling enable-bf16x3-router-gemm
enable-cumem-allocator enable-dbo enable-elastic-ep enable-ep-weight-filter enable-eplb
enable-expert-parallel enable-extensible-kv-cache enable-fault-tolerance
enable-flash-late-interaction enable-flashinfer-autotune enable-force-include-usage enable-hc-sp
enable-layerwise-nvtx-tracing enable-log-deltas enable-log-outputs enable-log-requests
enable-logging-iteration-details enable-lora enable-lora-embedding-modules
enable-mamba-cache-stochastic-rounding enable-mamba-fine-grained-prefix-cache
enable-mamba-shared-prefix-checkpoint enable-mfu-metrics enable-mixed-moe-lora-format
enable-mm-embeds enable-moe-shared-loras enable-nccl-comm-suspend enable-offline-docs
enable-per-request-metrics enable-prefill-hold enable-prompt-embeds enable-prompt-tokens-details
enable-request-id-headers enable-return-routed-experts enable-scale-out enable-server-load-tracking
enable-shm-tensor-arena enable-sleep-mode enable-ssl-refresh enable-tokenizer-info-endpoint
enable-tower-connector-lora enable-trace-replay encoder-cache-size enforce-eager engram-config
eplb-config exclude-tools-when-tool-choice-none expert-placement-strategy fail-on-environ-validation
fault-tolerance-config fingerprint-mode fingerprint-value fully-sharded-loras generation-config grpc
grpc-port h11-max-header-count h11-max-incomplete-event-size headless
headless-client-handshake-address hf-token host ignore-patterns interleave-mm-strings
io-processor-plugin ir-op-priority jit-monitor-mode jit-monitor-verbose kda-decode-backend
kernel-config kv-cache-metrics kv-cache-metrics-sample kv-events-config kv-offloading-backend
kv-offloading-size kv-sharing-fast-prefill limit-mm-per-prompt linear-backend load-format
log-config-file log-error-stack log-level logging-config logits-processors logprobs-mode
long-prefill-token-threshold long-prefill-token-threshold-adaptive lora-dtype lora-modules
lora-split-k-reduction lora-target-modules mamba-backend mamba-cache-philox-rounds
mamba-prefill-backend mamba-ssu-algorithm masked-token-ids master-addr master-port
max-async-kv-loads-per-step max-cpu-loras max-cudagraph-capture-size max-expert-lora-rank
max-log-len max-logprobs max-long-partial-prefills max-lora-cls-labels max-lora-rank max-loras
max-num-active-seqs max-num-inflight-kv-loads max-num-partial-prefills max-num-queued-reqs
max-num-queued-tokens max-num-scheduled-tokens max-parallel-loading-workers max-tokenize-tokens
media-io-kwargs middleware mm-device-do-normalize mm-encoder-attn-backend mm-encoder-attn-dtype
mm-encoder-fp8-scale-path mm-encoder-fp8-scale-save-every-wrap mm-encoder-fp8-scale-save-margin
mm-encoder-fp8-scale-save-path mm-encoder-tp-mode mm-hasher-algorithm mm-ipc-gpu-memory-gb
mm-processor-cache-gb mm-processor-cache-type mm-processor-device mm-processor-kwargs
mm-shm-cache-buffer-name mm-shm-cache-max-object-size-mb mm-tensor-ipc mm-tensor-refs-config
model-loader-extra-config model-share-config moe-backend monokernel nnodes node-rank numa-bind
numa-bind-cpus numa-bind-nodes offload-backend offload-group-size offload-num-in-group
offload-params offload-prefetch-step optimization-level otlp-traces-endpoint
override-attention-dtype override-generation-config per-request-spec-decode-metrics pooler-config
port pp-microbatch-min-tokens prefill-hold-max-wait prefill-hold-ttft-weight
prefill-schedule-interval prefix-cache-retention-interval prefix-caching-hash-algo prefix-match-unit
profiler-config pt-load-map-location quantization quantization-config ray-workers-use-nsight
reasoning-config reasoning-effort-map reasoning-parser reasoning-parser-plugin
release-weight-page-cache renderer-num-workers replayssm-buffer-len response-role
return-sampling-mask return-tokens-as-token-ids revision root-path safetensors-load-strategy
safetensors-prefetch-block-size safetensors-prefetch-num-threads scheduler-cls
scheduler-reserve-full-isl scheduling-policy seed served-model-name show-hidden-metrics-for-version
shuffle-safetensors-files shutdown-timeout skip-mm-profiling skip-tokenizer-init sleep-mode-backend
sleep-mode-offload-cudagraph sleep-preserve-parameter-names sparse-indexer-topk-backend
specialize-active-lora sse-keep-alive-interval ssl-ca-certs ssl-cert-reqs ssl-certfile ssl-ciphers
ssl-keyfile stream-interval structured-outputs-config swa-bounded-replay swap-space tokenizer
tokenizer-mode tokenizer-revision tokens-only tool-call-parser tool-parser-plugin tool-server
tool-strict-level trust-remote-code trust-request-chat-template trust-request-mm-kwargs ubatch-size
uds use-fp64-gumbel use-tqdm-on-load uvicorn-log-level video-pruning-method video-pruning-rate
watchdog-config watermark watermark-config weight-transfer-config worker-cls worker-extension-cls
"""

OTHERS = frozenset([*_HARMLESS_VALUES, *(f"--{name}" for name in _IRRELEVANT.split())])
