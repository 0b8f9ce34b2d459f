"""The command lines of the four reports, after `serve MODEL`."""

import shlex

A = shlex.split("""
    --trust-remote-code --served-model-name auto --distributed-executor-backend mp --data-parallel-size 1
    --tensor-parallel-size 16 --enable-expert-parallel
    --model-loader-extra-config '{"enable_multithread_load":true,"num_threads":8}'
    --enable-prefix-caching --mamba-cache-mode align --async-scheduling
    --speculative-config '{"method":"qwen3_5_mtp","num_speculative_tokens":3,"enforce_eager":true}'
    --compilation-config
    '{"cudagraph_capture_sizes":[4,16,32,64,128,256,512],"cudagraph_mode":"FULL_DECODE_ONLY"}'
    --max-model-len 262144 --max-num-batched-tokens 16384 --max-num-seqs 128 --gpu-memory-utilization 0.90
    --enable-log-requests --enable-prompt-tokens-details --otlp-traces-endpoint http://127.0.0.1:4318/v1/traces
    --mm-processor-cache-gb 4 --mm-processor-cache-type shm --enable-auto-tool-choice
    --tool-call-parser qwen3_coder
""")
B = shlex.split("""
    --served-model-name qwen --gpu-memory-utilization 0.9 --port 8848 -tp 2 --max-model-len 131072
    --max-num-seqs 16 --enable-prefix-caching --enable-auto-tool-choice --tool-call-parser qwen3_coder
    --reasoning-parser qwen3
""")
C = shlex.split("--tensor-parallel-size 8")
D = shlex.split("-tp 2 --max-model-len 131072")


def with_value(line, flag, value):
    at = line.index(flag) + 1
    return [*line[:at], value, *line[at + 1 :]]
