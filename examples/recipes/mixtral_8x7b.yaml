# Mixtral-8x7B, all weights, on 8 GPUs of 80 GB. It fits by an estimate, and has not been run.
#   torchrun --nproc_per_node 8 scripts/train_moe.py --config examples/recipes/mixtral_8x7b.yaml --data_path train.jsonl
model_name_or_path: mistralai/Mixtral-8x7B-Instruct-v0.1
expert_degree: 8
packing: true
max_seq_length: 4096
gradient_accumulation_steps: 2
learning_rate: 5e-6
torch_compile: true
save_steps: 200
save_total_limit: 2
