# Heads, positions and the vocabulary sharded over pairs of ranks.
#   torchrun --nproc_per_node 8 scripts/train_moe.py --config examples/layouts/tensor.yaml --data_path train.jsonl
model_name_or_path: Qwen/Qwen3-30B-A3B
expert_degree: 8
tensor_degree: 2
sequence_parallel: true
loss_parallel: true
packing: true
max_seq_length: 8192
