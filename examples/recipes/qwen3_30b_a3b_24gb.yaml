# QLoRA on Qwen3-30B-A3B, on one GPU of 24 GB. For one of 12 GB, add --offload experts, which takes 15 GiB of host memory.
# It fits by an estimate and by a dry run on the simulated GPU, and has not run on a real one.
#   moe-parallel train --config examples/recipes/qwen3_30b_a3b_24gb.yaml --data_path train.jsonl
model_name_or_path: Qwen/Qwen3-30B-A3B
quantize_experts: nf4
use_lora: all
lora_r: 8
lora_dtype: bfloat16
packing: true
max_seq_length: 2048
gradient_accumulation_steps: 8
learning_rate: 2e-4
save_steps: 200
save_total_limit: 2
