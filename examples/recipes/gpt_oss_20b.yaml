# LoRA on GPT-OSS-20B, whose experts stay in MXFP4, on 4 GPUs of 80 GB. It fits by an estimate, and has
# not been run.
#   torchrun --nproc_per_node 4 scripts/train_moe.py --config examples/recipes/gpt_oss_20b.yaml --data_path train.jsonl
model_name_or_path: openai/gpt-oss-20b
expert_degree: 4
use_lora: all
packing: true
max_seq_length: 4096
learning_rate: 2e-4
save_steps: 200
save_total_limit: 2
