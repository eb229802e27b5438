# Qwen3.5-35B-A3B, all weights of its language model, on 8 GPUs of 80 GB. It fits by an estimate, and has not been run. Install the
# package's `hybrid` extra first: without it the linear attention is many times slower.
#   torchrun --nproc_per_node 8 scripts/train_moe.py --config examples/recipes/qwen3_5_35b_a3b.yaml --data_path train.jsonl
model_name_or_path: Qwen/Qwen3.5-35B-A3B
expert_degree: 8
packing: true
max_seq_length: 8192
learning_rate: 1e-5
save_steps: 200
save_total_limit: 2
