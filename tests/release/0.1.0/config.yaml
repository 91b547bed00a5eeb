# Every kind of value, in kvrelay's spellings and in vLLM's.
version: 1
model: HuggingFaceTB/SmolLM2-135M-Instruct
revision: 0123456
port: 9000
max-model-len: 8k
max_num_seqs: 16
kv-cache-memory-bytes: 4GiB
drain-timeout: 12
quantization: int8
enable-prefix-caching: false
allowed-origins:
  - https://chat.example.com
served-model-name: [small, smol]
hf-overrides:
  rope_theta: 1e6
tensor-parallel: 2
