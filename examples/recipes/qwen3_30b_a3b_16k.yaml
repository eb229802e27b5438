# Qwen3-30B-A3B, all weights, with sequences of 16k tokens on two nodes of 8 GPUs of 80 GB. It fits by an estimate, and has not
# been run. The experts' all-to-alls stay within a node. On each node, with --output_dir on a shared disk:
#   torchrun --nnodes 2 --nproc_per_node 8 --rdzv_backend c10d --rdzv_endpoint HOST scripts/train_moe.py --config examples/recipes/qwen3_30b_a3b_16k.yaml --data_path train.jsonl
model_name_or_path: Qwen/Qwen3-30B-A3B
expert_degree: 8
balance_experts: true
packing: true
max_seq_length: 16384
learning_rate: 1e-5
torch_compile: true
save_steps: 200
save_total_limit: 2
