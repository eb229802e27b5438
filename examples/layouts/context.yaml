# Sequences of 32k tokens, each sharded over four ranks.
#   torchrun --nproc_per_node 8 scripts/train_moe.py --config examples/layouts/context.yaml --data_path train.jsonl
model_name_or_path: Qwen/Qwen3-30B-A3B
expert_degree: 8
context_degree: 4
packing: true
max_seq_length: 32768
