# LoRA on GPT-OSS-120B with sequences of 16k tokens, on 8 GPUs of 80 GB. Its experts stay in MXFP4. It fits
# by an estimate, and has not been run.
#   torchrun --nproc_per_node 8 scripts/train_moe.py --config examples/recipes/gpt_oss_120b.yaml --data_path train.jsonl
model_name_or_path: openai/gpt-oss-120b
expert_degree: 8
use_lora: all
packing: true
max_seq_length: 16384
learning_rate: 2e-4
save_steps: 200
save_total_limit: 2
